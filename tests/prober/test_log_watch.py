from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramplan.prober.log_watch import TAIL_LINES, LogWatch

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. Zürich"
LOG = f"loading\r 50%\r100%\r\n\x1b[36m(WorkerDict pid=1)\x1b[0m {OOM}\r\nlast".encode()


@given(st.lists(st.integers(0, len(LOG)), max_size=6))
def test_chunks_may_end_anywhere(cuts):
    log, edges = LogWatch(), [0, *sorted(cuts), len(LOG)]
    for start, end in pairwise(edges):
        log.feed(LOG[start:end])
    assert log.memory_line.startswith("torch.OutOfMemoryError")
    shown = ["loading", " 50%", "100%", f"(WorkerDict pid=1) {OOM}", "last"]
    assert log.tail().split("\n") == [f"  {line}" for line in shown]


def test_the_tail_is_short_and_printable_whatever_the_output():
    log = LogWatch()
    log.feed(b"\xff\x00\x07\x1b]0;title\n" * 10**5 + b"y" * 10**4)
    lines = log.tail().split("\n")
    assert len(lines) == TAIL_LINES
    assert all(line.isprintable() and len(line) < 400 for line in lines)
    assert log.memory_line is None


@pytest.mark.parametrize(
    ("text", "is_raised", "ended_for_memory"),
    [
        (f"[rank1]: {OOM}\nRuntimeError: Connection closed by peer", True, True),
        (f"ERROR 01-02 03:04:05 [core.py:9] {OOM}", True, True),
        ("slurmstepd: error: Detected 1 oom_kill event", False, True),
        (f"Prompt: why do I get {OOM}?\nKeyError: 'chosen'", False, False),
        (f"{{'prompt': '[help] {OOM}'}}\nKeyError: 'chosen'", False, False),
        (f"Prompt: why do I get {OOM}?\n{OOM}", True, True),
    ],
)
def test_a_quoted_failure_is_not_the_cause_of_another(text, is_raised, ended_for_memory):
    log = LogWatch()
    log.feed(text.encode())
    assert (log.is_raised, log.ended_for_memory) == (is_raised, ended_for_memory)
