"""From a file and the planning options to a `Check`, and its fix: for `check` and `explain`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from vramplan.cli import render
from vramplan.cli.options import PlanningOptions
from vramplan.cli.render import say
from vramplan.core import Hardware, InputError, guard
from vramplan.core.job import Job, framework_name
from vramplan.core.units import format_chance, format_mib
from vramplan.planner.preparation import with_data
from vramplan.planner.ways_out import with_gpu_count
from vramplan.predictor import Predictor
from vramplan.workflow.check import Check, Fix
from vramplan.workflow.check_input import CheckedFile, read_file

env_option = click.option(
    "--env",
    multiple=True,
    metavar="NAME=VALUE",
    help="A variable for the file to see; 1=VALUE is a script's first argument.",
)


def checks_of(file: CheckedFile, given: PlanningOptions) -> tuple[list[Check], dict[str, Any]]:
    """One for each card, and the settings that the command line gave."""
    job, pinned = _job(file, given)
    predictor = Predictor.load()
    checks = [
        Check(file, job, hardware, predictor, _price(file, given, hardware))
        for hardware in _targets(file, given)
    ]
    return [check.on_fewest_gpus() for check in checks] if given.fewest else checks, pinned


def read(path: Path, env: dict[str, str], given: PlanningOptions) -> CheckedFile:
    """The file, with the keys and defaults of the versions that the command line names."""
    file = read_file(path, env)
    if file.reading.data:
        guard.will_read(Path(file.reading.data))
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


def print_fix(fix: Fix, *, has_problems: bool) -> None:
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


def fix_fields(fix: Fix) -> dict[str, Any]:
    fields = {"fix": fix.changes, "diff": fix.diff, "ways_out": fix.ways_out}
    return fields | ({"blocker": fix.blocker} if fix.blocker else {})
