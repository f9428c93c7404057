"""The user's own measurements: one JSON object a line, on this machine only.

Writers take a lock and replace the file whole, so a reader needs no lock and never sees half a row.
"""

import codecs
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import spelling
from vramplan.core.errors import InputError, VramplanError
from vramplan.core.files import atomic_path, check_version
from vramplan.core.measurement import MEASUREMENT_VERSION, SPEEDS, Measurement
from vramplan.core.paths import user_data_dir
from vramplan.core.units import MIB

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 128 * MIB
LOCK_SECONDS = 20
ID_LENGTH = 12


def path() -> Path:
    return user_data_dir() / "measurements.jsonl"


def identify(measurement: Measurement) -> str:
    """A digest of what was observed, so one run has one id under any file name or import date."""
    as_stored = measurement
    with suppress(msgspec.ValidationError):  # JSON has no NaN, so such a row has no stored form
        as_stored = msgspec.json.decode(msgspec.json.encode(measurement), type=Measurement)
    # A row from before speeds were kept has no such fields, and keeps its id.
    no_speed = {name: msgspec.UNSET for name in SPEEDS if getattr(as_stored, name) is None}
    observed = msgspec.structs.replace(as_stored, version=1, source="", created="", **no_speed)
    return hashlib.sha256(msgspec.json.encode(observed, order="sorted")).hexdigest()[:ID_LENGTH]


def _run_id(measurement: Measurement) -> str:
    """The id without versions, defaults and speeds, of which each release stores more."""
    usual: Mapping[str, Any] = {}
    with suppress(VramplanError, KeyError):  # A row of an unknown framework has no defaults.
        usual = spelling.defaults(measurement.kind, measurement.framework)
    kept = {
        name: value
        for name, value in msgspec.to_builtins(measurement.settings).items()
        if not name.endswith(("_version", "_v1"))
        if value != msgspec.to_builtins(usual.get(name))
    }
    return identify(msgspec.structs.replace(measurement, settings=kept, **dict.fromkeys(SPEEDS)))


def load() -> list[Measurement]:
    """Oldest first. What cannot be read is left out with a warning, and stays in the file."""
    try:
        rows = list(_parse(_stored_lines(), path()))
    except InputError as error:
        logger.warning("Your measurements are not used. %s", error)
        return []
    if errors := [row for row in rows if isinstance(row, InputError)]:
        logger.warning("%d of your measurements are not used. %s", len(errors), errors[0])
    return [row for row in rows if isinstance(row, Measurement)]


def append(measurement: Measurement) -> None:
    """Keep a probe's or a run's result. Failing to must not fail the work, so it only warns."""
    try:
        with _editing() as lines:
            lines.append(_line(measurement))
    except InputError as error:
        logger.warning("This measurement was not kept. %s", error)


def merge(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Add those that are not there yet, all or none, and return them."""
    added = []
    with _editing() as lines:
        known = {_run_id(row) for row in _parse(lines, path()) if isinstance(row, Measurement)}
        for measurement in measurements:
            if (digest := _run_id(measurement)) not in known:
                known.add(digest)
                added.append(measurement)
        lines += map(_line, added)
    return added


def remove(is_unwanted: Callable[[Measurement], bool]) -> int:
    """Delete the measurements that match, and count them."""
    with _editing() as lines:
        count_before = len(lines)
        lines[:] = [
            line
            for line, row in zip(lines, _parse(lines, path()), strict=True)
            if not (isinstance(row, Measurement) and is_unwanted(row))
        ]
    return count_before - len(lines)


def export(measurements: Iterable[Measurement], file: Path) -> None:
    _write(map(_line, measurements), file)


def read_export(file: Path) -> list[Measurement]:
    """Every row of a file that `export` wrote; one bad row refuses the file."""
    rows = export_rows(file)
    if errors := [row for row in rows if isinstance(row, InputError)]:
        raise errors[0]
    return [row for row in rows if isinstance(row, Measurement)]


def export_rows(file: Path) -> list[Measurement | InputError | None]:
    """For each line of such a file, its row, what is wrong with it, or None where it is blank."""
    return list(_parse(_lines(file), file))


@contextmanager
def _editing() -> Iterator[list[bytes]]:
    from filelock import FileLock, Timeout  # slow to import, and `suggest` only reads

    try:
        path().parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path().with_suffix(".lock"), timeout=LOCK_SECONDS):
            lines = _stored_lines()
            yield lines
            _write(lines, path())
    except Timeout as error:
        raise InputError(f"Another vramplan is still writing {path()}. Try again.") from error
    except OSError as error:
        raise InputError(
            f"Cannot write {path()}: {error.strerror}. Set VRAMPLAN_HOME to a writable folder."
        ) from error


def _stored_lines() -> list[bytes]:
    return _lines(path()) if os.path.exists(path()) else []  # noqa: PTH110 (Path's can raise)


def _lines(file: Path) -> list[bytes]:
    """Bytes, not text, so that damage costs only its own line."""
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_FILE_BYTES // MIB} MiB.")
    return content.rstrip().splitlines()


def _line(measurement: Measurement) -> bytes:
    return msgspec.json.encode(measurement)


def _write(lines: Iterable[bytes], file: Path) -> None:
    with atomic_path(file) as temporary, temporary.open("wb") as out:
        out.writelines(line + b"\n" for line in lines)
        out.flush()
        os.fsync(out.fileno())


def _parse(lines: Iterable[bytes], file: Path) -> Iterator[Measurement | InputError | None]:
    """One item for each line: None for a blank one."""
    for number, line in enumerate(lines, 1):
        where = f"{file}, line {number}"
        try:
            yield _decode(line, where) if line.strip() else None
        except InputError as error:
            yield error
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            yield InputError(f"{where} is not a measurement ({error}). Mend or delete the line.")


def _decode(line: bytes, where: str) -> Measurement:
    # A crash can leave NULs before a whole row, and joined files a byte-order mark.
    line = line.strip(b"\0").removeprefix(codecs.BOM_UTF8)
    check_version(msgspec.json.decode(line, type=dict).get("version"), MEASUREMENT_VERSION, where)
    return msgspec.json.decode(line, type=Measurement)
