"""How well verl's peaks and vLLM's KV pool are predicted.

Every verl figure comes from a fit that never saw the row. `python -m benchmarks.accuracy_plot`
draws the first test.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from benchmarks.harness import Options, Result
from vramplan import Measurement, Prediction, Predictor
from vramplan.predictor.calibration import SHIPPED_TABLES
from vramplan.predictor.tables import measurements_from_tables, named_measurements

ENOUGH_PEAKS = 10
CHANCE_EDGES = (0, 0.1, 0.5, 0.9, 0.99, 1.01)


@dataclass(frozen=True)
class Scored:
    truth: Measurement
    prediction: Prediction

    @property
    def has_peak(self) -> bool:
        """A failure's peak is only a lower bound."""
        return bool(self.measured_mib) and self.truth.outcome != "memory_failure"

    @property
    def measured_mib(self) -> float | None:
        return self._like_with_like[0]

    @property
    def error_mib(self) -> float:
        measured_mib, predicted_mib = self._like_with_like
        return predicted_mib - measured_mib

    @property
    def is_inside(self) -> bool:
        prediction = self.prediction
        as_peak_mib = prediction.peak_mib - self.error_mib
        return prediction.peak_low_mib <= round(as_peak_mib, 1) <= prediction.peak_high_mib

    @property
    def _like_with_like(self) -> tuple[float | None, float]:
        """The device's level, else the reserved memory, else the allocated."""
        counters = self.truth.counters_mib or {}
        name = next((each for each in ("reserved", "allocated") if each in counters), None)
        if self.truth.peak_mib or name is None:
            return self.truth.peak_mib, self.prediction.peak_mib
        return counters[name], getattr(self.prediction, f"{name}_mib")


def measure(options: Options) -> Iterator[Result]:
    rows = labelled_rows()
    held_out = leave_each_model_out(list(rows.values()))
    _print_by_group(held_out)
    print_reliability(held_out)
    yield Result("held-out model: peak MAE", (peak_mae_mib(held_out),), "MiB", 400, False)
    yield Result("held-out model: right label", (label_accuracy(held_out),), "share", 0.90)
    yield _approvals("held-out model: failures approved", held_out, "memory_failure", 0)
    yield _approvals("held-out model: above margin approved", held_out, "above_margin", None)
    yield Result("held-out model: usable approved", (usable_approved(held_out),), "share", 0.88)
    yield from coverage_results("held-out model", held_out)

    queries = published_queries(rows)
    yield Result("400 published queries: right label", (label_accuracy(queries),), "share", 0.93)
    yield _approvals("400 published queries: failures approved", queries, "memory_failure", 0)
    yield _approvals("400 published queries: above margin approved", queries, "above_margin", None)
    yield Result("400 published queries: peak MAE", (peak_mae_mib(queries),), "MiB", None, False)

    if options.vllm_startups:
        startups = score(
            Predictor.load(learned=False), measurements_from_tables(options.vllm_startups)
        )
        yield Result("vLLM KV pool: mean error, in-sample", (kv_error(startups),), "%", 2, False)
    else:
        print("The KV pool is left out: it needs --vllm-startups.", file=sys.stderr)


def labelled_rows() -> dict[str, Measurement]:
    """Without the four configurations that the source leaves unresolved."""
    labelled = {row["config"] for row in _read("configs.csv") if row["label"]}
    return {name: each for name, each in named_measurements(SHIPPED_TABLES) if name in labelled}


def leave_each_model_out(rows: Sequence[Measurement]) -> list[Scored]:
    return leave_out(rows, [row.model for row in rows])


def leave_out(
    rows: Sequence[Measurement], groups: Sequence[object], hidden: Sequence[str] = ()
) -> list[Scored]:
    """Each row from a fit without its group. The intervals too are calibrated inside that fit."""
    pairs = list(zip(rows, groups, strict=True))
    fits = {
        group: Predictor.fit(row for row, own in pairs if own != group)
        for group in dict.fromkeys(groups)
    }
    return [each for row, group in pairs for each in score(fits[group], [row], hidden)]


def coverage_results(name: str, scored: Sequence[Scored]) -> Iterator[Result]:
    inside = (interval_coverage(scored),)
    yield Result(f"{name}: inside the 90% interval, at least", inside, "share", 0.85)
    yield Result(f"{name}: inside the 90% interval, at most", inside, "share", 0.97, False)
    by_model = defaultdict(list)
    for each in with_peak(scored):
        by_model[each.truth.shape.parameters].append(each)
    worst = min(interval_coverage(own) for own in by_model.values() if len(own) >= ENOUGH_PEAKS)
    yield Result(f"{name}: inside the 90% interval, worst model", (worst,), "share", 0.75)


def print_reliability(scored: Sequence[Scored]) -> None:
    """How often runs kept the margin, by the chance that they were given."""
    # A run with no level, or with its allocated memory alone, does not show that.
    known = [
        each
        for each in scored
        if each.truth.peak_mib
        or each.truth.outcome == "memory_failure"
        or "reserved" in (each.truth.counters_mib or {})
    ]
    for low, high in pairwise(CHANCE_EDGES):
        if group := [each for each in known if low <= each.prediction.p_fit < high]:
            print(
                f"chance {low:4.0%} to {min(high, 1):4.0%}: {len(group):3} runs, said "
                f"{fmean(each.prediction.p_fit for each in group):4.0%}, fitted "
                f"{fmean(each.truth.outcome == 'within_margin' for each in group):4.0%}",
                file=sys.stderr,
            )


def published_queries(rows: dict[str, Measurement]) -> list[Scored]:
    tasks = defaultdict(lambda: {"source": [], "target": []})
    for row in _read("tasks.csv"):
        tasks[row["task"]][row["role"]].append(rows[row["config"]])
    return [
        each
        for task in tasks.values()
        for each in score(Predictor.fit(task["source"]), task["target"])
    ]


def score(
    predictor: Predictor, rows: Sequence[Measurement], hidden: Sequence[str] = ()
) -> list[Scored]:
    """`hidden` are settings that the predictor is not told."""
    return [
        Scored(row, predictor.predict(row.job().without(hidden), row.hardware.build()))
        for row in rows
    ]


def with_peak(scored: Sequence[Scored]) -> list[Scored]:
    return [each for each in scored if each.has_peak]


def peak_mae_mib(scored: Sequence[Scored]) -> float:
    return fmean(abs(each.error_mib) for each in with_peak(scored))


def label_accuracy(scored: Sequence[Scored]) -> float:
    return fmean(each.prediction.label == each.truth.outcome for each in scored)


def approved(scored: Sequence[Scored], outcome: str) -> list[bool]:
    return [each.prediction.approved for each in scored if each.truth.outcome == outcome]


def usable_approved(scored: Sequence[Scored]) -> float:
    return fmean(approved(scored, "within_margin"))


def interval_coverage(scored: Sequence[Scored]) -> float:
    return fmean(each.is_inside for each in with_peak(scored))


def kv_error(scored: Sequence[Scored]) -> float:
    """In percent."""
    return 100 * fmean(
        abs(each.prediction.kv_cache_mib / each.truth.kv_cache_mib - 1)
        for each in scored
        if each.truth.kv_cache_mib
    )


def _approvals(bench: str, scored: Sequence[Scored], outcome: str, target: int | None) -> Result:
    verdicts = approved(scored, outcome)
    return Result(bench, (sum(verdicts),), f"of {len(verdicts)}", target, False)


def _print_by_group(scored: Sequence[Scored]) -> None:
    groups = defaultdict(list)
    for each in scored:
        groups[each.truth.hardware.card.name, each.truth.model].append(each)
    for (card, model), group in sorted(groups.items()):
        print(
            f"{card:10} {model:36} {len(group):3} rows  MAE {peak_mae_mib(group):5,.0f} MiB  "
            f"label {label_accuracy(group):.2f}  in interval {interval_coverage(group):.2f}",
            file=sys.stderr,
        )


def _read(name: str) -> list[dict[str, str]]:
    with (SHIPPED_TABLES / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
