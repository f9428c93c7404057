"""No command replaces a file that it reads, whichever of the two it learns of first."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vramplan.core.errors import InputError

_Identity = tuple[int, int]
"""A device and an inode, so that a link counts as its target."""

_read: dict[_Identity, Path] = {}
_replaced: dict[_Identity, Path] = {}
_is_guarding = False


@contextmanager
def one_command() -> Iterator[None]:
    """Outside of one, nothing is noted: a program may well save a plan where it loaded it."""
    global _is_guarding
    was_guarding, _is_guarding = _is_guarding, True
    try:
        yield
    finally:
        _is_guarding = was_guarding
        if not was_guarding:
            _read.clear()
            _replaced.clear()


def will_read(path: Path) -> None:
    _note(path, _read)


def will_replace(path: Path) -> None:
    _note(path, _replaced)


def _note(path: Path, files: dict[_Identity, Path]) -> None:
    if not _is_guarding or not os.path.exists(path):  # noqa: PTH110 (Path's can raise)
        return
    status = path.stat()
    identity = status.st_dev, status.st_ino
    files[identity] = path
    if identity in _read and identity in _replaced:
        raise InputError(
            f"{_replaced[identity]} is an input of this command, and is never replaced. "
            "Choose another name for the output."
        )
