"""Results in milabench's layout."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.harness import Result

# A target of zero (no failure approved) cannot divide, so meeting it scores 1 and each miss less.
# A row far past its target is capped, so that it cannot hide a miss elsewhere.
MAX_SCORE = 3.0


@dataclass(frozen=True)
class Row:
    bench: str
    fail: int = 0
    n: int = 0
    perf: float | None = None
    sem_percent: float | None = None
    std_percent: float | None = None
    peak_memory_mib: float | None = None
    score: float | None = None
    """`perf` over its target, turned so that 1 or more meets it."""
    weight: float = 0.0
    unit: str = ""
    target: float | None = None


def row_of(result: Result) -> Row:
    samples = result.samples
    perf = statistics.fmean(samples)
    std_percent = 100 * statistics.stdev(samples) / abs(perf) if len(samples) > 1 and perf else None
    return Row(
        bench=result.bench,
        n=len(samples),
        perf=perf,
        sem_percent=None if std_percent is None else std_percent / math.sqrt(len(samples)),
        std_percent=std_percent,
        peak_memory_mib=result.peak_memory_mib,
        score=_score(perf, result),
        weight=float(result.target is not None),
        unit=result.unit,
        target=result.target,
    )


def failed_row(bench: str) -> Row:
    return Row(bench=bench, fail=1, score=0.0, weight=1.0)


def overall_score(rows: Sequence[Row]) -> float | None:
    """The weighted geometric mean. A failed row makes it zero."""
    scored = [(row.score, row.weight) for row in rows if row.score is not None and row.weight]
    if not scored:
        return None
    total_weight = sum(weight for _, weight in scored)
    return math.prod(score ** (weight / total_weight) for score, weight in scored)


def format_table(rows: Sequence[Row]) -> str:
    header = ["bench", "fail", "n", "perf", "sem%", "std%", "peak_memory", "score", "weight"]
    lines = [header, *map(_cells, rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    table = [
        " | ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in lines
    ]
    mean = _number(overall_score(rows), ".2f")
    return "\n".join([*table, "", f"Score (weighted geometric mean; 1 meets a target): {mean}"])


def _cells(row: Row) -> list[str]:
    return [
        f"{row.bench} ({row.unit})" if row.unit else row.bench,
        str(row.fail),
        str(row.n),
        _number(row.perf, ".4g"),
        _number(row.sem_percent, ".1f"),
        _number(row.std_percent, ".1f"),
        _number(row.peak_memory_mib, ".0f"),
        _number(row.score, ".2f"),
        f"{row.weight:g}",
    ]


def _score(perf: float, result: Result) -> float | None:
    if result.target is None:
        return None
    if result.target == 0:
        return 1 / (1 + perf)
    if result.higher_is_better:
        return min(MAX_SCORE, max(0, perf) / result.target)
    return min(MAX_SCORE, result.target / perf) if perf else MAX_SCORE


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
