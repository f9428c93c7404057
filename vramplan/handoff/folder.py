"""Writing a precompute folder: its splits, its provenance, and how to train from it."""

import datetime
import shlex
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from vramplan.core import Job
from vramplan.core.files import atomic_path
from vramplan.core.work import PairLogps, Result, RowError
from vramplan.handoff.column_types import Shape, arrow_array, widen_column
from vramplan.inputs import Provenance, RowLayout, Table, fingerprint, train_argv
from vramplan.inputs.pretrained import model_name
from vramplan.inputs.provenance import CHOSEN_COLUMN, PROVENANCE_FILE, REJECTED_COLUMN
from vramplan.version import __version__

_BATCH_ROWS = 1024  # Chosen. It bounds the rows in memory, and is the size of a row group.


def write_split(path: Path, table: Table, outcomes: Callable[[], Iterable[Result]]) -> None:
    """Write every row of `table`, streamed; `outcomes()` gives their results anew, in order.

    A failed row has null log-probs, and its cause in an `error` column that exists only then.
    """
    failed = any(isinstance(outcome, RowError) for outcome in outcomes())
    error_column = ("ref_error" if "error" in table.columns else "error") if failed else None
    results = iter(outcomes())
    batches = _typed(table, outcomes) if table.arrow_schema is None else table.arrow_batches()
    scored = (
        _with_results(batch, list(islice(results, batch.num_rows)), error_column)
        for batch in batches
    )
    first = next(scored)
    with atomic_path(path) as temporary, pq.ParquetWriter(temporary, first.schema) as writer:
        for batch in chain([first], scored):
            writer.write_batch(batch)


def _with_results(
    batch: pa.RecordBatch, outcomes: list[Result], error_column: str | None
) -> pa.RecordBatch:
    scored = [outcome if isinstance(outcome, PairLogps) else None for outcome in outcomes]
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns[CHOSEN_COLUMN] = pa.array([one and one.chosen for one in scored], pa.float32())
    columns[REJECTED_COLUMN] = pa.array([one and one.rejected for one in scored], pa.float32())
    if error_column:
        errors = [one.message if isinstance(one, RowError) else None for one in outcomes]
        columns[error_column] = pa.array(errors, pa.string())
    # `datasets` keeps class labels and the like in the metadata; pandas' would be out of date.
    features = (batch.schema.metadata or {}).get(b"huggingface")
    return pa.record_batch(columns, metadata={b"huggingface": features} if features else {})


def _typed(table: Table, outcomes: Callable[[], Iterable[Result]]) -> Iterator[pa.RecordBatch]:
    """Rows of a text format as batches of one schema, which a first pass finds.

    A failed row does not set a column's type, so a stray `"chosen": 5` is stored as null.
    """
    of_good: dict[str, Shape] = dict.fromkeys(table.columns)
    of_failed = dict(of_good)
    for row, outcome in zip(table, outcomes(), strict=True):
        shapes = of_failed if isinstance(outcome, RowError) else of_good
        for name, value in row.fields.items():
            shapes[name] = widen_column(shapes[name], value)
    shapes = {name: shape or of_failed[name] for name, shape in of_good.items()}
    rows = iter(table)
    while batch := list(islice(rows, _BATCH_ROWS)):
        columns = {}
        for name, shape in shapes.items():
            values = (row.fields.get(name) for row in batch)
            fitting = [one if widen_column(shape, one) == shape else None for one in values]
            columns[name] = arrow_array(shape, fitting)
        yield pa.record_batch(columns)


def write_provenance(folder: Path, job: Job) -> None:
    """Write provenance.json, after the splits. The job has the dtype that ran, not `auto`."""
    settings = job.settings
    provenance = Provenance(
        model=model_name(job.model),
        adapter=settings.adapter and model_name(settings.adapter),
        dtype=settings.dtype,
        quantization=settings.quantization or job.shape.quantization,
        **msgspec.structs.asdict(RowLayout.of(settings)),
        has_eval=(folder / "eval.parquet").is_file(),
        computed_on=datetime.date.today(),
        packages={"vramplan": __version__}
        | {name: version(name) for name in ("torch", "transformers")},
        **fingerprint(job),
    )
    with atomic_path(folder / PROVENANCE_FILE) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(provenance)) + b"\n")


def training_hint(folder: Path, job: Job) -> str:
    return (
        f"To train from these values, with max_length {job.settings.max_length}, "
        "put this in place of `trl dpo`:\n"
        f"  {shlex.join(train_argv(folder))} --config dpo.yaml\n"
        "or change two lines of your script:\n"
        "  from vramplan.handoff import DPOTrainer\n"
        f"  trainer = DPOTrainer(..., precomputed={str(folder)!r})"
    )
