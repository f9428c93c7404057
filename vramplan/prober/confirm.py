"""A probe from start to end: bind the plan to this machine, search, and record each trial."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vramplan.core import Hardware, Job, RunError, Tuning
from vramplan.core.plan import Plan, Trial
from vramplan.core.units import parse_seconds
from vramplan.predictor import Predictor
from vramplan.prober.adoption import adopt
from vramplan.prober.budget import Budget
from vramplan.prober.command_trials import CommandTrials
from vramplan.prober.commands import check_command
from vramplan.prober.context import hardware_here
from vramplan.prober.durations import warn_if_too_short
from vramplan.prober.engine_trials import EngineTrials
from vramplan.prober.observation import Observation

logger = logging.getLogger(__name__)

SavePath = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Report:
    confirmed: bool
    trials: list[Trial]
    """Of this probe alone."""
    earlier_trials: int
    stop_reason: str

    @property
    def error(self) -> str | None:
        return next((trial.message for trial in self.trials if trial.outcome == "error"), None)


def probe(
    plan: Plan,
    *,
    budget: str | float = "5m",
    attempts: int | None = None,
    command: Sequence[str] | None = None,
    save_to: SavePath = None,
) -> Plan:
    """Find the fastest settings that keep the margin on this machine; update and return the plan.

    `plan.confirmed` holds the result. `command` is the trainer's, as a list of arguments; the
    built-in jobs need none. With `save_to`, the plan is written there after each trial. A trial
    that fails for another reason than memory raises RunError, unless an earlier one confirmed.
    """
    report = run_trials(plan, Budget(parse_seconds(budget), attempts), command or (), save_to)
    if report.error and not report.confirmed:
        raise RunError(f"A trial failed, and not for lack of device memory. {report.error}")
    return plan


def run_trials(plan: Plan, budget: Budget, command: Sequence[str], save_to: SavePath) -> Report:
    from vramplan.prober.records import Records  # Imports Optuna, which a plain run can spare.

    if command or not plan.job.tool.runs_here:
        check_command(plan, command)
    hardware = hardware_here(plan)
    predictor = Predictor.load()
    try_job = _trials_for(plan, hardware, predictor, budget, command)
    records = Records(plan, hardware, predictor, command)
    _save(plan, save_to)  # A plan that cannot be written is better found before a launch.

    def attempt(tuned: Tuning) -> Observation:
        if not records.trials:
            warn_if_too_short(plan.job, budget, records.earlier)
        settings = ", ".join(f"{name}={value}" for name, value in tuned.items())
        logger.info("Trial %d: %s", len(records.trials) + 1, settings or "the pinned settings")
        with tempfile.TemporaryDirectory(prefix="vramplan-", ignore_cleanup_errors=True) as scratch:
            return try_job(plan.job_with(tuned), Path(scratch))

    for tuned, observation in records.search.run(attempt, budget):
        records.add(tuned, observation)
        _save(plan, save_to)
        logger.info("  %s", observation.summary())
    confirmed = records.search.best is not None
    return Report(confirmed, records.trials, len(records.earlier), records.search.stop_reason)


def _trials_for(
    plan: Plan, hardware: Hardware, predictor: Predictor, budget: Budget, command: Sequence[str]
) -> Callable[[Job, Path], Observation]:
    if hardware.card.name != plan.hardware.card.name:
        logger.warning("The plan was made for %s; it is probed for %s.", plan.hardware, hardware)
    if command:
        return CommandTrials(adopt(plan, command, hardware, predictor), hardware, predictor, budget)
    return EngineTrials(plan, hardware, budget)


def _save(plan: Plan, path: SavePath) -> None:
    if path is not None:
        plan.save(path)
