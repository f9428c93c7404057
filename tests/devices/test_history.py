from vramplan.core.plan import MAX_TIMELINE_POINTS
from vramplan.devices.history import History


def test_a_long_run_stays_small_and_keeps_each_devices_spike_at_its_time():
    history = History([0, 0])
    for tick in range(20_000):
        history.add(tick * 0.02, [900 if tick == 777 else 100, 800 if tick == 15_000 else 50])
    timeline = history.timeline()
    first, second = timeline.device_mib
    assert MAX_TIMELINE_POINTS // 2 <= len(first) == len(second) <= MAX_TIMELINE_POINTS
    assert (first.count(900), second.count(800)) == (1, 1)
    assert second.index(800) == 300 // timeline.step_seconds


def test_steps_without_a_sample_keep_the_level_before():
    history = History([10])
    history.add(0.16, [30])
    assert history.timeline().device_mib == [[10, 10, 10, 30]]
