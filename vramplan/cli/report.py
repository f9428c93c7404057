"""`vramplan report`: a plan as one page for a colleague."""

from pathlib import Path

import click

from vramplan.cli import render
from vramplan.cli.options import PATH, output_options, read_with
from vramplan.core import Plan, guard
from vramplan.core.files import atomic_path, refuse_existing
from vramplan.core.units import parse_price


@click.command("report")
@click.argument("plan_file", metavar="PLAN.yaml", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="FILE.html", help="The page to write.")
@click.option(
    "--price",
    metavar="AMOUNT",
    callback=read_with(parse_price),
    help="Of one GPU for an hour. Default: the plan's.",
)
@output_options
def command(
    plan_file: Path, out: Path, price: float | None, overwrite: bool, as_json: bool
) -> None:
    """Write a plan as one self-contained web page.

    It shows memory by stage and term, time and cost, what else would fit, the trials, memory over
    time and the command to run.

    \b
    Example:
      vramplan report plan.yaml --out report.html
    """
    from vramplan.report.page import render_page

    plan = Plan.load(plan_file)
    plan.price = plan.price if price is None else price
    for file in plan.data.rglob("*") if plan.data else ():
        if file.suffix != ".html":
            guard.will_read(file)
    refuse_existing(out, overwrite)
    page = render_page(plan, plan_file.name)
    with atomic_path(out) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="xmlcharrefreplace")
    render.print_result(as_json, {"out": out}, f"Wrote {out}")
