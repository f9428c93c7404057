"""Importing measurements: tables, vLLM's start-up logs, and what a colleague exported."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from vramplan.core import InputError, Measurement, VramplanError, store
from vramplan.inputs import column_key, open_table
from vramplan.launch.command import commands
from vramplan.predictor import Predictor
from vramplan.predictor.tables import measurements_from_tables

_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".json", ".jsonl", ".xlsx"}
_HEAD_BYTES = 8192
_LEAST_GPU_PEAK_MIB = 300
_MOST_OVER_CARD = 1.05  # drivers differ in the total that they report


def read_measurements(
    files: Sequence[Path], card: str | None, model: str | None, settings: Mapping[str, str]
) -> list[Measurement]:
    """The files' measurements. The other arguments supply what a table or a log does not say."""
    exports = [file for file in files if _is_export(file)]
    tables = [file for file in files if file not in exports and _is_table(file)]
    logs = [file for file in files if file not in exports + tables]
    measurements = [each for file in exports for each in _usable(store.read_export(file), file)]
    for configs, runs in _with_their_runs(tables):
        given = {**settings, "model": model} if model else settings
        found = measurements_from_tables(configs, runs, card=card, settings=given)
        measurements += _usable(found, configs)
    for log in logs:
        read = (tool.measurements_from_log(log, card, model, settings) for tool in commands())
        measurements += _usable(list(chain.from_iterable(read)), log)
    return measurements


def _is_export(file: Path) -> bool:
    if not file.exists():
        raise InputError(f"Cannot read {file}: there is no such file. Check the path.")
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        head = opened.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    return head.startswith(b"{") and b'"version"' in head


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
    columns = set(map(column_key, open_table(table).columns))
    return {"config", "outcome"} <= columns and columns.isdisjoint({"model", "gpu_count"})


def _usable(measurements: Sequence[Measurement], file: Path) -> Iterator[Measurement]:
    """The measurements, each tried on the predictor now, since it enters every later prediction."""
    if not measurements:
        raise InputError(f"{file} has no row with a result, so there is nothing to learn from it.")
    predictor = Predictor.load()
    for number, measurement in enumerate(measurements, 1):
        try:
            _check_sizes(measurement)
            predictor.predict(measurement.job(), measurement.hardware.build())
        except (VramplanError, ArithmeticError, TypeError) as error:
            raise InputError(f"{file}, measurement {number}: {error}") from error
        yield measurement


def _check_sizes(measurement: Measurement) -> None:
    """Refuse the usual slip, a figure in GiB or bytes where MiB are meant."""
    card = measurement.hardware.card
    sizes = {"peak_mib": measurement.peak_mib, "kv_cache_mib": measurement.kv_cache_mib}
    for name, mib in (sizes | measurement.stages).items():
        if mib is not None and not 0 <= mib <= _MOST_OVER_CARD * card.total_mib:
            raise InputError(
                f"{name} is {mib:,.0f} MiB, on a {card.name} of {card.total_mib:,} MiB. "
                "Check the unit and the card."
            )
    if card.backend != "cpu" and 0 < (measurement.peak_mib or 0) < _LEAST_GPU_PEAK_MIB:
        raise InputError(
            f"a peak of {measurement.peak_mib:g} MiB is less than a GPU's context alone. "
            "Give peaks in MiB, without thousands separators."
        )
