"""Steering a real run: the script's Trainer gets the plan's settings, or the user hears why not."""

import logging
from collections.abc import Sequence
from pathlib import Path

from vramplan.core import Hardware, Plan, VramplanError
from vramplan.devices.process import Supervised
from vramplan.launch.command import Steerable, live_command
from vramplan.prober.context import check_confirmation
from vramplan.prober.live_adoption import Script, adopt_script, check_flags_arrived
from vramplan.prober.steered import LaunchSteering
from vramplan.prober.ways import Way

logger = logging.getLogger(__name__)

_NOT_ARRIVED = "THE PLAN'S SETTINGS DID NOT ARRIVE, so the script runs with its own. %s"


class RunSteering:
    """For a framework that cannot be steered it does nothing, and `env` is empty."""

    def __init__(
        self, plan: Plan, command: Sequence[str], hardware: Hardware, way: Way, scratch: Path
    ) -> None:
        self._plan, self._command, self._hardware, self._way = plan, command, hardware, way
        self._steering = LaunchSteering(scratch, way, is_trial=False)
        self._is_steerable = isinstance(plan.job.tool, Steerable)
        self._has_answered = False
        self._why_not: str | None = None
        self.env = self._steering.env if self._is_steerable else {}

    @property
    def poll_seconds(self) -> float:
        return 0.1 if self._is_steerable and not (self._has_answered or self._why_not) else 1.0

    @property
    def ran_the_plan(self) -> bool:
        """Whether the run's peak is that of the plan's job."""
        return self._why_not is None and (self._has_answered or self._way is not Way.INSIDE)

    def attend(self, process: Supervised) -> None:
        """Answer the Trainer if it waits. A refusal ends the command before it trains."""
        if not self._has_answered and (script := self._steering.channel.read("question")):
            try:
                self._answer(script)
            except VramplanError:
                process.stop(0)
                raise
            self._has_answered = True
        if self._why_not is None and (why := self._steering.why_unsteered(process)):
            self._why_not = why
            logger.warning(_NOT_ARRIVED, why)

    def conclude(self, exit_code: int) -> bool | None:
        """Whether the settings arrived. If not, that is said again below the script's output."""
        channel = self._steering.channel
        self._why_not = channel.read("unsteered")
        if self._why_not is None and channel.has("arrived"):
            return True
        if self._why_not is None and self._way is Way.INSIDE and not exit_code:
            self._why_not = "It ended without training with a transformers Trainer."
        if self._why_not:
            logger.warning(_NOT_ARRIVED.replace("runs", "ran"), self._why_not)
            return False
        if self._way is Way.WATCHED_FLAGS and not exit_code:
            logger.warning(
                "NO TRAINER WAS SEEN. The plan's settings were appended as flags, and did not "
                "arrive unless the program reads them."
            )
        return None

    def _answer(self, script: Script) -> None:
        plan, hardware, live = self._plan, self._hardware, live_command().live()
        if self._way is not Way.INSIDE:
            check_flags_arrived(plan.tuned_job, script, hardware, None)
            return self._steering.answer({})
        names = adopt_script(plan, script, hardware)
        check_confirmation(plan, self._command)
        fields = live.fields(plan.tuned_job, hardware, names)
        logger.info("Setting %s.", ", ".join(f"{name}={fields[name]}" for name in sorted(fields)))
        return self._steering.answer(fields)
