"""Which of the user's measurements bear on a job, and what they change in its estimate."""

import dataclasses
import logging
from collections.abc import Sequence
from statistics import median

from vramplan.core import Footprint, Hardware, Job, Measurement
from vramplan.core.versions import package_of
from vramplan.predictor.bounds import Bounds
from vramplan.predictor.calibration import BackendFit
from vramplan.predictor.correction import Correction
from vramplan.predictor.estimate import Estimate
from vramplan.predictor.evidence import Case
from vramplan.predictor.screening import Predict, Verdict, screen

logger = logging.getLogger(__name__)

# The newest of the job's own model, and as many of other models: planning has to stay quick.
MOST_MEASUREMENTS = 128
# Beside the framework's own packages.
_LIBRARIES = ("torch", "transformers")


class Lesson:
    """What the measurements say about one model in one framework on one card."""

    def __init__(
        self,
        measured: Sequence[Measurement],
        job: Job,
        hardware: Hardware,
        fit: BackendFit | None,
        prior: Predict,
    ) -> None:
        bearing = [each for each in measured if _bears_on(each, job, hardware)]
        verdicts = screen(_newest(bearing, job), prior)
        believed: list[Case] = []
        self._set_aside: list[Verdict] = []
        for verdict in _on_newest_stack(verdicts, job):
            if verdict.case and not verdict.doubts:
                believed.append(verdict.case)
            elif verdict.case is None or verdict.measurement.shape == job.shape:
                self._set_aside.append(verdict)
        if self._set_aside:
            more = len(self._set_aside) - 1
            rest = f" So are {more} more, which `vramplan learn --list` shows." if more else ""
            logger.warning("%s%s", self._set_aside[-1].message(), rest)
        self._own = [case for case in believed if case.measurement.shape == job.shape]
        others = (case for case in believed if case.measurement.shape != job.shape)
        self._others = [case for case in others if case.failed or _has_figures(case.measurement)]
        self._bounds = Bounds(self._own)
        self._correction = Correction(self._own, self._others, job.tool, fit)

    def apply(self, estimate: Estimate, job: Job, hardware: Hardware, footprint: Footprint) -> None:
        if count := len(self._own) + len(self._others):
            self._correction.apply(estimate, footprint)
            self._correct_kv_cache(estimate, job)
            self._bounds.apply(estimate, job, hardware, footprint)
            estimate.notes.append(f"Corrected by {count} of your measurements.")
        # An unexplained failure teaches nothing, but its setting is not recommended again.
        for verdict in self._set_aside:
            if estimate.seen != "memory_failure" and _went_badly(verdict, hardware, footprint):
                estimate.seen = verdict.measurement.outcome
                estimate.notes.append(f"These settings did not fit before. {verdict.message()}")
                break

    def _correct_kv_cache(self, estimate: Estimate, job: Job) -> None:
        """By this model's error where it was logged, else by half of the other models' usual."""
        if estimate.kv_cache_mib is None:
            return
        own, others = (_kv_errors_mib(cases, job) for cases in (self._own, self._others))
        error_mib = median(own) if own else median(others) / 2 if others else 0
        # Until a pool was seen at this tensor parallelism, a failure at any other counts too.
        failed = _at_its_split(self._own, job) if own else self._own
        error_mib = min([error_mib, *_kv_error_limits_mib(failed)])
        estimate.kv_cache_mib = max(0.0, estimate.kv_cache_mib + error_mib)
        estimate.admissions = tuple(
            dataclasses.replace(rule, available_mib=rule.available_mib + error_mib)
            if rule.is_kv_pool
            else rule
            for rule in estimate.admissions
        )


def lesson_key(job: Job, hardware: Hardware) -> tuple[object, ...]:
    """Everything that `Lesson` reads of the job that it is made for."""
    versions = map(job.given.get, job.tool.releases)
    return (
        job.framework,
        job.kind,
        job.shape,
        *versions,
        hardware.card.name,
        job.tool.variant(job.given),
    )


def _bears_on(measurement: Measurement, job: Job, hardware: Hardware) -> bool:
    """Whether it is of the same terms and card, and of each minor version that the job names."""
    settings, stack = measurement.settings, measurement.stack
    used = {name: settings.get(name) or stack.get(package_of(name)) for name in job.tool.releases}
    versions = ((used[name], job.given.get(name)) for name in used)
    return (
        measurement.framework == job.framework
        and (measurement.kind == job.kind or job.tool.kinds_share_terms)
        and measurement.hardware.card.name == hardware.card.name
        and job.tool.variant(settings) == job.tool.variant(job.given)
        and all(_minor(then) == _minor(now) for then, now in versions if then and now)
    )


def _newest(measurements: Sequence[Measurement], job: Job) -> list[Measurement]:
    """The newest of this model and of the others, oldest first."""
    oldest_first = sorted(measurements, key=lambda each: each.created)
    own = [each for each in oldest_first if each.shape == job.shape]
    others = [each for each in oldest_first if each.shape != job.shape]
    kept = set(map(id, own[-MOST_MEASUREMENTS:] + others[-MOST_MEASUREMENTS:]))
    return [each for each in oldest_first if id(each) in kept]


def _on_newest_stack(verdicts: Sequence[Verdict], job: Job) -> list[Verdict]:
    """After an upgrade, older runs no longer count. Only a believed run shows an upgrade."""
    newest: dict[str, list[str]] = {}
    packages = (*_LIBRARIES, *map(package_of, job.tool.releases))
    current = []
    for verdict in reversed(verdicts):
        stack = verdict.measurement.stack
        used = {name: _minor(stack[name]) for name in packages if name in stack}
        if not verdict.doubts:
            newest = used | newest
        if all(newest.get(name, minor) == minor for name, minor in used.items()):
            current.append(verdict)
    return current[::-1]


def _minor(version: object) -> list[str]:
    return str(version).split(".")[:2]


def _has_figures(measurement: Measurement) -> bool:
    """The bare word that a run fitted is too little to approve another model's by."""
    figures = (measurement.peak_mib, measurement.kv_cache_mib, measurement.counters_mib)
    return any(figures) or bool(measurement.stages)


def _went_badly(verdict: Verdict, hardware: Hardware, footprint: Footprint) -> bool:
    """Whether that run asked exactly this, had as much room, and did worse than was expected."""
    if (case := verdict.case) is None or case.footprint.terms != footprint.terms:
        return False
    if case.failed:
        return case.hardware.capacity_mib >= hardware.capacity_mib
    return (
        case.measurement.outcome == "above_margin"
        and verdict.ratios["peak"] > 1
        and case.hardware.limit_mib >= hardware.limit_mib
    )


def _at_its_split(cases: Sequence[Case], job: Job) -> list[Case]:
    size = job.settings.rollout_tp_size
    return [case for case in cases if case.job.settings.rollout_tp_size == size]


def _kv_errors_mib(cases: Sequence[Case], job: Job) -> list[float]:
    return [
        case.measurement.kv_cache_mib - case.footprint.kv_cache_mib
        for case in _at_its_split(cases, job)
        if case.measurement.kv_cache_mib and case.footprint.kv_cache_mib
    ]


def _kv_error_limits_mib(cases: Sequence[Case]) -> list[float]:
    """A pool that was too small for one request was off by at least what it had to spare."""
    return [
        rule.need_mib - rule.available_mib - rule.error_mib
        for case in cases
        if case.lacked_kv_cache
        for rule in case.footprint.admissions
        if rule.is_kv_pool and rule.need_mib <= rule.available_mib
    ]
