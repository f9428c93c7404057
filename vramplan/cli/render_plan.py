"""A plan, for the terminal and for --json."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vramplan.cli import render
from vramplan.core.plan import Candidate, Plan
from vramplan.core.units import format_chance, format_mib
from vramplan.core.versions import versions
from vramplan.launch.command import command_of
from vramplan.planner.notes import check_arguments


def plan_fields(plan: Plan, compared: Sequence[Plan] = ()) -> dict[str, Any]:
    hardware = plan.hardware
    fields: dict[str, Any] = {
        "job": plan.job.kind,
        "framework": plan.job.framework,
        "model": plan.job.model,
        "gpu": hardware.card.name,
        "gpu_count": hardware.gpu_count,
        "capacity_mib": hardware.capacity_mib,
        "margin_mib": hardware.margin_mib,
        "fits": plan.fits,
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
    if len(compared) > 1:
        fields["cards"] = [plan_fields(each) for each in compared]
    return fields


def print_plan(plan: Plan, compared: Sequence[Plan], saved_as: Path | None) -> None:
    out = render.console()
    if len(compared) > 1:
        out.print(render.table(_COMPARISON_HEADER, map(_comparison_row, compared)), "")
    out.print(f"{plan.job.title}: {plan.job.model} on {plan.hardware}\n", style="bold")
    render.print_prediction(plan.best.prediction, plan.hardware)
    _print_candidates(plan)
    if not plan.fits:
        _print_ways_out(plan)
    render.print_notes([*plan.notes, *plan.best.prediction.notes])
    if plan.fits:
        _print_next_steps(plan, saved_as)


def _candidate_fields(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    job = plan.job_with(candidate.tuned)
    fields = render.prediction_fields(candidate.prediction) | {
        "settings": job.to_dict() | {"gpu_count": plan.hardware.gpu_count},
        "why": candidate.why,
    }
    if not job.tool.runs_here:
        fields["overrides"] = command_of(job).overrides(job, plan.hardware)
    return fields


def _print_candidates(plan: Plan) -> None:
    """One column for each candidate, so that what differs stands out."""
    candidates = plan.candidates
    jobs = [plan.job_with(candidate.tuned) for candidate in candidates]
    names = dict.fromkeys(name for candidate in candidates for name in candidate.tuned)
    if plan.derived.get("dataloader_num_workers"):
        names["dataloader_num_workers"] = None
    rows: list[list[object]] = [
        [name, *(job.to_dict().get(name, "-") for job in jobs)] for name in names
    ]
    predictions = [candidate.prediction for candidate in candidates]
    rows.append(["peak", *(format_mib(each.peak_mib) for each in predictions)])
    rows.append(["chance of fitting", *(format_chance(each.p_fit) for each in predictions)])
    first = "recommended" if plan.fits else "nearest miss"
    header = ["", first, *(f"option {number}" for number in range(2, len(candidates) + 1))]
    out = render.console()
    out.print()
    out.print(render.table(header, rows))
    if plan.best.why:
        out.print(f"\nExpected to be fastest: {plan.best.why}.")


def _print_ways_out(plan: Plan) -> None:
    out, nearest = render.console(), plan.best.prediction
    missing_host_mib = (nearest.host_mib or 0) - (plan.hardware.host_memory_mib or math.inf)
    if nearest.shortfall_mib > 0:
        cause = f"{nearest.limiting_stage} is {format_mib(nearest.shortfall_mib)} short"
    elif missing_host_mib > 0:
        cause = f"host RAM is {format_mib(missing_host_mib)} short"
    else:
        cause = f"{nearest.limiting_stage} is too close to its limit"
    out.print(f"\nNo setting is safe to recommend: at best, {cause}. Ways out:", style="bold")
    out.print("\n".join(f"  - {way}" for way in plan.ways_out))


def _print_next_steps(plan: Plan, saved_as: Path | None) -> None:
    out, job = render.console(), plan.tuned_job
    if command := _reuse_command(plan):
        out.print("\nTrain from the precomputed log-probs with:", style="bold")
        out.print(command)
    elif not job.tool.runs_here:
        out.print(f"\nFor {job.framework}:", style="bold")
        out.print(command_of(job).export.launch_text(job, plan.hardware))
    if saved_as is not None:
        trainer = "" if job.tool.runs_here else " -- bash train.sh"
        probe = f"vramplan probe {shlex.quote(str(saved_as))}{trainer}"
        out.print(f"\nWrote {saved_as}. Confirm it on the real hardware: {probe}")


def _reuse_command(plan: Plan) -> str | None:
    """For DPO on a folder from `run precompute`: the command that trains from its values."""
    job = plan.tuned_job
    if plan.data is None or not job.settings.ref_logps_given:
        return None
    from vramplan.inputs import train_argv

    overrides = command_of(job).overrides(job, plan.hardware)
    return shlex.join([*train_argv(plan.data), *overrides])


_COMPARISON_HEADER = ["card", "GPUs", "fits", "peak", "capacity", "chance", "limited by"]


def _comparison_row(plan: Plan) -> list[object]:
    prediction, hardware = plan.best.prediction, plan.hardware
    return [
        hardware.card.name,
        hardware.gpu_count,
        "yes" if plan.fits else "no",
        format_mib(prediction.peak_mib),
        format_mib(hardware.capacity_mib),
        format_chance(prediction.p_fit),
        prediction.limiting_stage,
    ]
