"""How well a step's time is predicted, each model left out of the fit.

Every timed run counts, so a setting of verl counts once for each seed. A model is left out of both
tables at once. The predictor is told that rows fill their length, where they do.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from benchmarks.harness import Options, Result
from benchmarks.replay import runs_by_config, step_times
from vramplan.core import Measurement
from vramplan.predictor import Predictor
from vramplan.predictor.calibration import SHIPPED_TABLES, SHIPPED_TRAINER_RUNS, Fit
from vramplan.predictor.tables import measurements_from_tables, named_measurements
from vramplan.predictor.timing import fitting


@dataclass(frozen=True)
class TimedSetting:
    measurement: Measurement
    source: str
    seconds: list[float]
    """Of each of its runs."""


@dataclass(frozen=True)
class ScoredTime:
    setting: TimedSetting
    error: float
    """Predicted over measured, less 1."""
    is_inside: bool


def measure(options: Options) -> Iterator[Result]:
    settings = timed_settings()
    by_model = left_out(settings, lambda each: each.measurement.shape.parameters)
    _print_groups(by_model, lambda each: each.source)
    _print_groups(by_model, lambda each: f"{each.measurement.framework} {each.measurement.model}")
    of_verl, of_trainers = _split(by_model)
    full = [each for each in of_trainers if "mean_length" in each.setting.measurement.settings]
    yield from _results("verl, held-out model", of_verl, 12)
    yield Result("time, verl: a seed against its others", (seed_error(settings),), "%", None, False)
    yield from _results("fine-tuning, held-out model", of_trainers, 15)
    yield from _results("fine-tuning with full rows, held-out model", full, 15)

    # Nothing of a source's script, and mostly nothing of its card, is seen: nearest to a new user.
    by_source = left_out(settings, lambda each: each.source)
    _print_groups(by_source, lambda each: each.source)
    of_verl, of_trainers = _split(by_source)
    yield from _results("verl, held-out cluster", of_verl, None)
    yield from _results("fine-tuning, held-out source", of_trainers, None)


def timed_settings() -> list[TimedSetting]:
    runs = runs_by_config()
    settings = [
        TimedSetting(each, each.hardware.card.name, step_times(runs[config]))
        for config, each in named_measurements(SHIPPED_TABLES)
        if each.step_seconds
    ]
    with (SHIPPED_TRAINER_RUNS / "trainer_runs.csv").open(encoding="utf-8", newline="") as file:
        rows = zip(
            csv.DictReader(file), measurements_from_tables(SHIPPED_TRAINER_RUNS), strict=True
        )
        timed = [(row, each) for row, each in rows if each.step_seconds]
    return settings + [
        TimedSetting(each, row["source"], [each.step_seconds]) for row, each in timed
    ]


def left_out(
    settings: Sequence[TimedSetting], group_of: Callable[[TimedSetting], object]
) -> list[ScoredTime]:
    """Each from a fit without its group. The intervals too are sized inside that fit."""
    scored = []
    for group in dict.fromkeys(map(group_of, settings)):
        kept = (each.measurement for each in settings if group_of(each) != group)
        predictor = Predictor(Fit(frameworks={}, time=fitting.fit(kept)))
        scored += [
            s for each in settings if group_of(each) == group for s in score(predictor, each)
        ]
    return scored


def score(predictor: Predictor, setting: TimedSetting) -> list[ScoredTime]:
    told = predictor.predict(setting.measurement.job(), setting.measurement.hardware.build())
    low, high = told.step_seconds_low, told.step_seconds_high
    return [
        ScoredTime(setting, told.step_seconds / seconds - 1, low <= seconds <= high)
        for seconds in setting.seconds
    ]


def median_error(scored: Sequence[ScoredTime]) -> float:
    """In percent."""
    return 100 * median(abs(each.error) for each in scored)


def seed_error(settings: Sequence[TimedSetting]) -> float:
    """The same for the mean of a setting's other runs, which no predictor can be far below."""
    return 100 * median(
        abs((sum(each.seconds) - own) / (len(each.seconds) - 1) / own - 1)
        for each in settings
        if len(each.seconds) > 1
        for own in each.seconds
    )


def _split(scored: Sequence[ScoredTime]) -> tuple[list[ScoredTime], list[ScoredTime]]:
    of_verl = [each for each in scored if each.setting.measurement.framework == "verl"]
    return of_verl, [each for each in scored if each.setting.measurement.framework != "verl"]


def _results(name: str, scored: Sequence[ScoredTime], most: float | None) -> Iterator[Result]:
    inside = fmean(each.is_inside for each in scored)
    yield Result(f"time, {name}: median error", (median_error(scored),), "%", most, False)
    yield Result(f"time, {name}: inside the 90% interval", (inside,), "share", most and 0.85)


def _print_groups(scored: Sequence[ScoredTime], name_of: Callable[[TimedSetting], str]) -> None:
    groups = defaultdict(list)
    for each in scored:
        groups[name_of(each.setting)].append(each)
    for name, group in sorted(groups.items()):
        bias, inside = median(e.error for e in group), fmean(e.is_inside for e in group)
        figures = f"error {median_error(group):5.1f}%  bias {bias:+5.0%}  inside {inside:.2f}"
        print(f"{name:48} {len(group):3} runs  {figures}", file=sys.stderr)
