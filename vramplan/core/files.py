"""Reading small files within limits, and writing so that nothing is lost."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vramplan.core import guard
from vramplan.core.errors import InputError
from vramplan.core.units import MIB

MAX_TEXT_BYTES = 1 * MIB
GZIP_MAGIC = b"\x1f\x8b"  # RFC 1952.


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """A UTF-8 file, without its byte-order mark and with line ends as `\\n`."""
    guard.will_read(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if len(text.encode()) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes / MIB:g} MiB for such a file.")
    return text


def is_file(path: Path) -> bool:
    """Whether `path` is a file. `Path.is_file` raises for a long name or a closed folder."""
    return os.path.isfile(path)  # noqa: PTH113


def refuse_existing(path: Path, overwrite: bool, holds_all_of: Path | None = None) -> None:
    """Refuse an output that exists, unless it may be replaced; and always one that is an input.

    The input `holds_all_of` passes into the output whole, so it alone may be updated in place.
    """
    if not (
        holds_all_of and path.exists() and holds_all_of.exists() and path.samefile(holds_all_of)
    ):
        guard.will_replace(path)
    if path.resolve().exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or replace it with --overwrite.")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Give a temporary name to write to; it becomes `path` only if the block succeeds."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a plain file. Give a file name.")
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(target)
        try:
            yield temporary
            guard.verify()
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def _clear_leftovers(target: Path) -> None:
    """Remove the temporary files of writers of `target` that were killed."""
    import psutil

    for path in target.parent.glob(f".{glob.escape(target.name)}.*.tmp"):
        pid = path.name.split(".")[-2]
        if pid.isdecimal() and len(pid) < 8 and not psutil.pid_exists(int(pid)):
            path.unlink(missing_ok=True)


def check_version(found: object, supported: int, what: str) -> None:
    """Refuse a stored format that this release does not know."""
    if isinstance(found, bool) or not isinstance(found, int) or found < 1:
        raise InputError(f"{what} has no format version, so vramplan did not write it.")
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, and this vramplan reads up to {supported}. "
            "Upgrade vramplan."
        )
