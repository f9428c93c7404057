"""`vramplan probe`: confirm a plan on this machine."""

import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vramplan.cli.options import json_option
from vramplan.core import Plan
from vramplan.core.units import format_mib, parse_seconds

if TYPE_CHECKING:
    from vramplan.prober.confirm import Report

LONGEST_START_UP_SECONDS = 5


@click.command("probe")
@click.argument("plan_path", metavar="PLAN.yaml", type=click.Path(path_type=Path))
@click.argument("trainer", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--budget", default="5m", metavar="TIME", help="Wall time in all. Default: 5m.")
@click.option("--attempts", type=click.IntRange(0), metavar="N", help="At most N launches.")
@json_option
def command(
    plan_path: Path, trainer: tuple[str, ...], budget: str, attempts: int | None, as_json: bool
) -> None:
    """Confirm a plan on this machine, within a budget.

    Tries the predicted best settings, learns from the result, and goes on only while something
    faster is likely to fit. The plan is updated after each trial, and a second probe resumes.
    COMMAND is your trainer's: each trial appends overrides for a few steps.

    \b
    Examples:
      vramplan probe plan.yaml --budget 2m
      vramplan probe plan.yaml --budget 20m --attempts 2 -- bash train.sh
    """
    started = time.monotonic() - _start_up_seconds()
    from vramplan.cli import render
    from vramplan.prober.budget import Budget
    from vramplan.prober.confirm import run_trials

    limits = Budget(parse_seconds(budget), attempts, started)
    plan = Plan.load(plan_path)
    # A scheduler's SIGTERM tidies up as Ctrl-C does.
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = run_trials(plan, limits, trainer, plan_path)
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    if report.error:
        click.echo(report.error, err=True)
    if as_json:
        render.print_json(_fields(plan, report, limits.spent_seconds))
    else:
        render.console().print(_verdict(plan, report))
    click.get_current_context().exit(0 if report.confirmed else 1)


def _start_up_seconds() -> float:
    """An older process did something else first, as a shell that ends in `exec vramplan` does."""
    import psutil

    age_seconds = time.time() - psutil.Process().create_time()
    return age_seconds if 0 < age_seconds < LONGEST_START_UP_SECONDS else 0.0


def _fields(plan: Plan, report: "Report", seconds: float) -> dict[str, Any]:
    trials = [
        {
            "settings": plan.job_with(trial.tuned).to_dict(),
            "tuned": trial.tuned,
            "outcome": trial.outcome,
            "peak_mib": trial.peak_mib,
            "seconds": trial.seconds,
            "message": trial.message,
        }
        for trial in report.trials
    ]
    confirmation = plan.confirmed if report.confirmed else None
    return {
        "confirmed": report.confirmed,
        "seconds": round(seconds, 2),
        "trials": trials,
        "earlier_trials": report.earlier_trials,
        "stop_reason": report.stop_reason,
        "settings": confirmation and plan.settings,
        "peak_mib": confirmation and confirmation.peak_mib,
    }


def _verdict(plan: Plan, report: "Report") -> str:
    from vramplan.cli.render import assignments

    ending = f"Stopped after {len(report.trials)} new trial(s): {report.stop_reason}."
    if not report.confirmed or plan.confirmed is None:
        return f"Nothing confirmed. {ending}"
    return (
        f"Confirmed on {plan.hardware}: peak {format_mib(plan.confirmed.peak_mib)} of "
        f"{format_mib(plan.hardware.capacity_mib)}\n"
        f"  {assignments(plan.confirmed.tuned) or 'the pinned settings'}\n{ending}"
    )
