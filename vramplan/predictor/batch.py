"""Predictions for every row of a table or a DataFrame."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from vramplan.core import CannotJudgeError, Hardware, InputError, Job, Prediction, VramplanError
from vramplan.core.files import atomic_path
from vramplan.core.settings.declare import TRAINING
from vramplan.inputs import Table
from vramplan.predictor.rows import RowReader
from vramplan.predictor.tables import located

if TYPE_CHECKING:
    import pandas as pd

Predict = Callable[[Job, Hardware], Prediction]

_NESTED = {"stages", "terms", "stage_seconds", "notes"}
_SCALARS = tuple(name for name in Prediction.__struct_fields__ if name not in _NESTED)
COLUMNS = tuple(f"predicted_{name}" for name in (*_SCALARS, "stage_seconds", "notes"))
# After a sign, only a call or a link can do anything: `-1` and `--flag` stay as they are.
_FORMULA = re.compile(r"\s*(?:[=@]|[-+].*[(|!])", re.DOTALL)


@dataclass
class Summary:
    rows: int = 0
    approved: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    bases: Counter[str] = field(default_factory=Counter)
    assumed_lengths: int = 0
    """Rows that gave only caps, and were judged at typical lengths."""

    def add(self, job: Job, prediction: Prediction) -> None:
        self.rows += 1
        self.approved += prediction.approved
        self.labels[prediction.label] += 1
        self.bases[prediction.basis] += 1
        settings = job.settings
        if job.applies("assume_lengths") and settings.assume_lengths == "typical":
            has_lengths = settings.mean_prompt_length and settings.mean_response_length
            self.assumed_lengths += not has_lengths


def predict_table(
    predict: Predict, table: Table, out: Path, card: str | None, settings: Mapping[str, Any]
) -> Summary:
    """Write the CSV `out`, whole or not at all. Earlier predictions in the table are replaced."""
    with located(table):
        reader = RowReader(table.columns, card, settings, Path(table.path).parent)
    kept = [column for column in table.columns if column not in COLUMNS]
    summary = Summary()
    with atomic_path(out) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*map(_flat, kept), *COLUMNS])
        for row in table:
            with located(table, row):
                job, hardware = reader.read(row.fields)
                prediction = _with_rules(predict, job, hardware)
            writer.writerow([*(_flat(row.fields.get(name)) for name in kept), *_cells(prediction)])
            summary.add(job, prediction)
    return summary


def predict_frame(
    predict: Predict, frame: pd.DataFrame, card: str | None, settings: Mapping[str, Any]
) -> pd.DataFrame:
    import pandas as pd

    if not frame.columns.is_unique:
        raise InputError("Two columns of the frame have the same name. Rename one.")
    reader = RowReader(frame.columns, card, settings)
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    cells = []
    for label, fields in zip(frame.index, records, strict=True):
        try:
            cells.append(_cells(_with_rules(predict, *reader.read(fields))))
        except VramplanError as error:
            raise type(error)(f"Row {label!r}: {error}") from error
    predicted = pd.DataFrame(cells, columns=COLUMNS)
    kept = frame.drop(columns=list(COLUMNS), errors="ignore")
    return kept.assign(**{name: predicted[name].to_numpy() for name in COLUMNS})


def _with_rules(predict: Predict, job: Job, hardware: Hardware) -> Prediction:
    """The prediction, which is not approved where the framework refuses the job anyway."""
    prediction = predict(job, hardware)
    launched = job.tool.with_fixed_batch(job, hardware) if job.kind in TRAINING else job
    try:
        problems = list(job.tool.rules.problems(launched, hardware))
    except CannotJudgeError as error:
        problems = [str(error)]
    if not problems:
        return prediction
    return msgspec.structs.replace(prediction, approved=False, notes=problems + prediction.notes)


def _cells(prediction: Prediction) -> list[Any]:
    scalars = (getattr(prediction, name) for name in _SCALARS)
    return [*scalars, _flat(prediction.stage_seconds), " ".join(prediction.notes)]


def _flat(value: Any) -> Any:
    """A list or an object goes into its cell as JSON, and a formula as text."""
    if isinstance(value, list | dict):
        return msgspec.json.encode(value).decode()
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
