"""The probe inside `run`, which must cost little beside the run itself."""

import logging

from vramplan import planner
from vramplan.core import DoesNotFitError, Plan, RunError
from vramplan.core.units import parse_seconds
from vramplan.prober.budget import Budget
from vramplan.prober.confirm import SavePath, run_trials
from vramplan.prober.context import is_confirmed_here
from vramplan.prober.durations import trial_seconds

logger = logging.getLogger(__name__)

SHARE_OF_RUN = 0.1
LONGEST_DEFAULT_SECONDS = 600


def probe_before_run(
    plan: Plan, rows: int, budget: str | float | None = None, save_to: SavePath = None
) -> None:
    """Probe a built-in job in place, unless it is confirmed here or too small to be worth it."""
    if is_confirmed_here(plan):
        logger.info("The plan is confirmed on this machine, so it is not probed again.")
        return
    seconds = _default_seconds(plan, rows) if budget is None else parse_seconds(budget)
    if budget is None and seconds < trial_seconds(plan.job):
        logger.info("Skipping the probe: it would take more than a tenth of this job's time.")
        return
    report = run_trials(plan, Budget(seconds), (), save_to)
    if report.confirmed:
        return
    if report.error:
        raise RunError(f"A trial failed, and not for lack of memory. {report.error}")
    if plan.best.prediction.label == "memory_failure" and any(
        trial.outcome == "memory_failure" for trial in report.trials
    ):
        raise DoesNotFitError(
            f"No trial fitted in {plan.hardware}. Give it more memory, or shorter rows."
        )
    logger.warning("Nothing was confirmed: %s. Going on with the prediction.", report.stop_reason)


def _default_seconds(plan: Plan, rows: int) -> float:
    run_seconds = rows * planner.cost(plan.tuned_job, plan.hardware)
    return min(
        SHARE_OF_RUN * run_seconds, max(LONGEST_DEFAULT_SECONDS, 3 * trial_seconds(plan.job))
    )
