"""`vramplan check`: will the job that a file describes fit, and start?"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from vramplan.cli import render_check
from vramplan.cli.options import (
    PATH,
    PlanningOptions,
    json_option,
    overwrite_option,
    planning_options,
    read_assignments,
    size_mib,
    with_margin,
)
from vramplan.core import Hardware, InputError
from vramplan.core.files import refuse_existing
from vramplan.core.job import Job, framework_name
from vramplan.planner.preparation import with_data
from vramplan.planner.ways_out import with_gpu_count
from vramplan.predictor import Predictor
from vramplan.workflow.check import Check
from vramplan.workflow.check_input import CheckedFile, read_file

logger = logging.getLogger(__name__)


@click.command("check")
@click.argument("path", metavar="FILE", type=PATH)
@planning_options
@click.option(
    "--env",
    "variables",
    multiple=True,
    metavar="NAME=VALUE",
    help="A variable for the file to see; 1=VALUE is a script's first argument.",
)
@click.option("--out", type=PATH, metavar="PLAN.yaml", help="Write the job as a plan to probe.")
@overwrite_option
@json_option
def command(
    path: Path,
    variables: tuple[str, ...],
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    **shared: Any,
) -> None:
    """Judge a launch script, a TRL or NeMo RL YAML, or a plan. The file is never run.

    Exit status: 0 it fits; 1 it does not, or breaks a rule of its framework; 2 a value is missing;
    3 its back end or version is not modelled.

    \b
    Examples:
      vramplan check train.sh --gpu A100-80GB && sbatch train.sh
      vramplan check train.sh --gpu H100-80GB --env NGPUS=4 --out plan.yaml
      vramplan check dpo.yaml --gpu A100-40GB --gpus 8
    """
    options = PlanningOptions.take(shared)
    if out is not None:
        refuse_existing(out, overwrite)
    file = read_file(path, read_assignments(variables, "--env"))
    job, pinned = _job(file, options)
    predictor = Predictor.load()
    checks = [Check(file, job, hardware, predictor) for hardware in _targets(file, options)]
    if options.wants_fewest_gpus:
        checks = [check.on_fewest_gpus() for check in checks]
    check = min(checks, key=lambda each: (not each.passes, each.prediction.shortfall_mib))
    fix = check.fix()
    if out is not None:
        try:
            plan = check.plan(pinned, options.data)
        except InputError as error:
            logger.warning("%s was not written. %s", out, error)
            out = None
        else:
            plan.save(out)
    if as_json:
        render_check.print_json(check, checks, fix)
    else:
        render_check.print_check(check, checks, fix, saved_as=out)
    if not check.passes:
        raise click.exceptions.Exit(1)


def _job(file: CheckedFile, options: PlanningOptions) -> tuple[Job, dict[str, Any]]:
    """The job, and the settings that the command line gave."""
    reading = file.reading
    if options.framework and framework_name(options.framework) != reading.framework:
        raise InputError(f"{file.path} is for {reading.framework}. Drop --for {options.framework}.")
    pinned = dict(options.apply_to(Job(reading.kind, "", reading.framework)).given)
    supplied = {"model": options.model, "gpu_count": options.gpus}
    file.require([*pinned, *(name for name, value in supplied.items() if value)])
    job = reading.job(options.model).replace(**pinned)
    try:
        _ = job.shape
    except InputError as error:
        if options.model:
            raise
        raise InputError(f"{error} To stand in for the model of {file.path}: --model.") from error
    return with_data(job, options.data), pinned


def _targets(file: CheckedFile, options: PlanningOptions) -> list[Hardware]:
    """The command line wins over the file, and the file over this machine."""
    reading = file.reading
    gpu_count, nodes = options.gpu_count, options.nodes
    if gpu_count is None and reading.gpu_count:
        per_node = reading.gpu_count // (reading.nodes or 1)
        gpu_count = per_node * nodes if nodes else reading.gpu_count
    if nodes is None and gpu_count == reading.gpu_count:
        nodes = reading.nodes
    names_card = bool(options.cards or options.devices)
    if file.plan and not names_card:
        return [_adjusted(file.plan.hardware, gpu_count, options)]
    host_mib = reading.host_memory_mib
    described = replace(
        options,
        cards=options.cards if names_card or not reading.card else (reading.card,),
        gpus=None
        if gpu_count is None or (options.devices and not options.gpus)
        else str(gpu_count),
        nodes=options.nodes if options.devices else nodes,
        cpus=options.cpus or reading.cpus,
        host_memory=options.host_memory or (f"{host_mib}MiB" if host_mib else None),
    )
    return described.targets(reading.kind)


def _adjusted(hardware: Hardware, gpu_count: int | None, options: PlanningOptions) -> Hardware:
    if gpu_count not in (None, hardware.gpu_count):
        hardware = with_gpu_count(hardware, gpu_count or 1)
    changes = {
        "nodes": options.nodes,
        "cpus": options.cpus,
        "host_memory_mib": size_mib(options.host_memory),
        "memory_mib": size_mib(options.memory),
    }
    given = {name: value for name, value in changes.items() if value is not None}
    return with_margin(hardware.replace(**given), options.margin)
