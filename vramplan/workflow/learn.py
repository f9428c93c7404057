"""Importing measurements: tables, vLLM's start-up logs, and what a colleague exported."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import msgspec

from vramplan.core import InputError, Measurement, VramplanError, store
from vramplan.inputs import column_key
from vramplan.inputs.damage import open_undamaged
from vramplan.launch.command import commands
from vramplan.predictor import Predictor
from vramplan.predictor.screening import Verdict, screen
from vramplan.predictor.tables import placed_measurements

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".json", ".jsonl", ".xlsx"}
_HEAD_BYTES = 8192

Found = tuple[str, Measurement] | VramplanError
"""A measurement after its place in a file, or why a row gave none."""


class SetAside(msgspec.Struct, frozen=True):
    message: str
    id: str | None = None
    """Of a row that is stored, and counts once other runs agree with it."""


class Imported(msgspec.Struct, frozen=True, omit_defaults=True):
    read: int
    added: int
    """New rows that are learned from."""
    set_aside: list[SetAside] = []


def import_files(
    files: Sequence[Path], card: str | None, model: str | None, settings: Mapping[str, str]
) -> Imported:
    """Store the files' measurements. The other arguments supply what a file does not say.

    A bad row costs only itself. A file without one readable row stops the whole import.
    """
    found = list(_read(files, card, model, settings))
    rows = [each for file in found for each in file if isinstance(each, tuple)]
    judged = iter(verdicts([row for _, row in rows] + store.load()))
    set_aside, kept, believed = [], [], set()
    for file in found:
        unreadable = []
        for each in file:
            if isinstance(each, VramplanError):
                unreadable.append(str(each))
                continue
            (where, row), verdict = each, next(judged)
            if verdict.case is None:
                unreadable.append(f"{where}: {verdict.reason}")
            elif verdict.is_impossible:
                set_aside.append(SetAside(f"{where} is not imported: {verdict.reason}"))
            elif verdict.doubts:
                set_aside.append(SetAside(f"{where}: {verdict.message()}", store.identify(row)))
                kept.append(row)
            else:
                believed.add(id(row))
                kept.append(row)
        if unreadable and len(unreadable) == len(file):
            raise InputError(unreadable[0])
        set_aside += [
            SetAside(f"{error.rstrip('.')}. That row is not imported.") for error in unreadable
        ]
    added = sum(id(row) in believed for row in store.merge(kept))
    return Imported(sum(map(len, found)), added, set_aside)


def verdicts(measurements: Sequence[Measurement]) -> list[Verdict]:
    return screen(measurements, Predictor.load(learned=False).predict_memory)


def _read(
    files: Sequence[Path], card: str | None, model: str | None, settings: Mapping[str, str]
) -> Iterator[list[Found]]:
    """The rows of each file."""
    exports = [file for file in files if _is_export(file)]
    tables = [file for file in files if file not in exports and _is_table(file)]
    logs = [file for file in files if file not in exports + tables]
    for file in exports:
        lines = enumerate(store.export_rows(file), 1)
        yield [
            (f"{file}, line {number}", row) if isinstance(row, Measurement) else row
            for number, row in lines
            if row
        ]
    for configs, runs in _with_their_runs(tables):
        given = {**settings, "model": model} if model else settings
        errors: list[VramplanError] = []
        placed = placed_measurements(configs, runs, card, given, skip=errors.append)
        yield [*((where, row) for _, where, row in placed), *errors]
    for log in logs:
        read = (tool.measurements_from_log(log, card, model, settings) for tool in commands())
        yield [(f"{log}, start-up {n}", row) for n, row in enumerate(chain.from_iterable(read), 1)]


def _is_export(file: Path) -> bool:
    if not file.exists():
        raise InputError(f"Cannot read {file}: there is no such file. Check the path.")
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        head = opened.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    return b'"version"' in head and (head.startswith(b"{") or b'"shape"' in head)


def _is_table(file: Path) -> bool:
    return file.is_dir() or Path(file.name.lower().removesuffix(".gz")).suffix in _TABLE_SUFFIXES


def _with_their_runs(tables: Sequence[Path]) -> list[tuple[Path, Path | None]]:
    """Each table of configurations, with the table of runs that points to its rows, if any."""
    runs = [table for table in tables if _holds_runs(table)]
    configs = [table for table in tables if table not in runs]
    if runs and (len(runs) > 1 or not configs):
        raise InputError(
            f"{runs[-1]} holds runs without their settings. Give one such table at a time, with "
            "the configurations that it names: vramplan learn configs.csv runs.csv"
        )
    return [(table, runs[0] if runs else None) for table in configs]


def _holds_runs(table: Path) -> bool:
    if not table.is_file():
        return False
    columns = set(map(column_key, open_undamaged(table, skip=lambda _: None).columns))
    return {"config", "outcome"} <= columns and columns.isdisjoint({"model", "gpu_count"})
