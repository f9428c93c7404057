"""`vramplan suggest`: what fits, and the fastest settings that do."""

import math
import shlex
from pathlib import Path
from typing import Any

import click

from vramplan import planner
from vramplan.cli import options, render
from vramplan.cli.render import say
from vramplan.core import InputError, Job, Plan, guard
from vramplan.core.files import read_text, refuse_existing
from vramplan.core.paths import whole_path
from vramplan.core.plan import Candidate
from vramplan.core.units import format_chance, format_mib, format_seconds
from vramplan.core.versions import versions
from vramplan.launch.command import command_of
from vramplan.planner.notes import check_arguments
from vramplan.planner.totals import Totals, totals


@click.command("suggest")
@click.argument("kind", metavar="JOB")
@options.planning_options
@click.option("--system-file", type=options.PATH, help="generate: the system message, verbatim.")
@options.judge_option
@click.option("--eval", "eval_data", type=options.PATH, help="precompute: a second input to score.")
@click.option(
    "--out", type=options.PATH, metavar="PLAN.yaml", help="Write the plan, for probe and run."
)
@options.output_options
def command(
    kind: str,
    system_file: Path | None,
    rubric: str | None,
    eval_data: Path | None,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    **shared: Any,
) -> None:
    """Predict what fits, how long it takes and what it costs, and recommend settings. Needs no GPU.

    JOB is grpo, ppo, dpo, rm, sft, serve, generate, score or precompute. A setting that you give is
    pinned; the tunable ones that you leave out are searched.

    \b
    Examples:
      vramplan suggest grpo --model Qwen/Qwen2.5-7B-Instruct --gpu A100-40GB --gpus 4 --lora-rank 64
      vramplan suggest dpo --model Qwen/Qwen3-8B --gpu A100-80GB --gpu H200 --gpus auto
      vramplan suggest sft --model Qwen/Qwen3-8B --gpu H200 --gpus 4 --price 3.50
      vramplan suggest generate --model Qwen/Qwen3-8B --data questions.txt --out plan.yaml
    """
    given = options.PlanningOptions.take(shared)
    job = given.apply_to(Job(kind, given.model or "", given.framework))
    if not job.model or Path(job.model).expanduser().is_dir():  # Readers are slow to import.
        from vramplan.inputs.named_models import with_its_model

        job = with_its_model(job, given.data)
    if rubric is not None:
        job = job.replace(rubric=rubric)
    if system_file is not None:
        job = job.replace(system=read_text(system_file))
    if eval_data is not None:
        guard.will_read(eval_data)
        job = job.replace(eval_data=whole_path(eval_data))
    if out is not None:
        refuse_existing(out, overwrite)
        if str(given.data) == "-":
            raise InputError("A plan cannot point at standard input. Save the rows to a file.")

    plans = planner.compare(job, given.targets(job.kind), data=given.data, fewest=given.fewest)
    for each in plans:
        each.price = given.price_of(each.hardware)
    plan = min(plans, key=_rank)
    if out is not None:
        plan.save(out)
    if as_json:
        cards = {"cards": list(map(_fields, plans))} if len(plans) > 1 else {}
        render.print_json(_fields(plan) | cards)
    else:
        _print(plan, plans, saved_as=out)
    raise click.exceptions.Exit(0 if plan.fits else 1)


def _rank(plan: Plan) -> tuple[bool, float, float]:
    """The order of cards: those that fit, by cost or else fewest GPUs, then speed; then misses."""
    prediction, gpu_count = plan.best.prediction, plan.hardware.gpu_count
    if not plan.fits:
        return True, prediction.shortfall_mib, 0
    seconds = prediction.step_seconds or 0
    if plan.price is None:
        return False, gpu_count, seconds
    is_guessed = not plan.hardware.card.has_known_speed  # It wins only if no other fits.
    return False, math.inf if is_guessed else plan.price * gpu_count * seconds, seconds


def _totals(plan: Plan, candidate: Candidate) -> Totals | None:
    return totals(plan.job_with(candidate.tuned), plan.hardware, candidate.prediction, plan.price)


def _fields(plan: Plan) -> dict[str, Any]:
    fields: dict[str, Any] = {
        **render.verdict_fields(plan.job, plan.hardware, plan.fits),
        **render.total_fields(_totals(plan, plan.best)),
        "candidates": [_candidate_fields(plan, candidate) for candidate in plan.candidates],
        "ways_out": plan.ways_out,
        "notes": plan.notes,
        "versions": versions(plan.tuned_job),
    }
    if not plan.job.tool.runs_here:
        fields["overrides"] = fields["candidates"][0]["overrides"]
        fields["check_arguments"] = check_arguments(plan.tuned_job)
    if command := _reuse_command(plan):
        fields["command"] = command
    return fields


def _candidate_fields(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    job = plan.job_with(candidate.tuned)
    fields = render.prediction_fields(candidate.prediction) | {
        "settings": job.to_dict() | {"gpu_count": plan.hardware.gpu_count},
        "why": candidate.why,
        **render.total_fields(_totals(plan, candidate)),
    }
    if not job.tool.runs_here:
        fields["overrides"] = command_of(job).overrides(job, plan.hardware)
    return fields


def _print(plan: Plan, compared: list[Plan], saved_as: Path | None) -> None:
    cards = [
        (each.hardware, each.best.prediction, each.fits, _totals(each, each.best))
        for each in compared
    ]
    render.print_cards(cards, "fits", with_chance=True)
    render.print_prediction(plan.job, plan.hardware, plan.best.prediction)
    render.print_time(plan.hardware, plan.best.prediction, _totals(plan, plan.best))
    _print_candidates(plan)
    if not plan.fits:
        say(f"\nNo setting is safe to recommend: at best, {_miss(plan)}. Ways out:", style="bold")
        say("\n".join(f"  - {way}" for way in plan.ways_out))
    render.print_list("Notes", dict.fromkeys([*plan.notes, *plan.best.prediction.notes]))
    if plan.fits:
        _print_next_steps(plan, saved_as)


def _print_candidates(plan: Plan) -> None:
    """Print a column for each candidate, so that what differs stands out."""
    candidates = plan.candidates
    settings = [plan.job_with(each.tuned).to_dict() for each in candidates]
    names = [name for each in candidates for name in each.tuned]
    if plan.derived.get("dataloader_num_workers"):
        names.append("dataloader_num_workers")
    rows = {name: [each.get(name, "-") for each in settings] for name in names}
    rows["peak"] = [format_mib(each.prediction.peak_mib) for each in candidates]
    rows["chance of fitting"] = [format_chance(each.prediction.p_fit) for each in candidates]
    if plan.fits:
        rows["time"] = [format_seconds(each.prediction.step_seconds or 0) for each in candidates]
    first = "recommended" if plan.fits else "nearest miss"
    header = ["", first, *(f"option {number}" for number in range(2, len(candidates) + 1))]
    say()
    say(render.table([dict(zip(header, [name, *rows[name]], strict=True)) for name in rows]))
    if plan.best.why:
        say(f"\nExpected to be fastest: {plan.best.why}.")


def _miss(plan: Plan) -> str:
    nearest = plan.best.prediction
    missing_host_mib = (nearest.host_mib or 0) - (plan.hardware.host_memory_mib or math.inf)
    if nearest.shortfall_mib > 0:
        return f"{nearest.limiting_stage} is {format_mib(nearest.shortfall_mib)} short"
    if missing_host_mib > 0:
        return f"host RAM is {format_mib(missing_host_mib)} short"
    return f"{nearest.limiting_stage} is too close to its limit"


def _print_next_steps(plan: Plan, saved_as: Path | None) -> None:
    job = plan.tuned_job
    if command := _reuse_command(plan):
        say("\nTrain from the precomputed log-probs with:", style="bold")
        say(command)
    elif not job.tool.runs_here:
        say(f"\nFor {job.framework}:", style="bold")
        say(command_of(job).export.launch_text(job, plan.hardware))
    if saved_as is not None:
        probe = render.probe_command(job, saved_as)
        say(f"\nWrote {saved_as}. Confirm it on the real hardware: {probe}")


def _reuse_command(plan: Plan) -> str | None:
    """The command that trains from stored log-probs, where the data is a precompute folder."""
    job = plan.tuned_job
    if plan.data is None or not job.settings.ref_logps_given:
        return None
    from vramplan.inputs import train_argv

    overrides = command_of(job).overrides(job, plan.hardware)
    return shlex.join([*train_argv(plan.data), *overrides])
