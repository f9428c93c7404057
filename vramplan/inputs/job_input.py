"""Opening a job's input as its settings say, and refusing one that lacks the job's columns."""

import os
from itertools import islice

from vramplan.core import InputError, Job
from vramplan.inputs.columns import PROMPT_NAMES, find_column, list_columns
from vramplan.inputs.encoder import PAIR_JOBS
from vramplan.inputs.layouts import RowLayout
from vramplan.inputs.rows import BadRowError, Row
from vramplan.inputs.table import Table, open_table

_ROWS_CHECKED_FOR_COLUMNS = 100  # Chosen: a few rows may lack a field, but not all of these.


def open_inputs(job: Job, data: str | os.PathLike[str]) -> dict[str, Table]:
    """The input and, where the job has one, the eval input, by those names."""
    settings = job.settings
    if settings.column and settings.template:
        raise InputError("--column and --template both say where the prompt is. Give one.")
    known = next(iter(RowLayout.of(settings).columns()), None)
    tables = {"input": open_table(data, known, settings.split, settings.subset, settings.limit)}
    if settings.eval_data or settings.eval_split:
        path, subset = (settings.eval_data, None) if settings.eval_data else (data, settings.subset)
        tables["eval input"] = open_table(path, known, settings.eval_split, subset)
    for table in tables.values():
        check_columns(job, table)
    return tables


def check_columns(job: Job, table: Table) -> None:
    """Refuse at once an input that lacks the job's columns, rather than fail each of its rows."""
    head = list(islice(table, _ROWS_CHECKED_FOR_COLUMNS))
    readable = [row for row in head if row.error is None]
    if not readable:
        raise InputError(f"{table.where(head[0])}: {head[0].error}.")
    layout = RowLayout.of(job.settings)
    braces = " For braces in --template, write {{ and }}." if layout.template else ""
    for name in layout.columns():
        _require(table, readable, (name,), braces)
    if layout.template is not None and layout.columns() == _answer_columns(layout):
        raise InputError("--template names no column. Write one in braces, as in {question}.")
    restated = [each for row in readable if (each := _restated(layout, row))]
    for names, way_out in _wanted(job, layout).items() if restated else ():
        _require(table, restated, names, way_out)


def _answer_columns(layout: RowLayout) -> list[str]:
    return list(filter(None, (layout.chosen_column, layout.rejected_column)))


def _wanted(job: Job, layout: RowLayout) -> dict[tuple[str, ...], str]:
    if job.kind in PAIR_JOBS:
        way_out = " Name a pair's with --chosen-column and --rejected-column."
        return {("chosen",): way_out, ("rejected",): way_out}
    names = (layout.column,) if layout.column else PROMPT_NAMES + ("text",) * (job.kind == "sft")
    wanted = {names: " Name the prompt's with --column, or build it with --template."}
    if job.kind == "score":
        wanted[("completions",)] = " Give it the output of `vramplan run generate`."
    return wanted


def _restated(layout: RowLayout, row: Row) -> Row | None:
    try:
        return Row(row.index, row.line, layout.restate(row.fields))
    except BadRowError:  # The row's own error will say why.
        return None


def _require(table: Table, rows: list[Row], names: tuple[str, ...], way_out: str) -> None:
    for row in rows:
        try:
            if find_column(row.fields, names) is not None:
                return
        except BadRowError as error:
            raise InputError(f"{table.where(row)}: {error}.") from None
    present = dict.fromkeys(name for row in rows for name in row.fields)
    raise InputError(
        f"{table.name} has no column {' or '.join(map(repr, names))}; its columns are "
        f"{list_columns(present)}.{way_out}"
    )
