"""`vramplan probe`: confirm a plan on this machine."""

import signal
import time
from pathlib import Path

import click

from vramplan.cli import render
from vramplan.cli.options import json_option
from vramplan.core.plan import Confirmation, Plan, Trial
from vramplan.core.units import format_mib, parse_seconds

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
    from vramplan.prober.budget import Budget
    from vramplan.prober.trials import Probe

    limits = Budget(parse_seconds(budget), attempts, started)
    plan = Plan.load(plan_path)
    # A scheduler's SIGTERM tidies up as Ctrl-C does.
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        probe = Probe(plan, limits, trainer).run(lambda: plan.save(plan_path))
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    if probe.error:
        click.echo(probe.error, err=True)
    confirmation = plan.confirmed if probe.confirmed else None
    fields = {
        "confirmed": probe.confirmed,
        "seconds": round(limits.spent_seconds, 2),
        "trials": [_trial_fields(plan, trial) for trial in probe.trials],
        "earlier_trials": len(probe.earlier),
        "stop_reason": probe.search.stop_reason,
        "settings": confirmation and plan.settings,
        "peak_mib": confirmation and confirmation.peak_mib,
    }
    ending = f"Stopped after {len(probe.trials)} new trial(s): {probe.search.stop_reason}."
    render.print_result(as_json, fields, _verdict(plan, confirmation, ending))
    raise click.exceptions.Exit(0 if probe.confirmed else 1)


def _start_up_seconds() -> float:
    """This process's age. Zero for an old one, such as a shell that ended in `exec vramplan`."""
    import psutil

    age_seconds = time.time() - psutil.Process().create_time()
    return age_seconds if 0 < age_seconds < LONGEST_START_UP_SECONDS else 0.0


def _trial_fields(plan: Plan, trial: Trial) -> dict[str, object]:
    shown = ("tuned", "outcome", "peak_mib", "seconds", "message")
    settings = plan.job_with(trial.tuned).to_dict()
    return {"settings": settings, **{name: getattr(trial, name) for name in shown}}


def _verdict(plan: Plan, confirmation: Confirmation | None, ending: str) -> str:
    if confirmation is None:
        return f"Nothing confirmed. {ending}"
    return (
        f"Confirmed on {plan.hardware}: peak {format_mib(confirmation.peak_mib)} of "
        f"{format_mib(plan.hardware.capacity_mib)}\n"
        f"  {render.assignments(confirmation.tuned) or 'the pinned settings'}\n{ending}"
    )
