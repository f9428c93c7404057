"""`vramplan check`: will the job that a file describes fit, and start?"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from vramplan.cli import options, render
from vramplan.cli.options import PlanningOptions
from vramplan.cli.render import say
from vramplan.core import Hardware, InputError
from vramplan.core.files import refuse_existing
from vramplan.core.job import Job, framework_name
from vramplan.core.units import format_chance, format_mib
from vramplan.planner.preparation import with_data
from vramplan.planner.ways_out import with_gpu_count
from vramplan.predictor import Predictor
from vramplan.workflow.check import Check, Fix
from vramplan.workflow.check_input import CheckedFile, read_file

logger = logging.getLogger(__name__)


@click.command("check")
@click.argument("path", metavar="FILE", type=options.PATH)
@options.planning_options
@click.option(
    "--env",
    multiple=True,
    metavar="NAME=VALUE",
    help="A variable for the file to see; 1=VALUE is a script's first argument.",
)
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
    file = _read(path, options.read_assignments(env, "--env"), given)
    job, pinned = _job(file, given)
    predictor = Predictor.load()
    checks = [
        Check(file, job, hardware, predictor, _price(file, given, hardware))
        for hardware in _targets(file, given)
    ]
    if given.fewest:
        checks = [check.on_fewest_gpus() for check in checks]
    check = min(
        checks, key=lambda each: (not each.passes, each.status == 1, each.prediction.shortfall_mib)
    )
    fix = check.fix()
    if out is not None:
        try:
            plan = check.plan(pinned, given.data)
        except InputError as error:
            logger.warning("%s was not written. %s", out, error)
            out = None
        else:
            plan.save(out)
    if as_json:
        mends = {"fix": fix.changes, "diff": fix.diff, "ways_out": fix.ways_out}
        mends |= {"blocker": fix.blocker} if fix.blocker else {}
        cards = {"cards": list(map(_fields, checks))} if len(checks) > 1 else {}
        render.print_json(_fields(check) | mends | cards)
    else:
        _print(check, checks, fix, saved_as=out)
    raise click.exceptions.Exit(check.status)


def _read(path: Path, env: dict[str, str], given: PlanningOptions) -> CheckedFile:
    """The file, with the keys and defaults of the versions that the command line names."""
    file = read_file(path, env)
    pinned = given.apply_to(Job(file.reading.kind, "", file.reading.framework))
    versions = {name: pinned.given[name] for name in pinned.tool.releases if name in pinned.given}
    return read_file(path, env, versions) if versions else file


def _job(file: CheckedFile, given: PlanningOptions) -> tuple[Job, dict[str, Any]]:
    """The job, and the settings that the command line gave."""
    reading = file.reading
    if given.framework and framework_name(given.framework) != reading.framework:
        raise InputError(f"{file.path} is for {reading.framework}. Drop --for {given.framework}.")
    pinned = dict(given.apply_to(Job(reading.kind, "", reading.framework)).given)
    supplied = {"model": given.model, "gpu_count": given.fewest or given.gpu_count is not None}
    file.require([*pinned, *(name for name, value in supplied.items() if value)])
    job = reading.job(given.model).replace(**pinned)
    try:
        _ = job.shape
    except InputError as error:
        if given.model:
            raise
        raise InputError(f"{error} To stand in for the model of {file.path}: --model.") from error
    return with_data(job, given.data), pinned


def _targets(file: CheckedFile, given: PlanningOptions) -> list[Hardware]:
    """The hardware to judge. The command line wins over the file, and that over this machine."""
    reading = file.reading
    gpu_count, nodes = given.gpu_count, given.nodes
    if gpu_count is None and reading.gpu_count:
        per_node = reading.gpu_count // (reading.nodes or 1)
        gpu_count = per_node * nodes if nodes else reading.gpu_count
    if nodes is None and gpu_count == reading.gpu_count:
        nodes = reading.nodes
    names_card = bool(given.cards or given.devices)
    if file.plan and not names_card:
        hardware = file.plan.hardware
        if gpu_count not in (None, hardware.gpu_count):
            hardware = with_gpu_count(hardware, gpu_count or 1)
        return [given.adjust(hardware)]
    host_mib = given.host_memory_mib
    described = replace(
        given,
        cards=given.cards if names_card or not reading.card else (reading.card,),
        gpu_count=given.gpu_count if given.devices and not given.fewest else gpu_count,
        nodes=given.nodes if given.devices else nodes,
        cpus=given.cpus or reading.cpus,
        host_memory_mib=(reading.host_memory_mib or None) if host_mib is None else host_mib,
    )
    return described.targets(reading.kind)


def _price(file: CheckedFile, given: PlanningOptions, hardware: Hardware) -> float | None:
    """A plan's own holds only for its card."""
    if not given.prices and file.plan and file.plan.hardware.card.name == hardware.card.name:
        return file.plan.price
    return given.price_of(hardware)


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
    render.print_time(check.job, check.hardware, check.prediction, check.totals)
    render.print_list("It fails whatever the memory", check.problems)
    if check.length_line:
        say(f"\n{check.length_line}", style="bold")
    render.print_list("Not modelled, so the real peak may differ", check.file.reading.unmodelled)
    render.print_list("Notes", dict.fromkeys(check.notes()))
    if check.status > 1:
        say(f"\n{_cannot_judge(check)}", style="bold yellow")
    elif check.status:
        _print_fix(fix, has_problems=bool(check.problems))
    if saved_as is not None:
        script = check.file.path if check.file.launch else "train.sh"
        probe = render.probe_command(check.job, saved_as, script)
        say(f"\nWrote {saved_as}. Tune and confirm it on the real hardware: {probe}")


def _cannot_judge(check: Check) -> str:
    return (
        f"Cannot judge: the figures leave out {', '.join(check.doubts)}, which may need more than "
        "the room that is left. Confirm the job with `vramplan probe`."
    )


def _print_fix(fix: Fix, *, has_problems: bool) -> None:
    if fix.prediction is None and has_problems and not fix.blocker and not fix.ways_out:
        say("\nMend what fails whatever the memory, then check again.", style="bold")
    elif fix.prediction is None:
        say("\nNo tuning, and no number of these GPUs, makes it pass.", style="bold")
        say(fix.blocker)
        render.print_list("Ways out", fix.ways_out)
    elif fix.changes or fix.diff:
        changes = f": {render.assignments(fix.changes)}" if fix.changes else ""
        say(f"\nSmallest fix{changes}", style="bold")
        say(
            f"Then the peak is {format_mib(fix.prediction.peak_mib)}, with a "
            f"{format_chance(fix.prediction.p_fit)} chance of fitting.\n"
        )
        # Not through rich, which drops carriage returns and expands tabs.
        for line in fix.diff.split("\n")[:-1]:
            click.secho(line, fg={"+": "green", "-": "red"}.get(line[:1]))
