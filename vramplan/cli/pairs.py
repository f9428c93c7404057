"""`vramplan pairs`: preference pairs from scored completions."""

from pathlib import Path
from typing import Any

import click

from vramplan.cli.options import PATH, output_options
from vramplan.cli.render import print_result
from vramplan.core import DECLARATIONS, InputError
from vramplan.core.files import read_text, refuse_existing


@click.command("pairs")
@click.argument("rows", metavar="GENERATED", type=PATH)
@click.option("--out", type=PATH, required=True, help="The JSONL file of pairs to write.")
@click.option("--all", "every_pair", is_flag=True, help="Every pair, not only best against worst.")
@click.option(
    "--ranking",
    type=click.Choice(["ranks", "order"]),
    help="What a row's `ranking` lists: each completion's rank, 1 being best (the default), or "
    "the completions' positions from 0 or 1, best first.",
)
@click.option(
    "--best", is_flag=True, help="Each row's best completion, for SFT, in place of pairs."
)
@click.option(
    "--min-margin", type=click.FloatRange(0), default=0, help="The least gap of a pair's scores."
)
@click.option("--drop-truncated", is_flag=True, help="Drop a chosen answer that hit the cap.")
@click.option(
    "--eval-share",
    type=click.FloatRange(0, 1, max_open=True),
    default=0,
    help="The share of the prompts to set aside, such as 0.1.",
)
@click.option("--eval-out", type=PATH, help="Their file. Default: OUT, ending in .eval.jsonl.")
@click.option("--plain", is_flag=True, help="Plain text, for a model without a chat template.")
@click.option("--system-file", type=PATH, help="The system message. Default: each row's own.")
@click.option("--column", help="The column that holds the prompt. Default: the usual names.")
@click.option("--split", help=DECLARATIONS["split"].doc)
@click.option("--subset", help=DECLARATIONS["subset"].doc)
@click.option("--limit", type=click.IntRange(1), help=DECLARATIONS["limit"].doc)
@output_options
def command(
    rows: Path,
    out: Path,
    eval_out: Path | None,
    system_file: Path | None,
    overwrite: bool,
    as_json: bool,
    **rules: Any,
) -> None:
    """Make preference pairs from scored or ranked completions.

    Each row has `completions`, with `scores` (higher is better, as `run score` writes them) or
    a `ranking`. Ties are dropped.

    \b
    Example:
      vramplan pairs scored.jsonl --out pairs.jsonl
    """
    from vramplan.inputs import open_table
    from vramplan.inputs.preferences import PairRules, write_pairs

    if rules["best"] and (rules["every_pair"] or rules["min_margin"]):
        raise InputError("--best writes no pairs, so it takes neither --all nor --min-margin.")
    if eval_out and not rules["eval_share"]:
        raise InputError("--eval-out needs --eval-share, such as 0.1.")
    if rules["eval_share"]:
        eval_out = eval_out or out.with_name(f"{out.stem}.eval.jsonl")
    table = open_table(rows, rules["column"], *map(rules.pop, ("split", "subset", "limit")))
    for path in filter(None, (out, eval_out)):
        refuse_existing(path, overwrite)
    system = read_text(system_file) if system_file else None
    counts = write_pairs(table, out, eval_out, PairRules(system=system, **rules))
    what = "answers" if rules["best"] else "pairs"
    wrote = f"Wrote {counts.pairs:,} {what} from {counts.rows:,} rows to {out}"
    wrote += f", and {counts.eval_pairs:,} to {eval_out}" if eval_out else ""
    dropped = f"{counts.ties:,} tied, {counts.failed:,} failed"
    dropped += f", {counts.below_margin:,} under the margin" if rules["min_margin"] else ""
    dropped += f", {counts.truncated:,} cut off" if rules["drop_truncated"] else ""
    fields = {**vars(counts), "out": out, "eval_out": eval_out}
    print_result(as_json, fields, f"{wrote} ({dropped}).")
    raise click.exceptions.Exit(1 if counts.failed else 0)
