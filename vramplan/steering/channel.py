"""The folder through which a script's processes and vramplan talk: one JSON file a message."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import time
from pathlib import Path
from typing import Any, Literal, NoReturn

FOLDER_VARIABLE = "VRAMPLAN_STEERING"
PACKAGES_VARIABLE = "VRAMPLAN_PACKAGES"
TRIAL_VARIABLE = "VRAMPLAN_TRIAL"
OWN_LOOP_VARIABLE = "VRAMPLAN_OWN_LOOP"
"""Set where a program is known to obey its flags, so that it may train without a Trainer."""

Topic = Literal["question", "answer", "arrived", "unsteered", "steps", "failure"]

POLL_SECONDS = 0.02
_LONGEST_HALT_SECONDS = 60


class Channel:
    """On another node the folder is absent, and nothing that is sent there arrives."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.marker = self.folder / "marker"
        """vramplan writes it as it starts the command."""

    def send(self, topic: Topic, message: Any) -> None:
        with contextlib.suppress(FileNotFoundError):
            partial = self.folder / f"{topic}.{os.getpid()}"
            partial.write_text(json.dumps(message, default=str), encoding="utf-8")
            partial.replace(self.folder / topic)

    def read(self, topic: Topic) -> Any:
        """The latest message, or None."""
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / topic).read_bytes())
        return None

    def has(self, topic: Topic) -> bool:
        return (self.folder / topic).exists()

    def ask(self, question: Any) -> Any:
        """vramplan's answer; None if it is out of reach."""
        self.send("question", question)
        while self.folder.is_dir() and not self.has("answer"):
            time.sleep(POLL_SECONDS)
        return self.read("answer")

    def check_in(self) -> mmap.mmap | None:
        """Map the folder's marker. That shows in /proc, goes with a fork, and ends with an exec."""
        with contextlib.suppress(OSError), self.marker.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return None


def halt() -> NoReturn:
    """Wait to be killed. After an exit, a `finally` or the shell script's next line would run."""
    time.sleep(_LONGEST_HALT_SECONDS)
    os._exit(1)
