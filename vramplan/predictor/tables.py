"""Measurements from tables: RLVRAMBench's, trainers' runs, or vLLM's start-ups."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from vramplan.core import Hardware, InputError, Job, Label, Measurement, ModelShape, VramplanError
from vramplan.core.migrations import settings_from_v1
from vramplan.core.settings.declare import OFFLINE, flag, parsed
from vramplan.core.versions import package_of
from vramplan.inputs import Row, Table, column_key, open_table
from vramplan.inputs.damage import open_undamaged
from vramplan.memory.runtime import driver_reserve_mib
from vramplan.predictor.estimate import label_of
from vramplan.predictor.rows import RowReader, cell, read_number
from vramplan.predictor.timing.calibration import step_of

# The tables' names for the stages, in columns (`init_mib`) and in `failure_stage`.
_STAGES = {
    "init": "startup",
    "rollout": "rollout",
    "ref": "log_prob",
    "actor": "update",
    "sync": "weight_sync",
    "critic": "critic",
}
_BEST_TO_WORST = pd.CategoricalDtype(get_args(Label), ordered=True)
_OUTCOMES: dict[str, Label | None] = {
    **{label: label for label in get_args(Label)},
    **dict.fromkeys(("started", "ran"), "within_margin"),
    **dict.fromkeys(("refused", "oom"), "memory_failure"),
    "other": None,
}
_MEASURED_STAGES = list(_STAGES.values())
# The columns of times, each with the stage that it is of.
_TIMED_STAGES = {
    "rollout_seconds": "rollout",
    "old_logprob_seconds": "log_prob",
    "ref_seconds": "reference",
    "actor_seconds": "update",
    "sync_seconds": "weight_sync",
}
_TIMES = ["step_seconds", *_TIMED_STAGES]
_OBSERVED = ["outcome", "peak_mib", "kv_cache_mib", "failure_stage", *_MEASURED_STAGES, *_TIMES]
_OF_A_FOLDER = ("configs.csv", "trainer_runs.csv")
_DEVICE_LEVELS = ("max_peak_mib", "peak_mib", "peak_nvml_mib", "peak_undocumented_mib")
_COUNTERS = {"allocated": "peak_allocated_mib", "reserved": "peak_reserved_mib"}

Skip = Callable[[VramplanError], None]
"""Told of each row that gives no measurement. Without one, a bad row refuses its table."""


def measurements_from_tables(
    configs: Path,
    runs: Path | None = None,
    *,
    card: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Measurement]:
    """One for each row that has a result. `configs` may be a folder of the tables."""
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
    found = placed_measurements(configs, runs, card, settings, role)
    return ((name, measurement) for name, _, measurement in found)


def placed_measurements(
    configs: Path,
    runs: Path | None,
    card: str | None,
    settings: Mapping[str, Any] | None,
    role: str | None = None,
    skip: Skip | None = None,
) -> Iterator[tuple[str, str, Measurement]]:
    """The same, each with its `config` name and its place in the file."""
    if configs.is_dir():
        tables = [configs / name for name in _OF_A_FOLDER if (configs / name).exists()]
        for path in tables or [configs / _OF_A_FOLDER[0]]:
            beside = runs or next(configs.glob("runs.csv"), None)
            own_runs = beside if path.name == _OF_A_FOLDER[0] else None
            yield from placed_measurements(path, own_runs, card, settings, role, skip)
        return
    seeds = _seeds(runs, role, skip) if runs else pd.DataFrame(columns=["config", *_OBSERVED])
    table = open_undamaged(configs, skip) if skip else open_table(configs)
    with located(table):
        reader = RowReader(table.columns, card, settings, configs.parent)
        results = {"label", "outcome", "kv_cache_gib", *_DEVICE_LEVELS, *_COUNTERS.values()}
        if seeds.empty and not role and results.isdisjoint(map(column_key, table.columns)):
            raise InputError(f"it holds no results. Add one of: {', '.join(sorted(results))}.")
    records = []
    unknown_models: dict[str, VramplanError] = {}
    for row in _readable(table, skip):
        with located(table, row, skip):
            job, hardware = reader.read(row.fields)
            _find_model(job, unknown_models)
            observed: dict[str, Any]
            observed = _observed(row) if role is None else {"config": _config_name(row)}
            if str(cell(_by_key(row), "fills_length")).lower() == "true" and job.applies(
                "mean_length"
            ):
                job = job.replace(mean_length=job.settings.max_length)
            if role is None:
                observed |= _of_a_log(row, hardware, observed)
                if "outcome" in observed and not observed["step_seconds"]:
                    observed["step_seconds"] = _seconds_from_rate(row, job, hardware)
            records.append({"job": job, "hardware": hardware, "at": table.where(row), **observed})
    columns = ["job", "hardware", "at", "config", "counters_mib", *_OBSERVED]
    rows = _with_seeds(pd.DataFrame(records, columns=columns), seeds)
    if skip:
        for place in rows["at"][rows.outcome.isna()]:
            skip(InputError(f"{place}: it has no result."))
    for found in rows.dropna(subset="outcome").to_dict("records"):
        known = {name: value for name, value in found.items() if pd.notna(value)}
        job, name, place = known.pop("job"), known.pop("config"), known.pop("at")
        stages = {stage: round(known.pop(stage), 1) for stage in _MEASURED_STAGES if stage in known}
        times = {at: round(known.pop(n), 3) for n, at in _TIMED_STAGES.items() if n in known}
        known |= {"stage_seconds": times} if times else {}
        stack = {package_of(n): job.given[n] for n in job.tool.releases if n in job.given}
        job = job.unless_given(settings_from_v1(job.framework, job.given))
        measurement = Measurement.of(job, **known, stages=stages, stack=stack, source=configs.name)
        yield name, place, measurement


def _find_model(job: Job, unknown: dict[str, VramplanError]) -> ModelShape:
    """Its shape. A model that is not found is remembered, since looking can take long."""
    if job.model not in unknown:
        try:
            return job.shape
        except VramplanError as error:
            unknown[job.model] = error
    raise unknown[job.model]


def _readable(table: Table, skip: Skip | None) -> Iterator[Row]:
    for row in table:
        if row.error and skip:
            skip(InputError(f"{table.where(row)}: {row.error}."))
        else:
            yield row


@contextmanager
def located(table: Table, row: Row | None = None, skip: Skip | None = None) -> Iterator[None]:
    """Put the file, and the row's line, before any error; an unreadable row is one."""
    try:
        if row and row.error:
            raise InputError(row.error)
        yield
    except VramplanError as error:
        placed = type(error)(f"{table.where(row) if row else table.name}: {error}")
        if not skip:
            raise placed from error
        skip(placed)


def _seeds(runs: Path, role: str | None, skip: Skip | None) -> pd.DataFrame:
    table, records = open_undamaged(runs, skip) if skip else open_table(runs), []
    for row in _readable(table, skip):
        with located(table, row, skip):
            if not _config_name(row):
                raise InputError("a run needs a `config`: the name of its row in configs.csv.")
            if role in (None, _by_key(row).get("role")):
                records.append(_observed(row))
    return pd.DataFrame(records, columns=["config", *_OBSERVED])


def _by_key(row: Row) -> dict[str, Any]:
    return {column_key(column): value for column, value in row.fields.items()}


def _config_name(row: Row) -> str:
    return str(cell(_by_key(row), "config") or "").strip()


def _observed(row: Row) -> dict[str, Any]:
    """A row's `config`, and its results by the names in `_OBSERVED`."""
    fields = _by_key(row)

    def figure(column: str) -> float | None:
        value = cell(fields, column)
        return None if value is None else read_number(value, column)

    word = column_key(str(cell(fields, "label") or cell(fields, "outcome") or ""))
    if word and word not in _OUTCOMES:
        raise InputError(f"unknown outcome {word!r}. Use one of: {', '.join(_OUTCOMES)}.")
    if word == "other":
        return {"config": _config_name(row)}
    failure_stage, kv_cache_gib = cell(fields, "failure_stage"), figure("kv_cache_gib")
    peak_mib = next(filter(None, map(figure, _DEVICE_LEVELS)), None)
    return {
        "config": _config_name(row),
        "outcome": _OUTCOMES.get(word or ("started" if kv_cache_gib and not peak_mib else "")),
        "peak_mib": peak_mib,
        "kv_cache_mib": kv_cache_gib and kv_cache_gib * 1024,
        "failure_stage": failure_stage and _STAGES.get(failure_stage, str(failure_stage)),
        **{stage: figure(f"{name}_mib") or None for name, stage in _STAGES.items()},
        **{name: figure(name) or None for name in _TIMED_STAGES},
        "step_seconds": figure("step_seconds") or figure("measured_step_seconds") or None,
    }


def _seconds_from_rate(row: Row, job: Job, hardware: Hardware) -> float | None:
    """A trainer's step, from its tokens a second over all GPUs, where its rows' length is known."""
    column = "measured_tokens_per_second"
    raw = cell(_by_key(row), column)
    if raw is None or job.kind not in OFFLINE or not (rate := read_number(raw, column)):
        return None
    step = step_of(job, hardware)
    return None if step.assumed else step.tokens / rate


def _of_a_log(row: Row, hardware: Hardware, observed: Mapping[str, Any]) -> dict[str, Any]:
    """torch's counters, the peak with the driver's reserve in it, and the label that they give."""
    fields, peak_mib = _by_key(row), observed.get("peak_mib")
    given = {counter: cell(fields, column) for counter, column in _COUNTERS.items()}
    counters = {name: read_number(raw, _COUNTERS[name]) for name, raw in given.items() if raw}
    has_reserve = cell(fields, "nvml_has_driver_reserve")
    is_bare = has_reserve is not None and not parsed(flag, has_reserve, "nvml_has_driver_reserve")
    found: dict[str, Any] = {}
    if peak_mib and is_bare:
        peak_mib = found["peak_mib"] = peak_mib + driver_reserve_mib(hardware)
    has_run = column_key(str(cell(fields, "outcome") or "")) == "ran"
    if "outcome" in observed and (counters or has_run):
        found["counters_mib"] = counters
        level_mib = peak_mib or max(counters.values(), default=0) + driver_reserve_mib(hardware)
        if has_run or observed["outcome"] is None:
            found["outcome"] = label_of(min(level_mib, hardware.capacity_mib), hardware)
    return found


def _with_seeds(rows: pd.DataFrame, seeds: pd.DataFrame) -> pd.DataFrame:
    """Each row with its own outcome and peak where it has them, else with its seeds' worst.

    Its stages are the mean over itself and the seeds that failed, or finished, as it did, and its
    times are their median.
    """
    types = {
        "outcome": _BEST_TO_WORST,
        **dict.fromkeys(["peak_mib", *_MEASURED_STAGES, *_TIMES], float),
    }
    own = rows.astype(types)
    joined = own[["config"]].join(seeds.astype(types).set_index("config"), on="config", how="inner")
    rows = own.fillna(joined[["outcome", "peak_mib"]].groupby(level=0).max())
    for at, row in rows[rows.outcome.isna() & rows.peak_mib.notna()].iterrows():
        peak_mib = min(row.peak_mib, row.hardware.capacity_mib)
        rows.loc[at, "outcome"] = label_of(peak_mib, row.hardware)
    both = pd.concat([own, joined])
    row_failed = (rows.outcome == "memory_failure").loc[both.index].to_numpy()
    alike = both[(both.outcome == "memory_failure").to_numpy() == row_failed].groupby(level=0)
    return rows.assign(
        **alike[_MEASURED_STAGES].mean(),
        **alike[_TIMES].median(),
        failure_stage=alike.failure_stage.first(),
    )
