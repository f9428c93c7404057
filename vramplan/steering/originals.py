"""Copies of the files that a trial's script replaces or deletes, to put back afterwards.

A script may clear its output folder, or save a tokenizer into it, before it trains.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .channel import Channel, halt

MAX_KEPT_BYTES = 2**30
"""For each process."""

_FOLDER = "originals"
_OF_LIBRARIES = {".cache", ".triton", "__pycache__"}


def restore(channel: Channel) -> list[Path]:
    """Put every original back, and list them."""
    kept, restored = channel.folder / _FOLDER, []
    for copy in filter(_is_file_or_link, list(kept.rglob("*"))):
        restored.append(file := Path("/") / copy.relative_to(kept))
        file.parent.mkdir(parents=True, exist_ok=True)
        if copy.is_symlink() or file.is_symlink():
            file.unlink(missing_ok=True)
        shutil.copy2(copy, file, follow_symlinks=False)
    return restored


class Keeper:
    """`audit` is for `sys.addaudithook`; `guard` is for the writers that bypass Python's `open`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._started_ns = 0
        with contextlib.suppress(FileNotFoundError):
            self._started_ns = channel.marker.stat().st_mtime_ns  # An older file is the user's.
        self._kept_bytes = 0
        self._busy = threading.local()

    def audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            if details[2] & os.O_TRUNC:
                self._keep(details[0])
        elif event in ("shutil.rmtree", "os.truncate"):
            self._keep(details[0])
        elif event == "os.remove" and details[1] in (None, -1):  # With a folder's, it is rmtree's.
            self._keep(details[0], follows_links=False)
        elif event == "os.rename":
            for path in details[:2]:
                self._keep(path, follows_links=False)

    def guard(self, write: Callable[..., Any], path_name: str) -> Callable[..., Any]:
        """The writer, whose second argument is a path, keeping what is there first."""

        @functools.wraps(write)
        def guarded(*arguments: Any, **options: Any) -> Any:
            self._keep(arguments[1] if len(arguments) > 1 else options.get(path_name))
            return write(*arguments, **options)

        return guarded

    def _keep(self, named: Any, follows_links: bool = True) -> None:
        if not isinstance(named, (str, bytes, os.PathLike)) or getattr(self._busy, "is_set", False):
            return
        self._busy.is_set, files = True, []
        with contextlib.suppress(OSError, ValueError):  # The script's own call reports a bad path.
            path = Path(os.fsdecode(named))
            path = path.resolve() if follows_links else path.parent.resolve() / path.name
            is_tree = path.is_dir() and not path.is_symlink()
            files = list(filter(self._is_users, path.rglob("*") if is_tree else [path]))
        try:
            self._kept_bytes += sum(file.lstat().st_size for file in files)
            if self._kept_bytes > MAX_KEPT_BYTES:
                raise OSError("it is over 1 GiB")
            for file in files:
                self._copy(file)
        except (FileNotFoundError, PermissionError):
            pass  # Another rank was first, or the script may not touch it either.
        except OSError as error:
            self._stop(os.fsdecode(named), error)
        finally:
            self._busy.is_set = False

    def _is_users(self, file: Path) -> bool:
        return (
            _is_file_or_link(file)
            and file.lstat().st_mtime_ns <= self._started_ns
            and file.parts[1] not in ("proc", "sys")
            and file.suffix != ".lock"
            and _OF_LIBRARIES.isdisjoint(file.parts)
        )

    def _copy(self, file: Path) -> None:
        """A copy takes its place only once it is whole, and only if no rank made one before."""
        copy = self._channel.folder / _FOLDER / file.relative_to("/")
        partial = self._channel.folder / f"copy.{os.getpid()}.{threading.get_ident()}"
        shutil.copy2(file, partial, follow_symlinks=False)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.link(partial, copy, follow_symlinks=False)
        partial.unlink()

    def _stop(self, path: str, error: OSError) -> None:
        self._channel.send(
            "unsteered",
            f"It would replace or delete {path}, of which no copy can be kept ({error}). Let it "
            "skip that where the variable VRAMPLAN_TRIAL is set.",
        )
        halt()


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()
