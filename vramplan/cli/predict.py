"""`vramplan predict`: a prediction for every row of a table."""

import json
import logging
from pathlib import Path

import click

from vramplan.cli.options import PATH, output_options, set_option
from vramplan.core.cards import find_card
from vramplan.core.files import refuse_existing

logger = logging.getLogger(__name__)


@click.command("predict")
@click.argument("table", type=PATH)
@click.option("--gpu", "card", metavar="CARD", help="For every row. Default: the `device` column.")
@set_option
@click.option(
    "--train",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Fit on this folder's configs.csv, runs.csv and trainer_runs.csv alone.",
)
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The CSV to write.")
@output_options
def command(
    table: Path,
    card: str | None,
    assignments: dict[str, str],
    train: Path | None,
    out: Path,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Predict the memory and the time of every row of a table.

    A row is a job: `model`, `algorithm`, `device`, `gpu_count` and any settings. Other columns
    pass through. --gpu and --set hold for every row. The exit status is 0 whatever the labels.

    \b
    Example:
      vramplan predict matrix.csv --gpu A100-40GB --set lora_rank=64 --out predicted.csv
    """
    from vramplan.inputs import open_table
    from vramplan.predictor import Predictor
    from vramplan.predictor.batch import predict_table

    refuse_existing(out, overwrite, holds_all_of=table if table.suffix == ".csv" else None)
    rows = open_table(table)
    card = card and find_card(card).name
    predictor = Predictor.fit(train) if train else Predictor.load()
    summary = predict_table(predictor.predict, rows, out, card, assignments)
    if summary.assumed_lengths:
        logger.info(
            "%d rows give only length caps, so they assume lengths typical of the measured runs. "
            "Add mean_prompt_length and mean_response_length, or --set assume_lengths=cap.",
            summary.assumed_lengths,
        )
    if as_json:
        click.echo(json.dumps({"out": str(out), **vars(summary)}))
        return
    labels = ", ".join(f"{count} {label}" for label, count in summary.labels.most_common())
    click.echo(f"{summary.rows} rows: {labels}; {summary.approved} approved. Wrote {out}")
