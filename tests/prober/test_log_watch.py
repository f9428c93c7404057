from itertools import pairwise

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
    assert log.memory_line.startswith("(WorkerDict pid=1) torch.OutOfMemoryError")
    shown = ["loading", " 50%", "100%", f"(WorkerDict pid=1) {OOM}", "last"]
    assert log.tail().split("\n") == [f"  {line}" for line in shown]


def test_the_tail_is_short_and_printable_whatever_the_output():
    log = LogWatch()
    log.feed(b"\xff\x00\x07\x1b]0;title\n" * 1000 + b"y" * 10**6)
    lines = log.tail().split("\n")
    assert len(lines) == TAIL_LINES + 1
    assert all(line.isprintable() and len(line) < 400 for line in lines)
    assert log.memory_line is None
