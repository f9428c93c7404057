"""What commands print. Everything goes out as plain text, never as rich's markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vramplan.core import Hardware, Prediction
from vramplan.core.units import format_chance, format_mib

BAR_CELLS = 36
_VERDICTS = {
    "within_margin": ("Fits", "green"),
    "above_margin": ("Runs, but above the margin", "yellow"),
    "memory_failure": ("Does not fit", "red"),
}


def console() -> Console:
    """On stdout. Prose is left to the terminal to wrap, so that commands can be pasted."""
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not out.is_terminal:
        out.width = 160
    return out


def print_json(result: object) -> None:
    """Takes dicts, dataclasses and structs."""
    click.echo(msgspec.json.format(msgspec.json.encode(result, enc_hook=str)))


def prediction_fields(prediction: Prediction) -> dict[str, Any]:
    """A prediction for --json: fields without a value are left out."""
    fields = msgspec.structs.asdict(prediction)
    return {name: value for name, value in fields.items() if value is not None}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        grid.add_column(Text(title), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    return grid


def assignments(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def print_prediction(prediction: Prediction, hardware: Hardware) -> None:
    """The verdict, a bar for each stage against the capacity, and the limiting stage."""
    out = console()
    verdict, colour = _VERDICTS[prediction.label]
    if prediction.label == "within_margin" and not prediction.approved:
        verdict, colour = "May fit, but is not safe to recommend", "yellow"
    out.print(
        Text(verdict, style=f"bold {colour}")
        + f": peak {format_mib(prediction.peak_mib)} of {format_mib(hardware.capacity_mib)}, "
        f"{format_chance(prediction.p_fit)} chance of fitting"
    )
    out.print(
        f"90% interval {format_mib(prediction.peak_low_mib)} to "
        f"{format_mib(prediction.peak_high_mib)}; basis: {prediction.basis}\n"
    )
    width = max(map(len, prediction.stages), default=0)
    for stage, mib in prediction.stages.items():
        limits = "  <- limits" if stage == prediction.limiting_stage else ""
        bar = _bar(mib, hardware, ascii_only=out.options.ascii_only)
        out.print(Text(f"  {stage:<{width}}  ") + bar + f" {format_mib(mib):>9}{limits}")
    legend = [f"| marks the margin of {format_mib(hardware.margin_mib)}"]
    if (prediction.kv_cache_mib or 0) > 0:
        legend.append(f"KV pool {format_mib(prediction.kv_cache_mib or 0)}")
    if prediction.host_mib and not hardware.is_cpu:
        legend.append(f"host RAM {format_mib(prediction.host_mib)} a node")
    out.print(f"  {'':<{width}}  {'; '.join(legend)}", style="dim")
    if prediction.refusal:
        out.print(f"\n{prediction.refusal}", style="red")


def print_notes(notes: Iterable[str]) -> None:
    if unique := list(dict.fromkeys(notes)):
        console().print("\nNotes", style="bold")
        console().print("\n".join(f"  - {note}" for note in unique))


def _bar(mib: float, hardware: Hardware, *, ascii_only: bool) -> Text:
    full, empty = "#." if ascii_only else "█░"
    filled = min(BAR_CELLS, round(BAR_CELLS * mib / hardware.capacity_mib))
    limit = round(BAR_CELLS * hardware.limit_mib / hardware.capacity_mib)
    cells = full * filled + empty * (BAR_CELLS - filled)
    over_limit = "red" if mib > hardware.capacity_mib else "yellow"
    colour = "green" if mib <= hardware.limit_mib else over_limit
    return Text.assemble((cells[:limit], colour), "|", (cells[limit:], colour))
