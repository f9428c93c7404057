"""What a measurement says about a footprint: bounds on the highest of some sums of terms."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import UNSET

from vramplan.core import Hardware, Job, Measurement
from vramplan.core.carriage import with_margin
from vramplan.core.footprint import Footprint, Stages
from vramplan.memory.terms import GIVEN_BACK, needed
from vramplan.predictor.estimate import counted, footprint, p_admitted

# This close to a GPU's capacity the allocator gives cache back, so a reading understates demand.
_SATURATED_SHARE = 0.997
# Large cached blocks go sooner: the request that found no room was a large one.
_SATURATED_SHARE_WITH_CACHE = 0.95
_SURELY_ADMITTED = 0.9


class Bracket(NamedTuple):
    """A reading: the highest of `candidates` (stage to terms) lies between the bounds."""

    candidates: Stages
    low_mib: float
    high_mib: float


class Case(NamedTuple):
    """A measurement beside the physics of its job."""

    measurement: Measurement
    job: Job
    hardware: Hardware
    footprint: Footprint

    @classmethod
    def of(cls, measurement: Measurement) -> Case:
        job = measurement.job()
        hardware = with_margin(job, measurement.hardware.build())
        return cls(measurement, job, hardware, footprint(job, hardware))

    @property
    def failed(self) -> bool:
        return self.measurement.outcome == "memory_failure"

    @property
    def lacked_kv_cache(self) -> bool:
        """vLLM said that its pool was too small: the one failure that more memory use cures."""
        return self.failed and self.measurement.kv_cache_mib == 0

    @property
    def may_be_refusal(self) -> bool:
        """Whether an admission rule may have stopped it: then it says nothing about its peak."""
        rules = self.footprint.admissions
        is_doubtful = any(p_admitted(rule) < _SURELY_ADMITTED for rule in rules)
        return self.lacked_kv_cache or (self.failed and is_doubtful)

    def peak_bounds_mib(self) -> tuple[float, float]:
        """What the peak lies between. A failure only shows a demand above the capacity."""
        measurement, hardware = self.measurement, self.hardware
        if self.failed:
            return max(hardware.capacity_mib, measurement.peak_mib or 0), math.inf
        if measurement.peak_mib is not None:
            return measurement.peak_mib, measurement.peak_mib
        if measurement.outcome == "above_margin":
            return hardware.limit_mib, hardware.capacity_mib
        # A log shows that the engine started or the trainer finished, not how close it came.
        is_log = measurement.kv_cache_mib is not None or measurement.counters_mib is not UNSET
        return 0, hardware.capacity_mib if is_log else hardware.limit_mib

    def peak_reading(self) -> Bracket | None:
        if self.may_be_refusal:
            return None
        candidates = self.footprint.terms
        if self.failed and self.measurement.failure_stage:
            candidates = self._seen_during(self.measurement.failure_stage) or candidates
        low_mib, high_mib = self.peak_bounds_mib()
        # Failing and finishing depend on what a run needs, not on what it would have cached.
        if (
            self.failed or (not low_mib and high_mib > self.hardware.limit_mib)
        ) and self._has_cache:
            candidates = {stage: needed(terms) for stage, terms in candidates.items()}
        return self._reading(candidates, low_mib, high_mib)

    def counter_readings(self) -> dict[str, Bracket]:
        """One for each of torch's counters that was logged. A failed run's are lower bounds."""
        readings, stages = {}, self.footprint.terms
        for counter, mib in (self.measurement.counters_mib or {}).items():
            candidates = {at: counted(stages[at], self.job.tool, counter) for at in stages}
            outside_mib = self.hardware.card.total_mib - self.hardware.card.usable_mib
            is_lower = self.failed or (counter == "reserved" and self._is_full(mib + outside_mib))
            readings[counter] = Bracket(candidates, mib, math.inf if is_lower else mib)
        return readings

    def stage_readings(self) -> Iterator[Bracket]:
        """One for each measured stage. Those of a failed run are lower bounds."""
        if self.may_be_refusal:
            return
        for stage, mib in self.measurement.stages.items():
            if candidates := self._seen_during(stage):
                yield self._reading(candidates, mib, math.inf if self.failed else mib)

    def _reading(self, candidates: Stages, low_mib: float, high_mib: float) -> Bracket:
        return Bracket(candidates, low_mib, math.inf if self._is_full(low_mib) else high_mib)

    def _is_full(self, level_mib: float) -> bool:
        share = _SATURATED_SHARE_WITH_CACHE if self._has_cache else _SATURATED_SHARE
        return level_mib > share * self.hardware.capacity_mib

    @property
    def _has_cache(self) -> bool:
        stages = self.footprint.terms.values()
        return not self.hardware.is_cpu and any(GIVEN_BACK.keys() & terms for terms in stages)

    def _seen_during(self, role: str) -> Stages:
        return self.job.tool.seen_during(role, self.job, self.hardware, self.footprint.terms)
