"""Which of the user's measurements to believe.

Learning takes a measurement at its word, so one wrong row could approve a job that must fail. Each
is first compared with the prediction that was made without any of them.
"""

from __future__ import annotations

import enum
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vramplan.core import (
    Hardware,
    InputError,
    Job,
    Measurement,
    Prediction,
    VramplanError,
    format_mib,
    store,
)
from vramplan.core.footprint import Stages
from vramplan.predictor.calibration import KNOWN_EXACTLY
from vramplan.predictor.evidence import Case

logger = logging.getLogger(__name__)

Predict = Callable[[Job, Hardware], Prediction]

# Terms that follow from the parameter count, and are on the device for as long as their stage.
_WEIGHTS = {"weights", "vllm_weights", "reference_weights", "critic_weights"}
_TRAINING_STATE = {"gradients", "optimizer_state", "critic_optimizer_state"}
_CERTAIN_TERMS = _WEIGHTS | _TRAINING_STATE | KNOWN_EXACTLY
_POOL_TERM = "kv_cache"
_LEAST_GPU_PEAK_MIB = 300
_MOST_OVER_CARD = 1.05  # drivers differ in the total that they report

# Chosen, so that no shipped run is doubted, even by a fit that has not seen its card.
# Shares of the certain terms: under the first a reading is suspect, under the second impossible.
_SUSPECT_SHARE, _IMPOSSIBLE_SHARE = 0.95, 0.5
# Factors beyond the interval. Formulas miss terms more often than they invent them.
_FAR_BELOW, _FAR_ABOVE = 1.5, 2.5
_SLACK_MIB = 512
# A file's word for a job that should not fit is doubted sooner: in half widths, and as a share.
_HALF_WIDTHS_BELOW, _SHARE_BELOW = 1.5, 0.02
# Stands in for an interval where the prediction has none: a stage, or one of torch's counters.
_STAGE_LOOSENESS = 1.5
# Of the card: how far off a KV pool, or a framework's own check, can be.
_BUDGET_ERROR_SHARE = 0.15
# A figure this much smaller than expected is in another unit.
_UNIT_SLIP = 256

WITNESSES = 3
"""Runs that must agree before they overrule the prediction."""
FAILED_WITNESSES = 2
"""Fewer, since ignoring a true failure costs another."""
_AGREEMENT = 1.2
_MEASURED_HERE = frozenset({"probe", "run", ""})


class Grade(enum.IntEnum):
    SURPRISING = enum.auto()
    """Believed once other runs agree."""
    SUSPECT = enum.auto()
    """Likewise, but a file counts as one run: its rows would share a slip."""
    IMPOSSIBLE = enum.auto()


class Doubt(NamedTuple):
    grade: Grade
    reason: str
    about: str = "peak"


class Verdict(NamedTuple):
    measurement: Measurement
    case: Case | None
    """None where the row describes no job that can be sized."""
    doubts: list[Doubt]
    """The gravest first. With any, it is set aside."""
    ratios: dict[str, float]
    """Each figure, as a multiple of what was expected."""

    @property
    def reason(self) -> str | None:
        return self.doubts[0].reason if self.doubts else None

    @property
    def is_impossible(self) -> bool:
        return any(doubt.grade is Grade.IMPOSSIBLE for doubt in self.doubts)

    def message(self) -> str:
        """Why a stored measurement is not learned from, and what to do."""
        name = store.identify(self.measurement)
        until = "" if self.is_impossible else " until other runs agree"
        return (
            f"The measurement {name} of {self.measurement.model!r} is set aside{until}: "
            f"{self.reason} `vramplan learn --remove {name}` deletes it."
        )


def screen(measurements: Sequence[Measurement], predict: Predict) -> list[Verdict]:
    """A verdict on each. `predict` must know none of them."""
    verdicts = [_examine(each, predict) for each in measurements]
    credible = [each for each in verdicts if not each.is_impossible]
    return [
        each._replace(doubts=[d for d in each.doubts if not _is_overruled(d, each, credible)])
        for each in verdicts
    ]


def possible(measurements: Sequence[Measurement], predict: Predict) -> list[Measurement]:
    """Those that can be true, to fit on, with a warning if there are others."""
    verdicts = [_examine(each, predict) for each in measurements]
    if wrong := [each for each in verdicts if each.is_impossible]:
        logger.warning(
            "%d of %d runs cannot be true, and are left out of the fit. The first, of %s: %s",
            *(len(wrong), len(verdicts), wrong[0].measurement.model, wrong[0].reason),
        )
    return [each.measurement for each in verdicts if not each.is_impossible]


def check_figures(measurement: Measurement) -> None:
    """Refuse what is no size on this card, such as a figure in GiB or bytes where MiB are meant."""
    card = measurement.hardware.card
    sizes = {"peak_mib": measurement.peak_mib, "kv_cache_mib": measurement.kv_cache_mib}
    counters = measurement.counters_mib or {}
    for name, mib in (sizes | counters | measurement.stages).items():
        if mib is not None and not 0 <= mib <= _MOST_OVER_CARD * card.total_mib:
            raise InputError(
                f"{name!r} is {mib:,.0f} MiB, on a card of {card.total_mib:,} MiB. "
                "Check the unit and the card."
            )
    if not 0 <= (measurement.seconds or 0) < math.inf:
        raise InputError(f"it took {measurement.seconds:g} seconds.")
    peak_mib = measurement.peak_mib
    is_gpu_peak = card.backend != "cpu" and measurement.outcome != "memory_failure"
    if is_gpu_peak and peak_mib is not None and peak_mib < _LEAST_GPU_PEAK_MIB:
        raise InputError(
            f"a peak of {peak_mib:g} MiB is less than a GPU's context alone. "
            "Give peaks in MiB, without thousands separators."
        )


class _Figure(NamedTuple):
    """What a run says of its peak or of a stage, beside what was expected there."""

    about: str
    low_mib: float
    high_mib: float
    expected_low_mib: float
    expected_high_mib: float
    certain_mib: float
    least_mib: float = 0
    """The least that is believed of one run, where the interval is known to be narrow."""

    @property
    def ratio(self) -> float:
        """The least change that makes the expected size agree with the reading."""
        expected_mib = (self.expected_low_mib + self.expected_high_mib) / 2
        return min(max(expected_mib, self.low_mib), self.high_mib) / expected_mib


def _examine(measurement: Measurement, predict: Predict) -> Verdict:
    try:
        check_figures(measurement)
        case = Case.of(measurement)
        prior = predict(case.job, case.hardware)
        shape = measurement.shape
        sizes = (shape.parameters, shape.layers, shape.hidden_size, prior.peak_mib)
        if not all(0 < size < math.inf for size in sizes) or case.hardware.occupied_mib < 0:
            raise InputError("its model, settings and card describe no real job.")
        readings = list(_readings(case, prior))
        doubts = [doubt for each in readings for doubt in _reading_doubts(each, case)]
        doubts += [*_pool_doubts(case), *_admission_doubts(case)]
        ratios = {each.about: each.ratio for each in readings} | _budget_ratios(case)
    except (VramplanError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        is_ours = isinstance(error, VramplanError)
        reason = str(error) if is_ours else f"its job cannot be sized ({error})."
        return Verdict(measurement, None, [Doubt(Grade.IMPOSSIBLE, reason)], {})
    return Verdict(measurement, case, sorted(doubts, reverse=True), ratios)


def _readings(case: Case, prior: Prediction) -> Iterator[_Figure]:
    if case.may_be_refusal:
        return
    interval = prior.peak_low_mib, prior.peak_high_mib
    certain_mib = max(_certain_mib(case, case.footprint.terms))
    below_mib = _HALF_WIDTHS_BELOW * (prior.peak_mib - prior.peak_low_mib)
    least_mib = prior.peak_low_mib - below_mib - _SHARE_BELOW * prior.peak_mib
    would_approve = prior.peak_low_mib > case.hardware.limit_mib
    is_strict = would_approve and case.measurement.source not in _MEASURED_HERE
    yield _Figure("peak", *case.peak_bounds_mib(), *interval, certain_mib, is_strict * least_mib)
    for role, mib in case.measurement.stages.items():
        stages = case.job.tool.seen_during(role, case.job, case.hardware, case.footprint.terms)
        if sizes_mib := [sum(terms.values()) for terms in stages.values()]:
            interval = min(sizes_mib) / _STAGE_LOOSENESS, max(sizes_mib) * _STAGE_LOOSENESS
            certain_mib = min(_certain_mib(case, stages)) / _STAGE_LOOSENESS
            high_mib = math.inf if case.failed else mib
            yield _Figure(f"{role} stage", mib, high_mib, *interval, certain_mib)
    for counter, (stages, low_mib, high_mib) in case.counter_readings().items():
        size_mib = max(sum(terms.values()) for terms in stages.values())
        interval = size_mib / _STAGE_LOOSENESS, size_mib * _STAGE_LOOSENESS
        certain_mib = max(_certain_mib(case, stages))
        yield _Figure(f"{counter} memory", low_mib, high_mib, *interval, certain_mib)


def _certain_mib(case: Case, stages: Stages) -> list[float]:
    """For each stage. A GPU's pool is taken whole at start-up; the CPU's only as it is written."""
    has_pool = case.footprint.kv_cache_mib is not None and not case.hardware.is_cpu
    names = _CERTAIN_TERMS | {_POOL_TERM} if has_pool else _CERTAIN_TERMS
    return [sum(terms.get(name, 0) for name in names) for terms in stages.values()]


def _reading_doubts(reading: _Figure, case: Case) -> Iterator[Doubt]:
    about, low_mib, high_mib, expected_low_mib, expected_high_mib, certain_mib, least_mib = reading
    expected = f"{format_mib(expected_low_mib)} to {format_mib(expected_high_mib)} are expected"
    advice = "Check its settings, its card and the unit."
    exact = f"its {about} is {format_mib(low_mib)}" if low_mib == high_mib else ""
    if high_mib < max(
        _SUSPECT_SHARE * certain_mib, expected_low_mib / _FAR_BELOW - _SLACK_MIB, least_mib
    ):
        told = exact or f"it is said to fit in {format_mib(high_mib)}"
        if high_mib >= _SUSPECT_SHARE * certain_mib:
            yield Doubt(Grade.SURPRISING, f"{told}, where {expected}. {advice}", about)
        else:
            is_impossible = high_mib < _IMPOSSIBLE_SHARE * certain_mib
            need = f"weights, training state and KV pool alone take {format_mib(certain_mib)}"
            grade = Grade.IMPOSSIBLE if is_impossible else Grade.SUSPECT
            yield Doubt(grade, f"{told}, but {need}. {advice}", about)
    if low_mib > _FAR_ABOVE * expected_high_mib + _SLACK_MIB:
        told = exact or f"it is said to need over {format_mib(low_mib)}"
        grade = Grade.SUSPECT if case.failed else Grade.SURPRISING
        yield Doubt(grade, f"{told}, where {expected}. Was another program on the card?", about)


def _pool_doubts(case: Case) -> Iterator[Doubt]:
    pool_mib, expected_mib = case.measurement.kv_cache_mib, case.footprint.kv_cache_mib
    if pool_mib is None or expected_mib is None:
        return
    told, capacity_mib = f"its KV pool is {format_mib(pool_mib)}", case.hardware.capacity_mib
    with_pool = {name: terms for name, terms in case.footprint.terms.items() if _POOL_TERM in terms}
    beside_mib = min(_certain_mib(case, with_pool), default=0) - expected_mib
    if pool_mib and pool_mib + _SUSPECT_SHARE * beside_mib > capacity_mib:
        yield Doubt(Grade.IMPOSSIBLE, f"{told}, more than the weights leave of the card.")
    if abs(pool_mib - expected_mib) > _BUDGET_ERROR_SHARE * capacity_mib:
        is_slip = 0 < pool_mib < expected_mib / _UNIT_SLIP
        grade = Grade.SUSPECT if case.failed else Grade.SURPRISING
        reason = f"{told}, where {format_mib(expected_mib)} are expected."
        advice = "Check its memory utilization, its card and the unit."
        yield Doubt(Grade.IMPOSSIBLE if is_slip else grade, f"{reason} {advice}", "pool")


def _admission_doubts(case: Case) -> Iterator[Doubt]:
    allowed_mib = _BUDGET_ERROR_SHARE * case.hardware.capacity_mib
    for rule in () if case.failed else case.footprint.admissions:
        if rule.need_mib - rule.available_mib > allowed_mib:
            reason = f"it is said to have run, but cannot start. {rule.message}"
            yield Doubt(Grade.SUSPECT, reason, "admission")


def _budget_ratios(case: Case) -> dict[str, float]:
    """A pool can be nothing, so its error counts as a share of half the card, not of itself."""
    pool_mib, expected_mib = case.measurement.kv_cache_mib, case.footprint.kv_cache_mib
    ratios = {"admission": 1.0} if any(_admission_doubts(case)) else {}
    if pool_mib is not None and expected_mib is not None:
        ratios["pool"] = math.exp(2 * (pool_mib - expected_mib) / case.hardware.capacity_mib)
    return ratios


def _is_overruled(doubt: Doubt, verdict: Verdict, verdicts: Sequence[Verdict]) -> bool:
    if verdict.is_impossible:
        return False
    has_failed = verdict.measurement.outcome == "memory_failure"
    witnesses = set()
    for other in filter(lambda other: _agree(verdict, other, doubt.about), verdicts):
        source = other.measurement.source
        counts_singly = doubt.grade is Grade.SURPRISING or source in _MEASURED_HERE
        witnesses.add(store.identify(other.measurement) if counts_singly else source)
        if len(witnesses) == (FAILED_WITNESSES if has_failed else WITNESSES):
            return True
    return False


def _agree(doubted: Verdict, other: Verdict, about: str) -> bool:
    """Whether the other run, of the same framework on the same card, is off in the same way."""
    one, two = doubted.measurement, other.measurement
    is_alike = (one.framework, one.hardware.card.name) == (two.framework, two.hardware.card.name)
    if not is_alike or about not in other.ratios:
        return False
    if "memory_failure" in (one.outcome, two.outcome):
        # Failures give no figure to compare.
        return one.outcome == two.outcome and one.shape == two.shape and bool(other.doubts)
    low, high = sorted((doubted.ratios[about], other.ratios[about]))
    is_off_too = abs(other.ratios[about] - doubted.ratios[about]) <= abs(other.ratios[about] - 1)
    return high <= _AGREEMENT * low and is_off_too
