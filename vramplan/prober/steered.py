"""vramplan's end of the steering of a command's processes. `vramplan.steering` is the other."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramplan import steering
from vramplan.core import RunError
from vramplan.devices.process import Supervised
from vramplan.launch.command import live_command
from vramplan.prober.ways import Way
from vramplan.steering import channel, originals

BOOT_FOLDER = Path(steering.__file__).with_name("boot")
LOOK_SECONDS = 0.25
"""Between two looks for a process that escaped. Importing torch takes longer than two."""
ESCAPED = (
    "It starts Python without vramplan's PYTHONPATH. Where it sets that variable, let it add to "
    'it: `export PYTHONPATH="mine:$PYTHONPATH"`. Leave out Python\'s -E, -I and -S, and `env -i`.'
)


class LaunchSteering:
    """For one launch. `env` is what the command needs in its environment."""

    def __init__(self, scratch: Path, way: Way, is_trial: bool) -> None:
        (folder := scratch / "steering").mkdir()
        self.channel = channel.Channel(folder.resolve())
        self.channel.marker.write_bytes(b"steered")
        self._is_watched = way is not Way.FLAGS
        self._next_look, self._suspects = 0.0, set[int]()
        paths = [str(BOOT_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.env = {"PYTHONPATH": os.pathsep.join(paths), channel.FOLDER_VARIABLE: str(folder)}
        self.env[channel.PACKAGES_VARIABLE] = ",".join(live_command().packages)
        if not self._is_watched:
            self.env[channel.OWN_LOOP_VARIABLE] = "1"
        if is_trial:
            self.env |= {channel.TRIAL_VARIABLE: "1", "WANDB_MODE": "disabled"}

    def answer(
        self, kept: dict[str, Any], on_top: Mapping[str, Any] = {}, row_tokens: int | None = None
    ) -> None:
        """Have the fields set. Those of `kept` must still hold when training starts."""
        fields = {**kept, **on_top}
        held = {name: fields[name] for name in kept}
        self.channel.send("answer", {"fields": fields, "kept": held, "row_tokens": row_tokens})

    def why_unsteered(self, process: Supervised) -> str | None:
        """Why the settings cannot arrive, as soon as that shows."""
        if self._is_watched and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + LOOK_SECONDS
            pids = [] if self.channel.has("question") else process.pids()
            suspects = set(filter(self._has_escaped, pids))
            if suspects & self._suspects:  # Once proves nothing: an exec can cut the reading short.
                self.channel.send("unsteered", ESCAPED)
            self._suspects = suspects
        why: str | None = self.channel.read("unsteered")
        return why

    def restore_originals(self) -> list[Path]:
        """Where that fails, the copies are moved out of the folder that is about to go."""
        try:
            return originals.restore(self.channel)
        except OSError as error:
            refuge = shutil.move(self.channel.folder, tempfile.mkdtemp(prefix="vramplan-kept-"))
            raise RunError(
                f"A file that the script changed cannot be put back: {error}. The originals are "
                f"in {refuge}."
            ) from error

    def _has_escaped(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            mapped = Path(f"/proc/{pid}/maps").read_bytes()
            return b"libtorch_python" in mapped and os.fsencode(self.channel.marker) not in mapped
        return False
