"""`vramplan check`: will the job that a file describes fit, and start?"""

import logging
from pathlib import Path
from typing import Any

import click

from vramplan.cli import checking, options, render
from vramplan.cli.options import PlanningOptions
from vramplan.cli.render import say
from vramplan.core import InputError, guard
from vramplan.core.files import refuse_existing
from vramplan.workflow.check import Check, Fix

logger = logging.getLogger(__name__)


@click.command("check")
@click.argument("path", metavar="FILE", type=options.PATH)
@options.planning_options
@checking.env_option
@click.option(
    "--out", type=options.PATH, metavar="PLAN.yaml", help="Write the job as a plan to probe."
)
@options.output_options
def command(
    path: Path, env: list[str], out: Path | None, overwrite: bool, as_json: bool, **shared: Any
) -> None:
    """Judge a launch script, a trainer's YAML, or a plan. The file is never run.

    Exit status: 0 it fits; 1 it does not, or breaks a rule of its framework; 2 a value is missing;
    3 its back end, or a setting that may not fit, is not modelled.

    \b
    Examples:
      vramplan check train.sh --gpu A100-80GB && sbatch train.sh
      vramplan check train.sh --gpu H100-80GB --env NGPUS=4 --out plan.yaml
      vramplan check dpo.yaml --gpu A100-40GB --gpus 8
    """
    given = PlanningOptions.take(shared)
    if out is not None:
        refuse_existing(out, overwrite)
    file = checking.read(path, options.read_assignments(env, "--env"), given)
    checks, pinned = checking.checks_of(file, given)
    check = min(
        checks, key=lambda each: (not each.passes, each.status == 1, each.prediction.shortfall_mib)
    )
    fix = check.fix()
    if out is not None:
        try:
            plan = check.plan(pinned, given.data)
        except InputError as error:
            guard.verify()
            logger.warning("%s was not written. %s", out, error)
            out = None
        else:
            plan.save(out)
    if as_json:
        cards = {"cards": list(map(_fields, checks))} if len(checks) > 1 else {}
        render.print_json(_fields(check) | checking.fix_fields(fix) | cards)
    else:
        _print(check, checks, fix, saved_as=out)
    raise click.exceptions.Exit(check.status)


def _fields(check: Check) -> dict[str, Any]:
    return {
        **render.prediction_fields(check.prediction),
        **render.verdict_fields(check.job, check.hardware, check.passes),
        **render.total_fields(check.totals),
        "settings": check.job.to_dict() | {"gpu_count": check.hardware.gpu_count},
        "problems": check.problems,
        "unmodelled": check.file.reading.unmodelled,
        "fits_up_to": check.longest_fitting,
        "notes": check.notes(),
        **({"error": _cannot_judge(check)} if check.status > 1 else {}),
        "versions": check.versions(),
    }


def _print(check: Check, compared: list[Check], fix: Fix, saved_as: Path | None) -> None:
    cards = [(each.hardware, each.prediction, each.passes, each.totals) for each in compared]
    render.print_cards(cards, "passes", with_chance=False)
    render.print_prediction(check.job, check.hardware, check.prediction)
    render.print_time(check.hardware, check.prediction, check.totals)
    render.print_list("It fails whatever the memory", check.problems)
    if check.length_line:
        say(f"\n{check.length_line}", style="bold")
    render.print_list("Not modelled, so the real peak may differ", check.file.reading.unmodelled)
    render.print_list("Notes", dict.fromkeys(check.notes()))
    if check.status > 1:
        say(f"\n{_cannot_judge(check)}", style="bold yellow")
    elif check.status:
        checking.print_fix(fix, has_problems=bool(check.problems))
    if saved_as is not None:
        script = check.file.path if check.file.launch else "train.sh"
        probe = render.probe_command(check.job, saved_as, script)
        say(f"\nWrote {saved_as}. Tune and confirm it on the real hardware: {probe}")


def _cannot_judge(check: Check) -> str:
    return (
        f"Cannot judge: the figures leave out {', '.join(check.doubts)}, which may need more than "
        "the room that is left. Confirm the job with `vramplan probe`."
    )
