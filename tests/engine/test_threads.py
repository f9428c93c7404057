from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.engine.helpers import drain, engine_for, prompts, tokens
from vramplan.engine import threads

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs the affinity mask")


@pytest.fixture
def pass_a_second(monkeypatch, request):
    """Of five cores this process may use four. It keeps one busy, and others so many more."""
    clock = SimpleNamespace(seconds=0.0, busy_seconds=0.0)

    def cpu_times(percpu):
        each_core = [clock.busy_seconds / 4] * 4 + [clock.seconds]
        return [SimpleNamespace(user=seconds, nice=0, system=0) for seconds in each_core]

    def advance(busy_cores):
        clock.seconds += 1
        clock.busy_seconds += 1 + busy_cores

    now = partial(getattr, clock, "seconds")
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=now, process_time=now))
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(psutil, "cpu_times", cpu_times)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    return advance


@pytest.mark.parametrize(("most", "expected"), [(4, [4, 3, 2, 4]), (2, [2, 2, 1, 2])])
def test_threads_follow_the_cores_that_others_leave(pass_a_second, tiny_model, most, expected):
    torch.set_num_threads(most)
    engine, seen = engine_for("generate", tiny_model, max_new_tokens=1), []
    engine._model.module.model.register_forward_hook(
        lambda *_: seen.append(torch.get_num_threads())
    )
    for row, (busy_cores, count) in enumerate(zip((0.2, 0.7, 3, 0), expected, strict=True)):
        pass_a_second(busy_cores)
        drain(engine, prompts(tokens(row, 5)))
        assert (seen[-1], torch.get_num_threads()) == (count, most)
