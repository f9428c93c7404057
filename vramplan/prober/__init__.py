"""Confirming a plan on the real hardware, within a budget.

`Probe` is imported where it is used: it brings Optuna, which a run without a probe can spare.
"""

import logging
import os
from collections.abc import Sequence

from vramplan import planner
from vramplan.core import DoesNotFitError, Plan, RunError
from vramplan.core.units import parse_seconds
from vramplan.prober.budget import Budget, trial_seconds
from vramplan.prober.context import is_confirmed_here

logger = logging.getLogger(__name__)

SHARE_OF_RUN = 0.1
LONGEST_DEFAULT_SECONDS = 600


def probe(
    plan: Plan,
    *,
    budget: str | float = "5m",
    attempts: int | None = None,
    command: Sequence[str] | None = None,
    save_to: str | os.PathLike[str] | None = None,
) -> Plan:
    """Find the fastest settings that keep the margin on this machine; update and return the plan.

    `plan.confirmed` holds the result. `command` is the trainer's, as a list of arguments; the
    built-in jobs need none. With `save_to`, the plan is written there after each trial. A trial
    that fails for another reason than memory raises RunError, unless an earlier one confirmed.
    """
    from vramplan.prober.trials import Probe

    done = Probe(plan, Budget(parse_seconds(budget), attempts), command or ())
    done.run(lambda: None if save_to is None else plan.save(save_to))
    if done.error and not done.confirmed:
        raise RunError(f"A trial failed, and not for lack of device memory. {done.error}")
    return plan


def probe_before_run(plan: Plan, rows: int, budget: str | float | None = None) -> None:
    """Probe a built-in job in place, unless it is confirmed here or too small to be worth it."""
    if is_confirmed_here(plan):
        logger.info("The plan is confirmed on this machine, so it is not probed again.")
        return
    seconds = _default_seconds(plan, rows) if budget is None else parse_seconds(budget)
    if budget is None and seconds < trial_seconds(plan.job):
        logger.info("Skipping the probe: it would take more than a tenth of this job's time.")
        return
    from vramplan.prober.trials import Probe

    done = Probe(plan, Budget(seconds)).run()
    if done.confirmed:
        return
    if done.error:
        raise RunError(f"A trial failed, and not for lack of memory. {done.error}")
    ran_out = any(trial.outcome == "memory_failure" for trial in done.trials)
    if ran_out and plan.best.prediction.label == "memory_failure":
        raise DoesNotFitError(
            f"No trial fitted in {plan.hardware}. Give it more memory, or shorter rows."
        )
    reason = done.search.stop_reason
    logger.warning("Nothing was confirmed: %s. Going on with the prediction.", reason)


def _default_seconds(plan: Plan, rows: int) -> float:
    run_seconds = rows * planner.cost(plan.tuned_job, plan.hardware)
    longest_seconds = max(LONGEST_DEFAULT_SECONDS, 3 * trial_seconds(plan.job))
    return min(SHARE_OF_RUN * run_seconds, longest_seconds)
