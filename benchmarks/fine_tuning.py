"""How well the peaks of public fine-tuning runs are predicted, each model left out of its fit.

Like is compared with like: the device's level where the source gives one, else torch's reserved
memory, else its allocated memory. The interval moves with the figure. The predictor is not told
whether a run's rows filled their length.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.accuracy import Scored, coverage_results, leave_out, print_reliability
from benchmarks.harness import Options, Result
from vramplan.predictor.calibration import SHIPPED_TRAINER_RUNS
from vramplan.predictor.tables import measurements_from_tables


@dataclass(frozen=True)
class Run:
    row: dict[str, str]
    scored: Scored


def measure(options: Options) -> Iterator[Result]:
    by_model = left_out_runs(by_source=False)
    _print_groups(by_model, "source")
    _print_groups(by_model, "model")
    print_reliability([run.scored for run in by_model])
    name = "fine-tuning, held-out model"
    yield Result(f"{name}: mean error, full rows", (filled_error(by_model),), "%", 12, False)
    yield Result(f"{name}: mean error, all rows", (mean_error(by_model),), "%", None, False)
    for basis, most in (("reported", 0), ("no_metrics", 2)):
        failed = [
            r for r in by_model if (r.row["outcome"], r.row["outcome_basis"]) == ("oom", basis)
        ]
        count = sum(run.scored.prediction.approved for run in failed)
        kind = "reported" if basis == "reported" else "inferred"
        yield Result(
            f"{name}: {kind} failures approved", (count,), f"of {len(failed)}", most, False
        )
    ran = [run.scored for run in by_model if run.row["outcome"] == "ran"]
    refused = 100 * fmean(each.prediction.label == "memory_failure" for each in ran)
    yield Result(f"{name}: finished runs labelled a failure", (refused,), "%", 3, False)
    usable = [each.prediction.approved for each in ran if each.truth.outcome == "within_margin"]
    yield Result(f"{name}: usable approved", (fmean(usable),), "share", None)
    yield from coverage_results(name, [run.scored for run in by_model])

    # Nothing of a source's scripts, versions and card is seen: the nearest to a new user.
    by_source = left_out_runs(by_source=True)
    _print_groups(by_source, "source")
    name = "fine-tuning, held-out source"
    yield Result(f"{name}: mean error, full rows", (filled_error(by_source),), "%", 15, False)
    inside = fmean(run.scored.is_inside for run in by_source if run.scored.has_peak)
    yield Result(f"{name}: inside the 90% interval", (inside,), "share", 0.8)


def left_out_runs(*, by_source: bool) -> list[Run]:
    with (SHIPPED_TRAINER_RUNS / "trainer_runs.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    runs = measurements_from_tables(SHIPPED_TRAINER_RUNS)
    groups = [row["source"] for row in rows] if by_source else [r.shape.parameters for r in runs]
    scored = leave_out(runs, groups, hidden=["mean_length"])
    return [Run(row, each) for row, each in zip(rows, scored, strict=True)]


def mean_error(runs: Sequence[Run]) -> float:
    """In percent."""
    peaks = [run.scored for run in runs if run.scored.has_peak]
    return 100 * fmean(abs(each.error_mib) / each.measured_mib for each in peaks)


def filled_error(runs: Sequence[Run]) -> float:
    return mean_error([run for run in runs if run.row["fills_length"] == "true"])


def _print_groups(runs: Sequence[Run], column: str) -> None:
    groups = defaultdict(list)
    for run in runs:
        if run.scored.has_peak:
            groups[run.row[column]].append(run)
    for name, group in sorted(groups.items()):
        inside = fmean(run.scored.is_inside for run in group)
        line = (
            f"{name:40} {len(group):3} peaks  error {mean_error(group):4.1f}%  inside {inside:.2f}"
        )
        print(line, file=sys.stderr)
