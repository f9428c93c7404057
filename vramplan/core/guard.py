"""No command replaces a file that it reads, whichever of the two it learns of first."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vramplan.core.errors import InputError

_Identity = tuple[int, int]
"""A device and an inode, so that a link counts as its target."""

_read: dict[_Identity, Path] = {}
_replaced: dict[_Identity, Path] = {}
_models: set[str] = set()
_is_guarding = False
_OF_A_MODEL = (".safetensors", ".bin", ".json", ".model", ".tiktoken", ".txt", ".jinja", ".py")


@contextmanager
def one_command() -> Iterator[None]:
    """Outside of one, nothing is noted: a program may well save a plan where it loaded it."""
    global _is_guarding
    was_guarding, _is_guarding = _is_guarding, True
    try:
        yield
    except InputError:
        verify()
        raise
    finally:
        _is_guarding = was_guarding
        if not was_guarding:
            _read.clear()
            _replaced.clear()
            _models.clear()


def will_read(path: Path) -> None:
    _note(path, _read)


def will_load(*models: str | None) -> None:
    """Note the own files of local models and adapters. Results may lie beside those."""
    for model in set(filter(None, models)) - _models if _is_guarding else ():
        _models.add(model)
        with suppress(OSError, ValueError, RuntimeError):  # It is a hub id, or no folder's name.
            for file in Path(model).expanduser().iterdir():
                if file.suffix in _OF_A_MODEL:
                    will_read(file)


def will_replace(path: Path) -> None:
    _note(path, _replaced)


def verify() -> None:
    """Called again before a write, since a reader may take the refusal for an unreadable file."""
    for identity in _read.keys() & _replaced.keys():
        raise InputError(
            f"{_replaced[identity]} is an input of this command, and is never replaced. "
            "Choose another name for the output."
        )


def _note(path: Path, files: dict[_Identity, Path]) -> None:
    if not _is_guarding:
        return
    with suppress(OSError, ValueError):  # Nothing is there, or it is no file's name.
        status = Path(os.path.realpath(os.path.expanduser(path))).stat()  # noqa: PTH111
        files[status.st_dev, status.st_ino] = path
    verify()
