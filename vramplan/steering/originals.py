"""A journal of what a trial's script replaces, deletes or renames, to be undone afterwards.

A script may clear its output folder, or save a tokenizer into it, before it trains.
"""

from __future__ import annotations

import contextlib
import filecmp
import functools
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .channel import Channel, halt

MAX_KEPT_BYTES = 2**30
"""For each process."""
_MAX_TOKENIZER_FILE_BYTES = 2**26

_FOLDER = "originals"
_OF_LIBRARIES = {".cache", ".triton", "__pycache__"}


def restore(channel: Channel) -> list[Path]:
    """Undo the journal, its last entry first, and list what had changed."""
    changed = []
    for entry in sorted((channel.folder / _FOLDER).glob("*.json"), reverse=True):
        undo = json.loads(entry.read_bytes())
        path = Path(undo["path"])
        if "moved_to" in undo:
            is_undone = _move_back(Path(undo["moved_to"]), undo["inode"], path)
        else:
            is_undone = _copy_back(entry.with_suffix(".copy"), path)
        changed += [path] * is_undone
    return sorted(set(changed))


def _move_back(moved: Path, inode: int, path: Path) -> bool:
    """Whatever is at the old name now, the trial made."""
    if not os.path.lexists(moved) or moved.lstat().st_ino != inode:
        return False
    if _is_folder(path):
        shutil.rmtree(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    moved.replace(path)
    return True


def _copy_back(copy: Path, file: Path) -> bool:
    if copy.is_symlink() or file.is_symlink():
        file.unlink(missing_ok=True)
    elif file.is_file() and filecmp.cmp(copy, file):
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(copy, file, follow_symlinks=False)
    return True


class Keeper:
    """`audit` is for `sys.addaudithook`; `guard` is for the writers that bypass Python's `open`."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._journal = channel, channel.folder / _FOLDER
        self._started_ns = 0  # An older file is the user's.
        with contextlib.suppress(FileNotFoundError):
            self._started_ns = channel.marker.stat().st_mtime_ns
            self._journal.mkdir(exist_ok=True)
        self._kept_bytes = 0
        self._busy = threading.local()

    def audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            if details[2] & os.O_TRUNC:
                self._safely(self._before_write, details[0])
        elif event == "os.truncate":
            self._safely(self._before_write, details[0])
        # With a folder's descriptor, a removal is rmtree's.
        elif event == "shutil.rmtree" or (event == "os.remove" and details[1] in (None, -1)):
            self._safely(self._before_removal, details[0])
        elif event == "os.rename":
            self._safely(self._before_rename, *details[:2])

    def guard(self, write: Callable[..., Any], path_name: str) -> Callable[..., Any]:
        """The writer, whose second argument is a file or a tokenizer's folder, after a copy."""

        @functools.wraps(write)
        def guarded(*arguments: Any, **options: Any) -> Any:
            path = arguments[1] if len(arguments) > 1 else options.get(path_name)
            self._safely(self._before_write, path)
            return write(*arguments, **options)

        return guarded

    def _before_write(self, path: Path) -> None:
        if not path.is_dir():
            return self._keep([path.resolve()])
        files = (each.resolve() for each in path.iterdir() if each.is_file())
        return self._keep(each for each in files if each.stat().st_size < _MAX_TOKENIZER_FILE_BYTES)

    def _before_removal(self, path: Path) -> None:
        self._keep(_files_of(path))

    def _before_rename(self, source: Path, target: Path) -> None:
        self._keep([target])
        if any(map(self._is_users, _files_of(source))):
            undo = {"path": str(source), "moved_to": str(target), "inode": source.lstat().st_ino}
            self._record(undo, None)

    def _safely(self, act: Callable[..., None], *named: Any) -> None:
        """Where no copy can be kept, the trial stops before the change."""
        is_named = all(isinstance(each, (str, bytes, os.PathLike)) for each in named)
        if not is_named or getattr(self._busy, "is_set", False):
            return
        self._busy.is_set = True
        try:
            paths = [Path(os.fsdecode(each)) for each in named]
            act(*(path.parent.resolve() / path.name for path in paths))
        except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
            pass  # Another rank was first, or the script's own call will fail too.
        except OSError as error:
            self._channel.send(
                "unsteered",
                f"It would replace or delete {os.fsdecode(named[-1])}, of which no copy can be "
                f"kept ({error}). Let it skip that where the variable VRAMPLAN_TRIAL is set.",
            )
            halt()
        finally:
            self._busy.is_set = False

    def _keep(self, candidates: Iterable[Path]) -> None:
        files = list(filter(self._is_users, candidates))
        self._kept_bytes += sum(file.lstat().st_size for file in files)
        if self._kept_bytes > MAX_KEPT_BYTES:
            raise OSError("it is over 1 GiB")
        for file in files:
            partial = self._journal / f"{os.getpid()}-{threading.get_ident()}.partial"
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(file, partial, follow_symlinks=False)
                self._record({"path": str(file)}, partial)

    def _record(self, undo: dict[str, Any], copy: Path | None) -> None:
        """Dated once the copy is whole, so that of several ranks' copies the first one wins."""
        entry = self._journal / f"{time.monotonic_ns():020}-{os.getpid()}.new"
        if copy:
            copy.rename(entry.with_suffix(".copy"))
        entry.write_text(json.dumps(undo), encoding="utf-8")
        entry.rename(entry.with_suffix(".json"))

    def _is_users(self, file: Path) -> bool:
        return (
            (file.is_symlink() or file.is_file())
            and file.lstat().st_mtime_ns <= self._started_ns
            and file.parts[1] not in ("proc", "sys")
            and file.suffix != ".lock"
            and _OF_LIBRARIES.isdisjoint(file.parts)
        )


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _files_of(path: Path) -> Iterable[Path]:
    return path.rglob("*") if _is_folder(path) else [path]
