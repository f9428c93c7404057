"""`vramplan train-dpo`: TRL's DPO from precomputed log-probs."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from vramplan.cli.options import PATH, json_option
from vramplan.cli.render import print_json


@click.command("train-dpo", context_settings={"ignore_unknown_options": True})
@click.argument("folder", type=PATH)
@click.argument("for_trl", nargs=-1, type=click.UNPROCESSED, metavar="[TRL OPTIONS]...")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False),
    metavar="YAML",
    help="The same file as for `trl dpo --config`.",
)
@json_option
def command(folder: Path, for_trl: tuple[str, ...], config: str | None, as_json: bool) -> None:
    """Run `trl dpo` on a precompute FOLDER, with no reference model.

    It takes the YAML, options and launcher options of `trl dpo`. The folder's rows take the
    place of the config's dataset, and its model and max_length hold where none is given.

    \b
    Example:
      vramplan train-dpo refs --config dpo.yaml --learning_rate 1e-6
    """
    from vramplan.handoff.script import train

    arguments = [*(["--config", config] if config else []), *for_trl]
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        output_dir = train(folder, arguments, ["--json"] if as_json else [])
    if as_json and output_dir:
        print_json({"precomputed": str(folder), "output_dir": output_dir})
