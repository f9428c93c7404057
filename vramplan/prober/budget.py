"""How much wall time and how many launches a probe may spend, and roughly what a trial takes."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from vramplan.core import DTYPE_BYTES, InputError, Job
from vramplan.core.plan import Trial

logger = logging.getLogger(__name__)

LOADED_BYTES_PER_SECOND = 500e6
WIND_DOWN_SECONDS = 0.5
"""The time kept back to stop a trial and save the plan."""


@dataclass(frozen=True)
class Budget:
    seconds: float = float("inf")
    attempts: int | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.attempts is not None and self.attempts < 0:
            raise InputError(f"The number of attempts cannot be {self.attempts}. Give 1 or more.")

    @property
    def spent_seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def left_seconds(self) -> float:
        """The time left for trials; zero or less once they must stop."""
        return self.seconds - WIND_DOWN_SECONDS - self.spent_seconds


def trial_seconds(job: Job) -> float:
    checkpoint_bytes = job.shape.parameters * DTYPE_BYTES.get(job.shape.dtype, 2)
    return job.tool.start_up_seconds + checkpoint_bytes / LOADED_BYTES_PER_SECOND


def warn_if_too_short(job: Job, budget: Budget, earlier: Sequence[Trial]) -> None:
    """Warn of a budget that may not hold one trial. Earlier trials know better than an estimate."""
    finished = [trial.seconds for trial in earlier if trial.outcome.endswith("_margin")]
    cut_off = [trial.seconds for trial in earlier if trial.outcome == "timeout"]
    seconds = min(finished) if finished else max([trial_seconds(job), *(1.5 * s for s in cut_off)])
    if budget.left_seconds < seconds:
        logger.warning(
            "The %.0f s that are left may not hold one trial, which takes roughly %.0f s. "
            "Give a larger --budget.",
            max(0, budget.left_seconds),
            seconds,
        )
