"""What measurements of the same model prove outright.

A setting that asks at least as much as a measured one in every stage peaks at least as high, and
one that asks no more peaks no higher. The measured setting itself is both.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from vramplan.core import Footprint, Hardware, Job
from vramplan.predictor.estimate import Estimate
from vramplan.predictor.evidence import Case

REPEAT_ERROR = 0.005
"""One standard deviation between two runs of one setting, as a share of the peak."""
# An admission rule with this much to spare did not decide a run.
_AMPLE_MIB = 1024


class _Known(NamedTuple):
    case: Case
    load: tuple[int, ...]
    low_mib: float
    high_mib: float
    """Both without what other processes held."""


class Bounds:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._known: dict[tuple[object, ...], list[_Known]] = {}
        for case in cases:
            occupied_mib = case.hardware.occupied_mib
            low_mib, high_mib = (0, float("inf")) if case.may_be_refusal else case.peak_bounds_mib()
            load = _load(case.footprint, case.hardware)
            known = _Known(case, load, low_mib - occupied_mib, high_mib - occupied_mib)
            layout = _layout(case.job, case.hardware, case.footprint)
            self._known.setdefault(layout, []).append(known)

    def apply(self, estimate: Estimate, job: Job, hardware: Hardware, footprint: Footprint) -> None:
        load = _load(footprint, hardware)
        comparable = self._known.get(_layout(job, hardware, footprint), [])
        lighter = [
            each
            for each in comparable
            if all(map(operator.eq if each.case.lacked_kv_cache else operator.le, each.load, load))
        ]
        heavier = [each for each in comparable if all(map(operator.ge, each.load, load))]
        occupied_mib = hardware.occupied_mib
        low_mib = occupied_mib + max((each.low_mib for each in lighter), default=0)
        high_mib = occupied_mib + min((each.high_mib for each in heavier), default=float("inf"))
        # Where runs disagree, the worse one counts.
        _clamp(estimate, low_mib, max(low_mib, high_mib))

        room_mib = hardware.capacity_mib - occupied_mib
        if any(each.case.failed and _room_mib(each) >= room_mib for each in lighter):
            estimate.seen = "memory_failure"
        elif any(not each.case.failed and _room_mib(each) <= room_mib for each in heavier):
            estimate.admissions = ()
            if low_mib > hardware.limit_mib or low_mib == hardware.limit_mib < high_mib:
                estimate.seen = "above_margin"
        keeps_margin = max(low_mib, high_mib) <= hardware.limit_mib
        if keeps_margin and not estimate.seen and not estimate.admissions:
            estimate.seen = "within_margin"
        if any(each.load == load for each in lighter):
            estimate.basis, estimate.possible_mib = "measured", {}


def _clamp(estimate: Estimate, low_mib: float, high_mib: float) -> None:
    stages = estimate.stages()
    highest = max(stages, key=stages.__getitem__)
    for stage, mib in stages.items():
        clamped_mib = min(max(mib, low_mib if stage == highest else 0), high_mib)
        if clamped_mib != mib:
            estimate.shift(stage, clamped_mib - mib)
        # The interval ends about where the measurement says that the peak must.
        allowed_mib = REPEAT_ERROR * clamped_mib + (high_mib - clamped_mib) / 3
        estimate.deviations_mib[stage] = min(estimate.deviations_mib[stage], allowed_mib)


def _layout(job: Job, hardware: Hardware, footprint: Footprint) -> tuple[object, ...]:
    """Loads compare only where they list the same things."""
    return job.kind, hardware.gpu_count, *footprint.terms, len(footprint.admissions)


def _load(footprint: Footprint, hardware: Hardware) -> tuple[int, ...]:
    """Each stage's size, and how tight each admission rule is."""
    stages = (sum(terms.values()) - hardware.occupied_mib for terms in footprint.terms.values())
    rules = (max(rule.need_mib - rule.available_mib, -_AMPLE_MIB) for rule in footprint.admissions)
    return tuple(round(mib * 1024) for mib in (*stages, *rules))


def _room_mib(known: _Known) -> float:
    return known.case.hardware.capacity_mib - known.case.hardware.occupied_mib
