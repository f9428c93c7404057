"""Reading a command's output as it grows, in bounded memory."""

import codecs
import io
from collections import deque
from collections.abc import Callable

import click

from vramplan.launch.logs import is_memory_failure

CHUNK_BYTES = 2**16
MAX_LINE_CHARS = 4096
TAIL_LINES = 20
SHOWN_LINE_CHARS = 300


class LogWatch:
    """A log's reader, which notices an out-of-memory line and a server's word that it is up."""

    def __init__(self, is_ready: Callable[[str], bool] | None = None) -> None:
        self._is_ready = is_ready
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._open_line = ""
        self._last_lines: deque[str] = deque(maxlen=TAIL_LINES)
        self.memory_line: str | None = None
        self.ready = False

    def feed(self, chunk: bytes) -> None:
        """Take more output. An unended line counts too: a process may hang before it ends it."""
        lines = (self._open_line + self._decoder.decode(chunk)).split("\n")
        self._open_line = lines[-1][-MAX_LINE_CHARS:]
        self._last_lines.extend(line for line in lines[:-1] if line.strip())
        for line in lines:
            if self.memory_line is None and is_memory_failure(line):
                self.memory_line = _printable(line)
            if self._is_ready is not None and self._is_ready(line):
                self.ready = True

    def tail(self) -> str:
        lines = [*self._last_lines, self._open_line]
        return "\n".join(f"  {_printable(line)}" for line in lines if line.strip())


def _printable(line: str) -> str:
    """The line without colours and control characters, fit for a plan and a terminal."""
    plain = click.unstyle(line[: 4 * SHOWN_LINE_CHARS]).expandtabs()
    return "".join(filter(str.isprintable, plain))[:SHOWN_LINE_CHARS].rstrip()
