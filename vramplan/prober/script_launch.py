"""One steered launch of the user's command, which leaves their files as they were."""

import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vramplan.core import Hardware
from vramplan.devices import trainer_env
from vramplan.launch.command import Timing
from vramplan.prober import step_timing
from vramplan.prober.budget import Budget
from vramplan.prober.commands import trainer_monitor
from vramplan.prober.observation import Ending
from vramplan.prober.steered import LaunchSteering
from vramplan.prober.supervision import TrialProcess
from vramplan.prober.ways import Way

logger = logging.getLogger(__name__)

_NAMED_FILES = 3


class ScriptLaunch:
    """It starts at once, and waits at its Trainer's constructor until `time_steps` lets it on.

    `arguments` makes the command, given the launch's own temporary folder.
    """

    def __init__(
        self,
        arguments: Callable[[Path], Sequence[str]],
        way: Way,
        hardware: Hardware,
        budget: Budget,
    ) -> None:
        with ExitStack() as resources:
            folder = tempfile.TemporaryDirectory(prefix="vramplan-", ignore_cleanup_errors=True)
            self.scratch = Path(resources.enter_context(folder))
            self.log_path = self.scratch / "log"
            self.steering = LaunchSteering(self.scratch, way, is_trial=True)
            resources.callback(self._restore)
            env = trainer_env(hardware) | self.steering.env
            monitor = trainer_monitor(hardware, enforce=True)
            trial = TrialProcess(arguments(self.scratch), env, monitor, budget, self.log_path)
            self._trial = resources.enter_context(trial)
            if way is not Way.FLAGS:
                trial.grace_seconds = 0  # On SIGTERM, many a script saves a checkpoint.
            self._resources = resources.pop_all()

    def __enter__(self) -> "ScriptLaunch":
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def why_unsteered(self) -> str | None:
        return self.steering.why_unsteered(self._trial.process)

    def script(self) -> Any:
        """Wait for the description of its Trainer. None if the launch ends without one."""
        channel = self.steering.channel
        self._trial.follow(lambda: channel.has("question") or bool(self.why_unsteered))
        return channel.read("question")

    def time_steps(self, timing: Timing) -> Any:
        """Follow it until its steps are timed well enough. None if it made no full steps."""
        channel, start_up_seconds = self.steering.channel, None

        def is_done() -> bool:
            nonlocal start_up_seconds
            if (report := channel.read("steps")) is None:
                return channel.has("failure") or bool(self.why_unsteered)
            start_up_seconds = start_up_seconds or time.monotonic() - self._trial.started
            return channel.has("failure") or step_timing.is_enough(report, timing, start_up_seconds)

        self._trial.follow(is_done, may_hang=False)
        return channel.read("steps")

    def end(self) -> Ending:
        return self._trial.end()

    def _restore(self) -> None:
        if files := self.steering.restore_originals():
            others = f" and {len(files) - _NAMED_FILES} more" * (len(files) > _NAMED_FILES)
            names = ", ".join(map(str, files[:_NAMED_FILES]))
            logger.info("  Put back what the script had replaced or deleted: %s%s.", names, others)
