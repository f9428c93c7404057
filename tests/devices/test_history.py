from types import SimpleNamespace

import pytest

from vramplan.core.plan import MAX_TIMELINE_POINTS
from vramplan.devices.history import History


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("vramplan.devices.history.time", clock)
    return clock


def test_a_long_run_stays_small_and_keeps_each_devices_spike_at_its_time(clock):
    history = History([0, 0])
    for tick in range(20_000):
        clock.now = tick * 0.02
        history.add([900 if tick == 777 else 100, 800 if tick == 15_000 else 50])
    timeline = history.timeline
    first, second = timeline.device_mib
    assert MAX_TIMELINE_POINTS // 2 <= len(first) == len(second) <= MAX_TIMELINE_POINTS
    assert (first.count(900), second.count(800)) == (1, 1)
    assert history.peaks_mib == [900, 800]
    assert second.index(800) == 300 // timeline.step_seconds


def test_steps_without_a_sample_keep_the_level_before(clock):
    history = History([10])
    clock.now = 0.16
    history.add([30])
    assert history.timeline.device_mib == [[10, 10, 10, 30]]
