"""The result of `check`, for the terminal and for --json."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vramplan.cli import render
from vramplan.core.units import format_chance, format_mib
from vramplan.workflow.check import Check, Fix

_DIFF_STYLES = {"+": "green", "-": "red"}


def print_json(check: Check, compared: Sequence[Check], fix: Fix) -> None:
    fields = _fields(check) | {"fix": fix.changes, "diff": fix.diff, "ways_out": fix.ways_out}
    if len(compared) > 1:
        fields["cards"] = [_fields(each) for each in compared]
    render.print_json(fields)


def _fields(check: Check) -> dict[str, Any]:
    job, hardware = check.job, check.hardware
    return render.prediction_fields(check.prediction) | {
        "job": job.kind,
        "framework": job.framework,
        "model": job.model,
        "gpu": hardware.card.name,
        "gpu_count": hardware.gpu_count,
        "capacity_mib": hardware.capacity_mib,
        "margin_mib": hardware.margin_mib,
        "fits": check.passes,
        "settings": job.to_dict() | {"gpu_count": hardware.gpu_count},
        "problems": check.problems,
        "unmodelled": check.file.reading.unmodelled,
        "notes": check.notes(),
        "versions": check.versions(),
    }


def print_check(check: Check, compared: Sequence[Check], fix: Fix, saved_as: Path | None) -> None:
    out, job = render.console(), check.job
    if len(compared) > 1:
        header = ["card", "GPUs", "passes", "peak", "capacity", "limited by"]
        out.print(render.table(header, map(_comparison_row, compared)), "")
    out.print(f"{job.title}: {job.model} on {check.hardware}\n", style="bold")
    render.print_prediction(check.prediction, check.hardware)
    _print_list("It fails whatever the memory", check.problems)
    _print_list("Not modelled, so the real peak may differ", check.file.reading.unmodelled)
    render.print_notes(check.notes())
    if not check.passes:
        _print_fix(fix)
    if saved_as is not None:
        trainer = shlex.quote(str(check.file.path)) if check.file.launch else "train.sh"
        command = "" if job.tool.runs_here else f" -- bash {trainer}"
        probe = f"vramplan probe {shlex.quote(str(saved_as))}{command}"
        out.print(f"\nWrote {saved_as}. Tune and confirm it on the real hardware: {probe}")


def _print_list(title: str, items: Sequence[str]) -> None:
    if items:
        render.console().print(f"\n{title}", style="bold")
        render.console().print("\n".join(f"  - {item}" for item in items))


def _print_fix(fix: Fix) -> None:
    out = render.console()
    if fix.prediction is None:
        out.print("\nNo tuning, and no number of these GPUs, makes it pass.", style="bold")
        _print_list("Ways out", fix.ways_out)
    elif fix.changes or fix.diff:
        changes = f": {render.assignments(fix.changes)}" if fix.changes else ""
        out.print(f"\nSmallest fix{changes}", style="bold")
        out.print(
            f"Then the peak is {format_mib(fix.prediction.peak_mib)}, with a "
            f"{format_chance(fix.prediction.p_fit)} chance of fitting.\n"
        )
        for line in fix.diff.splitlines():
            out.print(line, style=_DIFF_STYLES.get(line[:1]))


def _comparison_row(check: Check) -> list[object]:
    return [
        check.hardware.card.name,
        check.hardware.gpu_count,
        "yes" if check.passes else "no",
        format_mib(check.prediction.peak_mib),
        format_mib(check.hardware.capacity_mib),
        check.prediction.limiting_stage,
    ]
