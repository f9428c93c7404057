"""What the user's timed runs change in a predicted time.

Each gives a ratio of measured to predicted time. A setting that was run takes its own runs', the
job's other settings the median of those, and another job the median over the jobs that were run.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from vramplan.core import DECLARATIONS, Hardware, Job, Measurement, VramplanError
from vramplan.core.step import AssumedLength, Step
from vramplan.predictor.timing.calibration import Scale, step_of
from vramplan.predictor.timing.estimate import TimeEstimate

# The newest of the job's own model, and as many of other models: planning has to stay quick.
_MOST_MEASUREMENTS = 64
# Chosen standard deviations of the log of a time: of the same setting, job, and card.
_REPEAT_ERROR, _SETTING_ERROR, _JOB_ERROR = 0.06, 0.12, 0.25
_ERROR_PER_DOUBLING = 0.1
_TUNABLES = tuple(name for name, declared in DECLARATIONS.items() if declared.tunable)


class _Timed(NamedTuple):
    predicted_seconds: float
    """By the fit, on one worker."""
    token_seconds: float
    """The same for one token on one device, which tells a small step from a full one."""
    tuning: tuple[object, ...]
    assumed: Mapping[str, AssumedLength]
    """Where its lengths are unknown. Its ratio then holds them too, and suits no other job."""
    log_ratio: float


class _Scaling(NamedTuple):
    log_factor: float = 0
    error: float | None = None
    doubt: str | None = None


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
        timed = ((each, _timed(each, scale)) for each in others[-_MOST_MEASUREMENTS:])
        self._of_other_jobs = _medians(
            ((each.kind, each.shape), run) for each, run in timed if run and not run.assumed
        )

    def factor(self, job: Job, hardware: Hardware, step: Step, seconds: float) -> float:
        """On a step that the fit gives so many seconds."""
        return math.exp(self._scaling(job, hardware, step, seconds).log_factor)

    def apply(self, estimate: TimeEstimate, job: Job, hardware: Hardware) -> None:
        scaling = self._scaling(job, hardware, estimate.step, sum(estimate.stages.values()))
        factor = math.exp(scaling.log_factor)
        estimate.stages = {stage: factor * each for stage, each in estimate.stages.items()}
        estimate.error = scaling.error or estimate.error
        estimate.doubt = scaling.doubt or estimate.doubt

    def _scaling(self, job: Job, hardware: Hardware, step: Step, seconds: float) -> _Scaling:
        own = [each for each in self._own if not each.assumed or each.assumed == step.assumed]
        on_one = seconds * (step.workers or 1)
        alike = [each for each in own if math.isclose(each.predicted_seconds, on_one)]
        tuning = _tuning(job, hardware) if alike else ()
        if ratios := [each.log_ratio for each in alike if each.tuning == tuning]:
            doubt = "The time is as you measured it with these settings."
            return _Scaling(median(ratios), math.hypot(_REPEAT_ERROR, _spread(ratios)), doubt)
        if own:
            return _by_other_settings(own, hardware, step, seconds)
        if ratios := self._of_other_jobs:
            doubt = "The time is scaled by your runs of other jobs on this card."
            return _Scaling(median(ratios), math.hypot(_JOB_ERROR, _spread(ratios)), doubt)
        return _Scaling()


def _by_other_settings(
    own: Sequence[_Timed], hardware: Hardware, step: Step, seconds: float
) -> _Scaling:
    """On a GPU, a trial's small step is mostly overhead, and says less of a full one."""
    ratios = _medians(((each.predicted_seconds, each.tuning), each) for each in own)
    token_seconds = seconds * hardware.gpu_count / step.tokens
    doublings = min(abs(math.log2(token_seconds / each.token_seconds)) for each in own)
    is_one_regime = hardware.is_cpu or step.workers
    weight = 1 if is_one_regime else 1 / max(1, (1 + doublings) / 2)
    errors = (_ERROR_PER_DOUBLING * doublings, _spread(ratios), (1 - weight) * median(ratios))
    doubt = f"The time is scaled by {len(own)} of your runs of this model, with other settings."
    return _Scaling(weight * median(ratios), math.hypot(_SETTING_ERROR, *errors), doubt)


def _medians(runs: Iterable[tuple[Hashable, _Timed]]) -> list[float]:
    """One ratio for each key, so that what was run often does not outvote the rest."""
    by_key = defaultdict(list)
    for key, run in runs:
        by_key[key].append(run.log_ratio)
    return list(map(median, by_key.values()))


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
    return _Timed(
        predicted_seconds=predicted * (step.workers or 1),
        token_seconds=predicted * hardware.gpu_count / step.tokens,
        tuning=_tuning(job, hardware),
        # A trial makes its own rows, and tokens a second hardly depend on their length.
        assumed={} if measurement.source == "probe" or step.workers else step.assumed,
        log_ratio=math.log(measured / predicted),
    )


def _tuning(job: Job, hardware: Hardware) -> tuple[object, ...]:
    settings = job.unless_given(job.tool.card_defaults(job, hardware)).settings
    return tuple(getattr(settings, name) for name in _TUNABLES)


def _spread(log_ratios: Sequence[float]) -> float:
    """About a standard deviation, which one wild run does not decide."""
    middle = median(log_ratios)
    return 1.5 * median(abs(each - middle) for each in log_ratios)
