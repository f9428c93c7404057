"""Measurements from tables: RLVRAMBench's `configs.csv` and `runs.csv`, or vLLM start-ups."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from vramplan.core import Hardware, InputError, Label, Measurement, VramplanError
from vramplan.core.versions import package_of
from vramplan.inputs import Row, Table, column_key, open_table
from vramplan.predictor.estimate import label_of
from vramplan.predictor.rows import RowReader, cell, read_number

# The tables' names for the stages, in columns (`init_mib`) and in `failure_stage`.
_STAGES = {
    "init": "startup",
    "rollout": "rollout",
    "ref": "log_prob",
    "actor": "update",
    "sync": "weight_sync",
    "critic": "critic",
}
_BEST_TO_WORST: tuple[Label, ...] = ("within_margin", "above_margin", "memory_failure")
_OUTCOMES: dict[str, Label | None] = {
    **{label: label for label in _BEST_TO_WORST},
    "started": "within_margin",
    "refused": "memory_failure",
    "other": None,
}


class _Observed(NamedTuple):
    outcome: Label | None
    peak_mib: float | None
    stages: dict[str, float]
    failure_stage: str | None
    kv_cache_mib: float | None


def measurements_from_tables(
    configs: Path,
    runs: Path | None = None,
    *,
    card: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Measurement]:
    """One for each row that has a result. `configs` may be a folder that holds both tables."""
    return [each for _, each in named_measurements(configs, runs, card=card, settings=settings)]


def named_measurements(
    configs: Path,
    runs: Path | None = None,
    *,
    card: str | None = None,
    settings: Mapping[str, Any] | None = None,
    role: str | None = None,
) -> Iterator[tuple[str, Measurement]]:
    """Each with its `config` name: the worst outcome and peak of its seeds, and their mean stages.

    With `role`, only the runs that have it count, and a row without any is left out.
    """
    if configs.is_dir():
        runs = runs or next(configs.glob("runs.csv"), None)
        configs = configs / "configs.csv"
    seeds = _seeds_by_config(runs, role) if runs else {}
    table = open_table(configs)
    with located(table):
        reader = RowReader(table.columns, card, settings)
        results = {"label", "outcome", "max_peak_mib", "peak_mib"}
        if not seeds and not role and results.isdisjoint(map(column_key, table.columns)):
            raise InputError(f"it holds no results. Add one of: {', '.join(sorted(results))}.")
    for row in table:
        with located(table, row):
            fields = _by_key(row)
            name = str(fields.get("config", "")).strip()
            job, hardware = reader.read(row.fields)
            summary = _NOTHING if role else _observed(fields)
            observed = _combined(summary, seeds.get(name, []), hardware)
            if observed.outcome:
                stack = {package_of(n): job.given[n] for n in job.tool.releases if n in job.given}
                values = observed._asdict()
                yield (
                    name,
                    Measurement.of(job, hardware, **values, stack=stack, source=configs.name),
                )


@contextmanager
def located(table: Table, row: Row | None = None) -> Iterator[None]:
    """Put the file, and the row's line, before any error; an unreadable row is one."""
    try:
        if row and row.error:
            raise InputError(row.error)
        yield
    except VramplanError as error:
        raise type(error)(f"{table.where(row) if row else table.name}: {error}") from error


_NOTHING = _Observed(None, None, {}, None, None)


def _seeds_by_config(runs: Path, role: str | None) -> dict[str, list[_Observed]]:
    table = open_table(runs)
    seeds = defaultdict(list)
    for row in table:
        with located(table, row):
            fields = _by_key(row)
            if cell(fields, "config") is None:
                raise InputError("a run needs a `config`: the name of its row in configs.csv.")
            if role in (None, fields.get("role")):
                seeds[str(fields["config"]).strip()].append(_observed(fields))
    return seeds


def _by_key(row: Row) -> dict[str, Any]:
    return {column_key(column): value for column, value in row.fields.items()}


def _observed(fields: Mapping[str, Any]) -> _Observed:
    def figure(column: str) -> float | None:
        value = cell(fields, column)
        return None if value is None else read_number(value, column)

    word = column_key(str(cell(fields, "label") or cell(fields, "outcome") or ""))
    if word and word not in _OUTCOMES:
        raise InputError(f"unknown outcome {word!r}. Use one of: {', '.join(_OUTCOMES)}.")
    if word == "other":
        return _NOTHING
    stages = {stage: mib for name, stage in _STAGES.items() if (mib := figure(f"{name}_mib"))}
    failure_stage = cell(fields, "failure_stage")
    kv_cache_gib = figure("kv_cache_gib")
    return _Observed(
        outcome=_OUTCOMES.get(word),
        peak_mib=figure("max_peak_mib") or figure("peak_mib"),
        stages=stages,
        failure_stage=failure_stage and _STAGES.get(failure_stage, str(failure_stage)),
        kv_cache_mib=kv_cache_gib and kv_cache_gib * 1024,
    )


def _combined(summary: _Observed, seeds: Sequence[_Observed], hardware: Hardware) -> _Observed:
    """The row's own label and peak where it has them, else those of its seeds."""
    peak_mib = summary.peak_mib or max((seed.peak_mib or 0 for seed in seeds), default=0) or None
    outcomes = [seed.outcome for seed in seeds if seed.outcome]
    outcome = summary.outcome or max(outcomes, key=_BEST_TO_WORST.index, default=None)
    if outcome is None and peak_mib:
        outcome = label_of(min(peak_mib, hardware.capacity_mib), hardware)
    failed = outcome == "memory_failure"
    alike = [each for each in (summary, *seeds) if (each.outcome == "memory_failure") == failed]
    readings = defaultdict(list)
    for each in alike:
        for stage, mib in each.stages.items():
            readings[stage].append(mib)
    return _Observed(
        outcome=outcome,
        peak_mib=peak_mib,
        stages={stage: round(fmean(values), 1) for stage, values in readings.items()},
        failure_stage=next((each.failure_stage for each in alike if each.failure_stage), None),
        kv_cache_mib=summary.kv_cache_mib,
    )
