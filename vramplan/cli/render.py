"""What commands print. Everything goes out as plain text, never as rich's markup."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vramplan.core import Hardware, Job, Prediction
from vramplan.core.prediction import BASES
from vramplan.core.units import format_amount, format_chance, format_mib, format_seconds
from vramplan.planner.totals import Totals

BAR_CELLS = 36
_VERDICTS = {
    "within_margin": ("Fits", "green"),
    "above_margin": ("Runs, but above the margin", "yellow"),
    "memory_failure": ("Does not fit", "red"),
}


def console() -> Console:
    """A console on stdout. It leaves wrapping to the terminal, so that commands can be pasted."""
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not out.is_terminal:
        out.width = 160
    return out


def say(*parts: object, style: str | None = None) -> None:
    console().print(*parts, style=style)


def print_json(result: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(result, enc_hook=str)))


def print_result(as_json: bool, fields: object, text: str) -> None:
    if as_json:
        print_json(fields)
    else:
        say(text)


def print_list(title: str, items: Iterable[str]) -> None:
    if lines := [f"  - {item}" for item in items]:
        say(f"\n{title}", style="bold")
        say("\n".join(lines))


def table(rows: Sequence[Mapping[str, object]]) -> Table:
    """A table whose header is the rows' keys."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for title in rows[0]:
        grid.add_column(Text(title), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row.values()))
    return grid


def assignments(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def probe_command(job: Job, plan_file: Path, script: Path | str = "") -> str:
    script = script or ("serve.sh" if job.kind == "serve" else "train.sh")
    trainer = [] if job.tool.runs_here else ["--", "bash", str(script)]
    return shlex.join(["vramplan", "probe", str(plan_file), *trainer])


def verdict_fields(job: Job, hardware: Hardware, fits: bool) -> dict[str, Any]:
    return {
        "job": job.kind,
        "framework": job.framework,
        "model": job.model,
        "gpu": hardware.card.name,
        "gpu_count": hardware.gpu_count,
        "capacity_mib": hardware.capacity_mib,
        "margin_mib": hardware.margin_mib,
        "fits": fits,
    }


def prediction_fields(prediction: Prediction) -> dict[str, Any]:
    fields = msgspec.structs.asdict(prediction)
    return {name: value for name, value in fields.items() if value is not None}


def total_fields(totals: Totals | None) -> dict[str, float]:
    """A step's cost, and the whole run's figures where its length is known."""
    if totals is None:
        return {}
    run = {
        "run_seconds": totals.seconds,
        "run_seconds_low": totals.seconds_low,
        "run_seconds_high": totals.seconds_high,
        "gpu_hours": totals.gpu_hours,
        "cost": totals.cost,
    }
    fields = run if totals.is_whole_run else {}
    fields["step_cost"] = None if totals.cost is None else totals.cost / totals.steps
    return {name: float(f"{value:.7g}") for name, value in fields.items() if value is not None}


def print_cards(
    cards: Sequence[tuple[Hardware, Prediction, bool, Totals | None]],
    question: str,
    *,
    with_chance: bool,
) -> None:
    """Compare the cards, if there are several. Each has its answer to `question`."""
    rows = [
        {
            "card": hardware.card.name,
            "GPUs": hardware.gpu_count,
            question: "yes" if answer else "no",
            "peak": format_mib(prediction.peak_mib),
            "capacity": format_mib(hardware.capacity_mib),
            **({"chance": format_chance(prediction.p_fit)} if with_chance else {}),
            "limited by": prediction.limiting_stage,
            **(_total_cells(totals, runs=answer) if totals else {}),
        }
        for hardware, prediction, answer, totals in cards
    ]
    if len(rows) > 1:
        say(table(rows), "")


def _total_cells(totals: Totals, *, runs: bool) -> dict[str, str]:
    """What does not run has no time to weigh."""
    cells = {
        totals.counted: format_seconds(totals.seconds),
        "GPU hours": format_amount(totals.gpu_hours),
        **({} if totals.cost is None else {"cost": format_amount(totals.cost)}),
    }
    return cells if runs else dict.fromkeys(cells, "-")


def print_time(hardware: Hardware, prediction: Prediction, totals: Totals | None) -> None:
    """Print a step's time by stage, then the run's with its cost."""
    if totals is None:
        return
    seconds = (totals.seconds, totals.seconds_low, totals.seconds_high)
    step, step_low, step_high = (format_seconds(each / totals.steps) for each in seconds)
    run, run_low, run_high = map(format_seconds, seconds)
    rate = prediction.tokens_per_second
    speed = f", {format_amount(rate)} tokens/s" if rate else ""
    interval = f"90% interval {step_low} to {step_high}"
    heading = "Time, if it fitted" if prediction.label == "memory_failure" else "Time"
    say(Text(f"\n{heading}", style="bold") + f": {step} a {totals.unit}{speed}; {interval}")
    if len(stages := prediction.stage_seconds) > 1:
        say(f"  {', '.join(f'{at} {format_seconds(stages[at])}' for at in stages)}", style="dim")
    figures = [f"{run} ({run_low} to {run_high})"]
    figures += [] if hardware.is_cpu else [f"{format_amount(totals.gpu_hours)} GPU hours"]
    figures += [] if totals.cost is None else [f"cost {format_amount(totals.cost)}"]
    say(f"  {totals.title}: {', '.join(figures)}, without start-up.")
    if totals.lacks:
        say(f"  {totals.lacks} gives the whole run's.", style="dim")


def print_prediction(job: Job, hardware: Hardware, prediction: Prediction) -> None:
    """Print the verdict, and a bar for each stage against the capacity."""
    say(f"{job.title}: {job.model} on {hardware}\n", style="bold")
    verdict, colour = _VERDICTS[prediction.label]
    if prediction.label == "within_margin" and not prediction.approved:
        verdict, colour = "May fit, but is not safe to recommend", "yellow"
    say(
        Text(verdict, style=f"bold {colour}")
        + f": peak {format_mib(prediction.peak_mib)} of {format_mib(hardware.capacity_mib)}, "
        f"{format_chance(prediction.p_fit)} chance of fitting"
    )
    say(
        f"90% interval {format_mib(prediction.peak_low_mib)} to "
        f"{format_mib(prediction.peak_high_mib)}; basis: {prediction.basis}. "
        f"{BASES[prediction.basis]}\n"
    )
    width = max(map(len, prediction.stages), default=0)
    for stage, mib in prediction.stages.items():
        mark = "  <- refused here" if prediction.refusal else "  <- limits"
        limits = mark if stage == prediction.limiting_stage else ""
        say(Text(f"  {stage:<{width}}  ") + _bar(mib, hardware) + f" {format_mib(mib):>9}{limits}")
    margin = f"the margin of {format_mib(hardware.margin_mib)}"
    legend = [f"| marks {margin if hardware.margin_mib else 'the capacity'}"]
    if (prediction.kv_cache_mib or 0) > 0:
        legend.append(f"KV pool {format_mib(prediction.kv_cache_mib or 0)}")
    if prediction.host_mib and not hardware.is_cpu:
        legend.append(f"host RAM {format_mib(prediction.host_mib)} a node")
    say(f"  {'':<{width}}  {'; '.join(legend)}", style="dim")
    if prediction.allocated_mib and prediction.reserved_mib:
        allocated, reserved = map(format_mib, (prediction.allocated_mib, prediction.reserved_mib))
        say(f"  {'':<{width}}  in torch: {allocated} allocated, {reserved} reserved", style="dim")
    if prediction.refusal:
        say(f"\n{prediction.refusal}", style="red")


def _bar(mib: float, hardware: Hardware) -> Text:
    full, empty = "#." if console().options.ascii_only else "█░"
    filled = min(BAR_CELLS, round(BAR_CELLS * mib / hardware.capacity_mib))
    limit = round(BAR_CELLS * hardware.limit_mib / hardware.capacity_mib)
    cells = full * filled + empty * (BAR_CELLS - filled)
    over_limit = "red" if mib > hardware.capacity_mib else "yellow"
    colour = "green" if mib <= hardware.limit_mib else over_limit
    return Text.assemble((cells[:limit], colour), "|", (cells[limit:], colour))
