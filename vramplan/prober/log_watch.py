"""Reading a command's output as it grows, in bounded memory and as fast as it can be written."""

import re
from collections.abc import Callable

import click

from vramplan.launch.logs.failures import (
    CONSEQUENCE,
    EXCEPTION,
    MEMORY_FAILURES,
    is_memory_failure,
    match_failure,
)
from vramplan.launch.logs.stream import clean, lines_with

CHUNK_BYTES = 2**22
TAIL_BYTES = 2**16
TAIL_LINES = 20
SHOWN_LINE_CHARS = 300

_PHRASES = {wording.phrase for wording in MEMORY_FAILURES}
# An error's name opens the line, or follows the prefix of a logger: "ERROR 01-02 [core.py:9] ".
_RAISED = re.compile(r"(?:[^\"']{0,120}\] )?[\w.]{0,120}(?:Error|Exception)\b")


class LogWatch:
    """A log's reader, which notices an out-of-memory line and a server's word that it is up.

    Such a line proves nothing alone: a printed sample may quote one.
    """

    def __init__(self, is_ready: Callable[[str], bool] | None = None) -> None:
        self._is_ready = is_ready
        self._end = b""
        self.memory_line: str | None = None
        self.is_raised = False
        """Whether the error opens that line, as a quoted one seldom does."""
        self.ready = False

    def feed(self, chunk: bytes) -> None:
        """Take more output. An unended line counts too: a process may hang before it ends it."""
        block = self._end.rpartition(b"\n")[2][-4 * SHOWN_LINE_CHARS :] + chunk
        self._end = (self._end + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]
        if self._is_ready and not self.ready:
            self.ready = any(map(self._is_ready, _lines(block)))
        for start, end in [] if self.is_raised else lines_with(block, _PHRASES):
            line = clean(block[start:end])
            if not self.is_raised and (found := match_failure(line, MEMORY_FAILURES)):
                self.memory_line = _printable(line)
                self.is_raised = found[1].start() == 0 or bool(_RAISED.match(line))

    @property
    def ended_for_memory(self) -> bool:
        """Of a process that failed: whether it was for memory, and not for a later error."""
        if self.memory_line is None or self.is_raised:
            return self.is_raised
        errors = [each for each in _lines(self._end) if EXCEPTION.search(each)]
        causes = [each for each in errors if not CONSEQUENCE.search(each)]
        return not causes or is_memory_failure(causes[-1])

    def tail(self) -> str:
        lines = [line for line in _lines(self._end) if line.strip()][-TAIL_LINES:]
        return "\n".join(f"  {_printable(line)}" for line in lines)


def _lines(block: bytes) -> list[str]:
    return re.split(r"[\r\n]", block.decode(errors="replace"))


def _printable(line: str) -> str:
    """The line without colours and control characters, fit for a plan and a terminal."""
    plain = click.unstyle(line[: 4 * SHOWN_LINE_CHARS]).expandtabs()
    return "".join(filter(str.isprintable, plain))[:SHOWN_LINE_CHARS].rstrip()
