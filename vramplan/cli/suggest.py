"""`vramplan suggest`: what fits, and the fastest settings that do."""

from pathlib import Path
from typing import Any

import click

from vramplan import planner
from vramplan.cli import render, render_plan
from vramplan.cli.options import (
    PATH,
    PlanningOptions,
    json_option,
    overwrite_option,
    planning_options,
)
from vramplan.core import InputError, Job, Plan
from vramplan.core.files import read_text, refuse_existing


@click.command("suggest")
@click.argument("kind", metavar="JOB")
@planning_options
@click.option("--system-file", type=PATH, help="generate: the system message, verbatim.")
@click.option("--eval", "eval_data", type=PATH, help="precompute: a second input to score.")
@click.option("--out", type=PATH, metavar="PLAN.yaml", help="Write the plan, for probe and run.")
@overwrite_option
@json_option
def command(
    kind: str,
    system_file: Path | None,
    eval_data: Path | None,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    **shared: Any,
) -> None:
    """Predict what fits and recommend settings. Needs no GPU.

    JOB is grpo, ppo, dpo, rm, sft, serve, generate or precompute. A setting that you give is
    pinned; the tunable ones that you leave out are searched.

    \b
    Examples:
      vramplan suggest grpo --model Qwen/Qwen2.5-7B-Instruct --gpu A100-40GB --gpus 4 --lora-rank 64
      vramplan suggest dpo --model Qwen/Qwen3-8B --gpu A100-80GB --gpu H200 --gpus auto
      vramplan suggest generate --model Qwen/Qwen3-8B --data questions.txt --out plan.yaml
    """
    options = PlanningOptions.take(shared)
    job = options.apply_to(Job(kind, options.model or "", options.framework))
    if not job.model:
        raise InputError("Say which model: --model takes a hub id or a folder.")
    if system_file is not None:
        job = job.replace(system=read_text(system_file))
    if eval_data is not None:
        job = job.replace(eval_data=eval_data.absolute())
    if out is not None:
        refuse_existing(out, overwrite)
        if str(options.data) == "-":
            raise InputError("A plan cannot point at standard input. Save the rows to a file.")

    targets = options.targets(job.kind)
    plans = planner.compare(job, targets, data=options.data, fewest=options.wants_fewest_gpus)
    plan = min(plans, key=_rank)
    if out is not None:
        plan.save(out)
    if as_json:
        render.print_json(render_plan.plan_fields(plan, plans))
    else:
        render_plan.print_plan(plan, plans, saved_as=out)
    if not plan.fits:
        raise click.exceptions.Exit(1)


def _rank(plan: Plan) -> tuple[bool, float, float]:
    """Of several cards: one that fits, on the fewest GPUs, fastest; else the nearest miss."""
    if not plan.fits:
        return True, plan.best.prediction.shortfall_mib, 0
    return False, plan.hardware.gpu_count, planner.cost(plan.tuned_job, plan.hardware)
