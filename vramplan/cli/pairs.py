"""`vramplan pairs`: preference pairs from scored completions."""

from pathlib import Path
from typing import Any

import click

from vramplan.cli.options import PATH, output_options
from vramplan.cli.render import print_result
from vramplan.core.files import read_text, refuse_existing


@click.command("pairs")
@click.argument("rows", metavar="GENERATED", type=PATH)
@click.option("--out", type=PATH, required=True, help="The JSONL file of pairs to write.")
@click.option("--all", "every_pair", is_flag=True, help="Every pair, not only best against worst.")
@click.option(
    "--ranking",
    type=click.Choice(["ranks", "order"]),
    help="What a row's `ranking` lists: each completion's rank, 1 being best (the default), or "
    "the completions' positions from 0, best first.",
)
@click.option("--plain", is_flag=True, help="Plain text, for a model without a chat template.")
@click.option("--system-file", type=PATH, help="The system message. Default: each row's own.")
@click.option("--column", help="The column that holds the prompt. Default: the usual names.")
@output_options
def command(
    rows: Path, out: Path, system_file: Path | None, overwrite: bool, as_json: bool, **rules: Any
) -> None:
    """Make preference pairs from scored or ranked completions.

    Add `scores` (higher is better) or a `ranking` to each row from `run generate`.
    Ties are dropped.

    \b
    Example:
      vramplan pairs scored.jsonl --out pairs.jsonl
    """
    from vramplan.inputs import open_table
    from vramplan.inputs.preferences import PairRules, write_pairs

    table = open_table(rows, rules["column"])
    refuse_existing(out, overwrite)
    system = read_text(system_file) if system_file else None
    counts = write_pairs(table, out, PairRules(system=system, **rules))
    wrote = f"Wrote {counts.pairs:,} pairs from {counts.rows:,} rows to {out}"
    dropped = f"{counts.ties:,} tied, {counts.failed:,} failed"
    print_result(as_json, {**vars(counts), "out": out}, f"{wrote} ({dropped}).")
    raise click.exceptions.Exit(1 if counts.failed else 0)
