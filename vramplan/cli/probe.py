"""`vramplan probe`: confirm a plan on this machine."""

import logging
import signal
import time
from pathlib import Path

import click

from vramplan.cli import options, render
from vramplan.core import InputError
from vramplan.core.plan import Confirmation, Plan, Trial
from vramplan.core.units import format_mib, parse_seconds
from vramplan.prober.budget import Budget

logger = logging.getLogger(__name__)

LONGEST_START_UP_SECONDS = 5


@click.command("probe")
@click.argument("plan_path", metavar="PLAN.yaml", type=click.Path(path_type=Path))
@click.argument("trainer", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--budget", default="5m", metavar="TIME", help="Wall time in all. Default: 5m.")
@click.option("--attempts", type=click.IntRange(0), metavar="N", help="At most N launches.")
@options.memory_option
@options.margin_option
@options.json_option
def command(
    plan_path: Path,
    trainer: tuple[str, ...],
    budget: str,
    attempts: int | None,
    memory_mib: int | None,
    margin: str | None,
    as_json: bool,
) -> None:
    """Confirm a plan on this machine, within a budget.

    Tries the predicted best settings, measures their peak and speed, and goes on while something
    may be faster. The plan is updated after each trial, and a second probe resumes. COMMAND is
    your trainer's, and runs for a few steps. Where PLAN.yaml does not exist, it is written from
    the Trainer that COMMAND builds, within --memory and --margin.

    \b
    Examples:
      vramplan probe plan.yaml --budget 2m
      vramplan probe plan.yaml --budget 20m --attempts 2 -- bash train.sh
      vramplan probe new.yaml -- torchrun --nproc_per_node 4 train.py
    """
    started = time.monotonic() - _start_up_seconds()
    from vramplan.prober.trials import Probe

    limits = Budget(parse_seconds(budget), attempts, started)
    # A scheduler's SIGTERM tidies up as Ctrl-C does.
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if trainer and not plan_path.exists():
            _write_plan(plan_path, trainer, memory_mib, margin, limits)
        elif memory_mib or margin:
            raise InputError(f"--memory and --margin are for a new plan. {plan_path} has its own.")
        plan = Plan.load(plan_path)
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
        "tokens_per_second": confirmation and _rate(plan, confirmation),
    }
    ending = f"Stopped after {len(probe.trials)} new trial(s): {probe.search.stop_reason}."
    render.print_result(as_json, fields, _verdict(plan, confirmation, ending))
    raise click.exceptions.Exit(0 if probe.confirmed else 1)


def _write_plan(
    path: Path, trainer: tuple[str, ...], memory_mib: int | None, margin: str | None, budget: Budget
) -> None:
    from vramplan.prober.live_adoption import hardware_of, plan_of
    from vramplan.prober.script_trials import script_of

    logger.info("%s does not exist, so it is written from the script's own Trainer.", path)
    script = script_of(trainer, budget)
    plan = plan_of(script, options.with_margin(hardware_of(script, memory_mib), margin))
    plan.save(path)
    model = script["model"]["name"] or "the script's model"
    logger.info("Planned %s of %s on %s.", plan.job.kind, model, plan.hardware)
    for line in (*plan.notes, *plan.ways_out):
        logger.info("  %s", line)


def _start_up_seconds() -> float:
    """This process's age. Zero for an old one, such as a shell that ended in `exec vramplan`."""
    import psutil

    age_seconds = time.time() - psutil.Process().create_time()
    return age_seconds if 0 < age_seconds < LONGEST_START_UP_SECONDS else 0.0


def _trial_fields(plan: Plan, trial: Trial) -> dict[str, object]:
    shown = ("tuned", "outcome", "peak_mib", "seconds", "message", "run_seconds", "speed_error")
    settings = plan.job_with(trial.tuned).to_dict()
    own = {name: getattr(trial, name) for name in shown}
    return {"settings": settings, "tokens_per_second": trial.rate, **own}


def _rate(plan: Plan, confirmation: Confirmation) -> float | None:
    own = (confirmation.context, confirmation.tuned)
    return next(
        (each.rate for each in plan.trials[::-1] if (each.context, each.tuned) == own), None
    )


def _verdict(plan: Plan, confirmation: Confirmation | None, ending: str) -> str:
    if confirmation is None:
        return f"Nothing confirmed. {ending}"
    speed = f", {rate:,.0f} tokens/s" if (rate := _rate(plan, confirmation)) else ""
    return (
        f"Confirmed on {plan.hardware}: peak {format_mib(confirmation.peak_mib)} of "
        f"{format_mib(plan.hardware.capacity_mib)}{speed}\n"
        f"  {render.assignments(confirmation.tuned) or 'the pinned settings'}\n{ending}"
    )
