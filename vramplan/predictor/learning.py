"""Which of the user's measurements bear on a job, and what they change in its estimate."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from statistics import median

from vramplan.core import Footprint, Hardware, Job, Measurement, VramplanError
from vramplan.core.versions import package_of
from vramplan.predictor.bounds import Bounds
from vramplan.predictor.calibration import BackendFit
from vramplan.predictor.correction import Correction
from vramplan.predictor.estimate import Estimate
from vramplan.predictor.evidence import Case

logger = logging.getLogger(__name__)

# The newest of the job's own model, and as many of other models: planning has to stay quick.
MOST_MEASUREMENTS = 128
# Beside the framework's own packages.
_LIBRARIES = ("torch", "transformers")


class Lesson:
    """What the measurements say about one model in one framework on one card."""

    def __init__(
        self, measured: Sequence[Measurement], job: Job, hardware: Hardware, fit: BackendFit | None
    ) -> None:
        bearing = [each for each in measured if _bears_on(each, job, hardware)]
        related = _on_newest_stack(bearing, job)
        own = [each for each in related if each.shape == job.shape]
        others = [each for each in related if each.shape != job.shape]
        self._own = list(_cases(own[-MOST_MEASUREMENTS:]))
        self._others = list(_cases(others[-MOST_MEASUREMENTS:]))
        self._bounds = Bounds(self._own)
        self._correction = Correction(self._own, self._others, job.tool, fit)

    def apply(self, estimate: Estimate, job: Job, hardware: Hardware, footprint: Footprint) -> None:
        if count := len(self._own) + len(self._others):
            self._correction.apply(estimate, footprint)
            self._correct_kv_cache(estimate, job)
            self._bounds.apply(estimate, job, hardware, footprint)
            estimate.notes.append(f"Corrected by {count} of your measurements.")

    def _correct_kv_cache(self, estimate: Estimate, job: Job) -> None:
        """By this model's error where it was logged, else by half of the other models' usual."""
        if estimate.kv_cache_mib is None:
            return
        own, others = (_kv_errors_mib(cases, job) for cases in (self._own, self._others))
        error_mib = median(own) if own else median(others) / 2 if others else 0
        error_mib = min([error_mib, *_kv_error_limits_mib(self._own, job)])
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
    return job.framework, job.kind, job.shape, *versions, hardware.card.name


def _bears_on(measurement: Measurement, job: Job, hardware: Hardware) -> bool:
    """Whether it is of the same terms and card, and of each minor version that the job names."""
    settings, stack = measurement.settings, measurement.stack
    used = {name: settings.get(name) or stack.get(package_of(name)) for name in job.tool.releases}
    versions = ((used[name], job.given.get(name)) for name in used)
    return (
        measurement.framework == job.framework
        and (measurement.kind == job.kind or job.tool.kinds_share_terms)
        and measurement.hardware.card.name == hardware.card.name
        and all(_minor(then) == _minor(now) for then, now in versions if then and now)
    )


def _on_newest_stack(measurements: Sequence[Measurement], job: Job) -> list[Measurement]:
    """Those of the newest software, oldest first: after an upgrade the others no longer count."""
    oldest_first = sorted(measurements, key=lambda each: each.created)
    newest = {
        package: _minor(each.stack[package])
        for each in oldest_first
        for package in (*_LIBRARIES, *map(package_of, job.tool.releases))
        if package in each.stack
    }
    return [
        each
        for each in oldest_first
        if all(_minor(each.stack[name]) == newest[name] for name in newest if name in each.stack)
    ]


def _minor(version: object) -> list[str]:
    return str(version).split(".")[:2]


def _cases(measurements: Sequence[Measurement]) -> Iterator[Case]:
    for measurement in measurements:
        try:
            yield Case.of(measurement)
        except VramplanError as error:
            logger.warning("A measurement of %s is left out: %s", measurement.model, error)


def _kv_errors_mib(cases: Sequence[Case], job: Job) -> list[float]:
    return [
        case.measurement.kv_cache_mib - case.footprint.kv_cache_mib
        for case in cases
        if case.measurement.kv_cache_mib
        and case.footprint.kv_cache_mib
        and case.job.settings.rollout_tp_size == job.settings.rollout_tp_size
    ]


def _kv_error_limits_mib(cases: Sequence[Case], job: Job) -> list[float]:
    """A pool that was too small for one request was off by at least what it had to spare."""
    return [
        rule.need_mib - rule.available_mib - rule.error_mib
        for case in cases
        if case.lacked_kv_cache
        and case.job.settings.rollout_tp_size == job.settings.rollout_tp_size
        for rule in case.footprint.admissions
        if rule.is_kv_pool and rule.need_mib <= rule.available_mib
    ]
