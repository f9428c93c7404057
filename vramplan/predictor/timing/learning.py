"""What the user's timed runs change in a predicted time.

Each gives a ratio of measured to predicted time. A setting that was run takes its own runs', the
job's other settings the median of those, and another job the median over the jobs that were run.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from vramplan.core import DECLARATIONS, Hardware, Job, Measurement, VramplanError
from vramplan.core.step import Step
from vramplan.predictor.timing.calibration import Scale, step_of
from vramplan.predictor.timing.estimate import TimeEstimate

# The newest of the job's own model, and as many of other models: planning has to stay quick.
_MOST_MEASUREMENTS = 64
# Chosen standard deviations of the log of a time: of the same setting, job, and card.
_REPEAT_ERROR, _SETTING_ERROR, _JOB_ERROR = 0.06, 0.12, 0.25
_ERROR_PER_DOUBLING = 0.06
_TUNABLES = tuple(name for name, declared in DECLARATIONS.items() if declared.tunable)


class _Timed(NamedTuple):
    predicted_seconds: float
    """By the fit, on one worker."""
    tuning: tuple[object, ...]
    log_ratio: float


class TimeLesson:
    """What the measurements say of one kind of job and model, in one framework, on one card."""

    def __init__(
        self, measured: Iterable[Measurement], job: Job, hardware: Hardware, scale: Scale
    ) -> None:
        bearing = [each for each in measured if _bears_on(each, job, hardware)]
        bearing.sort(key=lambda each: each.created)
        own, others = list[Measurement](), list[Measurement]()
        for each in bearing:
            (own if (each.kind, each.shape) == (job.kind, job.shape) else others).append(each)
        self._own = list(filter(None, (_timed(each, scale) for each in own[-_MOST_MEASUREMENTS:])))
        by_job = defaultdict(list)
        for each in others[-_MOST_MEASUREMENTS:]:
            if timed := _timed(each, scale):
                by_job[each.kind, each.shape].append(timed.log_ratio)
        self._of_other_jobs = list(map(median, by_job.values()))
        by_setting = defaultdict(list)
        for timed in self._own:
            by_setting[timed.predicted_seconds, timed.tuning].append(timed.log_ratio)
        self._of_settings = list(map(median, by_setting.values()))

    def factor(self, job: Job, hardware: Hardware, step: Step, seconds: float) -> float:
        """On a step that the fit gives so many seconds."""
        ratios = self._of_repeats(job, hardware, step, seconds) or self._of_settings
        return math.exp(median(ratios or self._of_other_jobs or [0]))

    def apply(self, estimate: TimeEstimate, job: Job, hardware: Hardware) -> None:
        step, seconds = estimate.step, sum(estimate.stages.values())
        if ratios := self._of_repeats(job, hardware, step, seconds):
            estimate.error = math.hypot(_REPEAT_ERROR, _spread(ratios))
            estimate.doubt = "The time is as you measured it with these settings."
        elif ratios := self._of_settings:
            on_one = seconds * (step.workers or 1)
            nearest = min(abs(math.log2(on_one / each.predicted_seconds)) for each in self._own)
            error = min(estimate.error, math.hypot(_SETTING_ERROR, _ERROR_PER_DOUBLING * nearest))
            estimate.error = math.hypot(error, _spread(ratios))
            estimate.doubt = f"The time is scaled by {len(self._own)} of your runs of this model."
        elif ratios := self._of_other_jobs:
            estimate.error = math.hypot(_JOB_ERROR, _spread(ratios))
            estimate.notes.append("The time is scaled by your runs of other jobs on this card.")
        factor = self.factor(job, hardware, step, seconds)
        estimate.stages = {stage: factor * each for stage, each in estimate.stages.items()}

    def _of_repeats(self, job: Job, hardware: Hardware, step: Step, seconds: float) -> list[float]:
        """Those of runs with the same work and the same tuning."""
        on_one = seconds * (step.workers or 1)
        alike = [each for each in self._own if math.isclose(each.predicted_seconds, on_one)]
        tuning = _tuning(job, hardware) if alike else ()
        return [each.log_ratio for each in alike if each.tuning == tuning]


def measured_seconds(measurement: Measurement, step: Step) -> float | None:
    """Of its step, where the run finished and gave a speed that can be one."""
    rate, seconds = measurement.tokens_per_second, measurement.step_seconds
    if step.workers and rate:
        seconds = step.tokens / step.workers / rate
    has_finished = measurement.outcome != "memory_failure"
    return seconds if has_finished and seconds and 0 < seconds < math.inf else None


def _bears_on(measurement: Measurement, job: Job, hardware: Hardware) -> bool:
    """A machine's CPU has the same name whatever its share of the cores."""
    return (
        bool(measurement.step_seconds or measurement.tokens_per_second)
        and measurement.framework == job.framework
        and measurement.hardware.card.name == hardware.card.name
        and job.tool.variant(measurement.settings) == job.tool.variant(job.given)
    )


def _timed(measurement: Measurement, scale: Scale) -> _Timed | None:
    try:
        job, hardware = measurement.timed_job(), measurement.hardware.build()
        step = step_of(job, hardware)
    except VramplanError:  # Learning the memory reports such a row.
        return None
    predicted, measured = scale.seconds(step), measured_seconds(measurement, step)
    if measured is None:
        return None
    on_one = predicted * (step.workers or 1)
    return _Timed(on_one, _tuning(job, hardware), math.log(measured / predicted))


def _tuning(job: Job, hardware: Hardware) -> tuple[object, ...]:
    settings = job.unless_given(job.tool.card_defaults(job, hardware)).settings
    return tuple(getattr(settings, name) for name in _TUNABLES)


def _spread(log_ratios: Sequence[float]) -> float:
    """About a standard deviation, which one wild run does not decide."""
    middle = median(log_ratios)
    return 1.5 * median(abs(each - middle) for each in log_ratios)
