"""`vramplan compare`: the win rate between two scored files."""

from pathlib import Path

import click

from vramplan.cli.options import PATH, json_option
from vramplan.cli.render import print_result


@click.command("compare")
@click.argument("before", type=PATH)
@click.argument("after", type=PATH)
@click.option("--column", help="The column that holds the prompt. Default: the usual names.")
@json_option
def command(before: Path, after: Path, column: str | None, as_json: bool) -> None:
    """Say how often AFTER's answers score above BEFORE's.

    Both are files from `run score`, with the same prompts and the same reward model or judge.

    \b
    Example:
      vramplan compare scored.jsonl scored_after_training.jsonl
    """
    from vramplan.inputs import open_table
    from vramplan.inputs.win_rate import CONFIDENCE, win_rate

    found = win_rate(open_table(before, column), open_table(after, column), column)
    lines = [
        f"{after} wins {found.win_rate:.1%} against {before} on {found.prompts:,} prompts "
        f"({CONFIDENCE:.0%} interval {found.win_rate_low:.1%} to {found.win_rate_high:.1%}).",
        f"The mean score went from {found.mean_score_before:.3f} to {found.mean_score_after:.3f}.",
    ]
    if found.win_rate_low <= 0.5 <= found.win_rate_high:
        lines.append("The interval holds 50%, so these prompts show no difference.")
    if found.unmatched:
        lines.append(f"{found.unmatched:,} prompts are in one file only, and are left out.")
    print_result(as_json, vars(found), "\n".join(lines))
