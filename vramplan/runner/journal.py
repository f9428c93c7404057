"""Results as they finish, on disk, so that the same command can take up a broken run."""

import fcntl
import logging
import os
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from vramplan.core import InputError, RunError
from vramplan.core.files import check_version
from vramplan.core.work import Result, RowError
from vramplan.frameworks.builtin.engines import OWN

logger = logging.getLogger(__name__)

JOURNAL_VERSION = 1
SYNC_SECONDS = 5.0  # Chosen.
"""The time between syncs, and so the most that a power cut loses. A killed process loses none."""
_MAX_HEADER_BYTES = 1 << 20  # Chosen, so that a file which is no journal is not read whole.

_UNSAID = {"engine": OWN}

_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[Result] = msgspec.json.Decoder(Result)


class Journal:
    """JSON lines: a header with the run's identity, then a result a line, in any order.

    Opening it locks it for as long as this process lives. Memory is 8 bytes for each row.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._made_folder = not os.path.exists(path.parent)  # noqa: PTH110 (Path's can raise)
        self._file = _open_locked(path)
        self._offsets = array("q")  # For each row; 0, the header's own, stands for "not done".
        self._end = self._file.seek(0, os.SEEK_END)
        self._synced = time.monotonic()
        self._is_worth_keeping = self._end > 0
        self.resumed_rows = 0

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_worth_keeping:
            self.path.unlink(missing_ok=True)
        self._file.close()
        if self._made_folder:
            with suppress(OSError):  # Unless it holds something by now.
                self.path.parent.rmdir()

    def begin(self, identity: dict[str, Any], rows: int, *, overwrite: bool) -> None:
        """Take over what an equal run left. Another run's results go only with `overwrite`."""
        identity = msgspec.json.decode(_encoder.encode(identity))
        self._offsets = array("q", [0]) * rows
        try:
            if self._is_resumable(identity):
                self._read_offsets()
                return
        except InputError:
            if not overwrite:
                raise
            logger.warning("%s is from a different run; starting again.", self.path)
        self._file.truncate(0)
        self._end, self._is_worth_keeping = 0, False
        self._write(_encoder.encode({"version": JOURNAL_VERSION, "run": identity}) + b"\n")

    def unfinished_run(self) -> dict[str, Any]:
        """The identity of the run whose results it holds; empty where it holds none."""
        with self._reader() as file, suppress(msgspec.DecodeError, UnicodeDecodeError):
            header = msgspec.json.decode(file.readline(_MAX_HEADER_BYTES), type=_JournalHeader)
            return header.run if file.read(1) else {}
        return {}

    def has(self, row: int) -> bool:
        return self._offsets[row] > 0

    def append(self, results: Sequence[Result]) -> None:
        lines = [_encoder.encode(result) + b"\n" for result in results]
        offset = self._end
        self._is_worth_keeping = True
        self._write(b"".join(lines))
        for result, line in zip(results, lines, strict=True):
            self._offsets[result.row] = offset
            offset += len(line)

    def results(self, rows: range) -> Iterator[Result]:
        with self._reader() as file:
            for row in rows:
                file.seek(self._offsets[row])
                yield _decoder.decode(file.readline())

    def discard(self) -> None:
        """Have the file removed on closing, once the output is written."""
        self._is_worth_keeping = False

    def _reader(self) -> BinaryIO:
        # On the locked descriptor: where NFS emulates the lock, closing another may release it.
        file = open(self._file.fileno(), "rb", closefd=False)  # noqa: SIM115
        file.seek(0)
        return file

    def _is_resumable(self, identity: dict[str, Any]) -> bool:
        with self._reader() as file:
            line, has_results = file.readline(_MAX_HEADER_BYTES), bool(file.read(1))
        if not has_results and b'{"version"'.startswith(line[:10]):
            return False
        try:
            header = msgspec.json.decode(line, type=_JournalHeader)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise InputError(
                f"{self.path} is not a journal. Move it away, or replace it with --overwrite."
            ) from None
        check_version(header.version, JOURNAL_VERSION, f"The journal {self.path}")
        if changes := _changes(header.run, identity):
            raise InputError(
                f"{self.path} holds an unfinished run, and this one differs: {'; '.join(changes)}. "
                "Undo that to resume, choose another --out, or start again with --overwrite."
            )
        return True

    def _read_offsets(self) -> None:
        """Find the finished rows. Damaged lines and failed rows are left to be done again."""
        with self._reader() as file:
            self._end = len(file.readline())
            for line in file:
                if not line.endswith(b"\n"):
                    break
                row = _finished_row(line)
                if row is not None and 0 <= row < len(self._offsets) and not self.has(row):
                    self._offsets[row] = self._end
                    self.resumed_rows += 1
                self._end += len(line)
        self._file.truncate(self._end)

    def _write(self, data: bytes) -> None:
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise RunError(
                f"Cannot write {self.path}: {error.strerror}. Finished rows are kept: make room, "
                "then run the same command to resume."
            ) from error
        self._end += len(data)


class _JournalHeader(msgspec.Struct):
    version: int
    run: dict[str, Any] = {}


def _open_locked(path: Path) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_taken = os.fstat(file.fileno()).st_nlink == 0  # Its owner finished just now.
    except BlockingIOError:
        is_taken = True
    except OSError as error:  # Lustre, mounted without `flock`.
        logger.warning("Cannot lock %s (%s): start no second run on it.", path, error.strerror)
        is_taken = False
    if is_taken:
        file.close()
        raise InputError(
            f"Another run is writing this output ({path} is locked). Wait for it to end, or "
            "choose another --out."
        )
    return file


def _finished_row(line: bytes) -> int | None:
    try:
        result = _decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return None if isinstance(result, RowError) else result.row


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def describe(name: str) -> str:
        was, new = (run.get(name, _UNSAID.get(name)) for run in (before, now))
        is_short = max(len(str(was)), len(str(new))) < 60
        return f"{name} was {was!r} and is {new!r}" if is_short else f"the {name} changed"

    return [describe(name) for name in before | now if before.get(name) != now.get(name)]
