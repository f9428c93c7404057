"""Roughly how long one trial takes, to say beforehand when a budget cannot hold it."""

import logging
from collections.abc import Sequence

from vramplan.core import DTYPE_BYTES, Job
from vramplan.core.plan import Trial
from vramplan.prober.budget import Budget

logger = logging.getLogger(__name__)

LOADED_BYTES_PER_SECOND = 500e6


def trial_seconds(job: Job) -> float:
    checkpoint_bytes = job.shape.parameters * DTYPE_BYTES.get(job.shape.dtype, 2)
    return job.tool.start_up_seconds + checkpoint_bytes / LOADED_BYTES_PER_SECOND


def warn_if_too_short(job: Job, budget: Budget, earlier: Sequence[Trial]) -> None:
    """The plan's own trials know better than the estimate."""
    finished = [trial.seconds for trial in earlier if trial.outcome.endswith("_margin")]
    cut_off = [trial.seconds for trial in earlier if trial.outcome == "timeout"]
    seconds = min(finished) if finished else max([trial_seconds(job), *(1.5 * s for s in cut_off)])
    if budget.left_seconds < seconds:
        logger.warning(
            "A budget of %.0f s may not hold one trial, which takes roughly %.0f s. "
            "Give a larger --budget.",
            budget.seconds,
            seconds,
        )
