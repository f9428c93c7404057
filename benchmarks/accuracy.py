"""How well verl's peaks and vLLM's KV pool are predicted.

Every verl figure comes from a fit that never saw the row. `python -m benchmarks.accuracy_plot`
draws the first test.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.harness import Options, Result
from vramplan import Measurement, Prediction, Predictor
from vramplan.predictor.calibration import SHIPPED_TABLES
from vramplan.predictor.tables import measurements_from_tables, named_measurements


@dataclass(frozen=True)
class Scored:
    truth: Measurement
    prediction: Prediction

    @property
    def error_mib(self) -> float:
        return self.prediction.peak_mib - self.truth.peak_mib


def measure(options: Options) -> Iterator[Result]:
    rows = labelled_rows()
    held_out = leave_each_model_out(list(rows.values()))
    _print_by_group(held_out)
    yield Result("held-out model: peak MAE", (peak_mae_mib(held_out),), "MiB", 900, False)
    yield Result("held-out model: right label", (label_accuracy(held_out),), "share", 0.90)
    yield _approvals("held-out model: failures approved", held_out, "memory_failure", 0)
    yield _approvals("held-out model: above margin approved", held_out, "above_margin", None)
    yield Result("held-out model: usable approved", (usable_approved(held_out),), "share", 0.88)
    inside = (interval_coverage(held_out),)
    yield Result("held-out model: inside the 90% interval, at least", inside, "share", 0.85)
    yield Result("held-out model: inside the 90% interval, at most", inside, "share", 0.97, False)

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
    """The intervals are calibrated inside each fit, on the four models that it has."""
    scored = []
    for model in sorted({row.model for row in rows}):
        predictor = Predictor.fit(row for row in rows if row.model != model)
        scored += score(predictor, [row for row in rows if row.model == model])
    return scored


def published_queries(rows: dict[str, Measurement]) -> list[Scored]:
    tasks = defaultdict(lambda: {"source": [], "target": []})
    for row in _read("tasks.csv"):
        tasks[row["task"]][row["role"]].append(rows[row["config"]])
    return [
        each
        for task in tasks.values()
        for each in score(Predictor.fit(task["source"]), task["target"])
    ]


def score(predictor: Predictor, rows: Sequence[Measurement]) -> list[Scored]:
    return [Scored(row, predictor.predict(row.job(), row.hardware.build())) for row in rows]


def with_peak(scored: Sequence[Scored]) -> list[Scored]:
    """A failure's peak is only a lower bound."""
    return [s for s in scored if s.truth.peak_mib and s.truth.outcome != "memory_failure"]


def peak_mae_mib(scored: Sequence[Scored]) -> float:
    return fmean(abs(each.error_mib) for each in with_peak(scored))


def label_accuracy(scored: Sequence[Scored]) -> float:
    return fmean(each.prediction.label == each.truth.outcome for each in scored)


def approved(scored: Sequence[Scored], outcome: str) -> list[bool]:
    return [each.prediction.approved for each in scored if each.truth.outcome == outcome]


def usable_approved(scored: Sequence[Scored]) -> float:
    return fmean(approved(scored, "within_margin"))


def interval_coverage(scored: Sequence[Scored]) -> float:
    return fmean(
        each.prediction.peak_low_mib <= each.truth.peak_mib <= each.prediction.peak_high_mib
        for each in with_peak(scored)
    )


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
