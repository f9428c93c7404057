"""The bytes of an input: a file, gzip or a pipe, and its lines within the size limit."""

import atexit
import functools
import gzip
import io
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, gettempdir
from typing import IO, cast

from vramplan.core import InputError, guard
from vramplan.core.files import GZIP_MAGIC
from vramplan.inputs.rows import MAX_ROW_CHARACTERS

STDIN = "-"
_names_of_copies: dict[str, str] = {}
"""Each pipe's name by its copy's path, so that messages keep it when the copy is opened again."""


@dataclass(frozen=True, slots=True)
class InputFile:
    path: Path
    name: str
    """What messages call it: the path as typed, or `standard input`."""

    def error(self, cause: str, line: int | None = None) -> InputError:
        return InputError(f"{self.name}{f', line {line}' if line else ''}: {cause}.")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        guard.will_read(self.path)
        try:
            with self.path.open("rb") as file:
                compressed = file.peek().startswith(GZIP_MAGIC)
                yield cast("IO[bytes]", gzip.open(file)) if compressed else file  # noqa: SIM115
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self.error(f"the gzip data is damaged or cut short ({error})") from None
        except OSError as error:
            raise self.error(f"cannot be read ({error.strerror or error})") from None

    def pieces(self, size: int) -> Iterator[tuple[int, str]]:
        """(line number, text): whole lines, or parts of `size` characters of a longer one.

        Every line ending is read as a line feed, so a file gives the same tokens from any system.
        """
        number = 1
        with self.open() as file:
            text = io.TextIOWrapper(file, encoding="utf-8-sig")
            try:
                while piece := text.readline(size):
                    if "\0" in piece:
                        raise self.error("a NUL byte, which is no text; save it as UTF-8", number)
                    yield number, piece
                    number += piece.endswith("\n")
            except UnicodeDecodeError as error:
                number += error.object.count(b"\n", 0, error.start)
                raise self.error("this is not UTF-8 text; save it as UTF-8", number) from None

    def lines(self) -> Iterator[tuple[int, str | None]]:
        """(line number, line); None stands for a line past the limit, which is never held whole."""
        skipped = 0
        for number, piece in self.pieces(MAX_ROW_CHARACTERS + 1):
            if number == skipped:
                continue
            if len(piece) > MAX_ROW_CHARACTERS and not piece.endswith("\n"):
                skipped = number
                yield number, None
            else:
                # Files that were joined with `cat` have their byte-order marks in the middle.
                yield number, piece.removeprefix("\ufeff")


def locate(path: str | Path) -> InputFile:
    """A source that can be read many times; a pipe is copied to a temporary file, once."""
    name = str(path)
    if name == STDIN:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("`-` means standard input, but nothing is piped in; name a file")
        guard.will_read(Path("/dev/stdin"))
        return _spool(sys.stdin.buffer, "standard input")
    source = InputFile(Path(path).expanduser(), _names_of_copies.get(name, name))
    try:
        source.path.stat()
        if source.path.is_fifo():
            return _spool(source.path, source.name)
    except FileNotFoundError:
        raise source.error("no such file or folder; check the path") from None
    except OSError as error:
        raise source.error(f"cannot be read ({error.strerror})") from None
    return source


@functools.cache
def _spool(pipe: Path | IO[bytes], name: str) -> InputFile:
    opened = pipe.open("rb") if isinstance(pipe, Path) else nullcontext(pipe)
    try:
        with opened as stream, NamedTemporaryFile(prefix="vramplan-input-", delete=False) as copy:
            atexit.register(Path(copy.name).unlink, missing_ok=True)
            shutil.copyfileobj(stream, copy)
    except OSError as error:
        raise InputError(
            f"piped input cannot be copied to {gettempdir()} ({error.strerror}); "
            "name a file, or set TMPDIR to a folder with room"
        ) from None
    _names_of_copies[copy.name] = name
    return InputFile(Path(copy.name), name)
