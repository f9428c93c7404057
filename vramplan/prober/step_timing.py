"""A job's speed from the short steps that a trial timed inside its Trainer."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from vramplan.core import Hardware
from vramplan.launch.command import Timing
from vramplan.prober import speed
from vramplan.prober.speed import Sample, Speed

Report = Mapping[str, Any]
"""What `steering.trial` sends: the `timed` steps with their passes, and the `reference`'s."""

_GOOD_ENOUGH_ERROR = 1.1 * speed.LEAST_ERROR
_LEAST_SHARE_OF_TIME = 0.25


def is_enough(report: Report, timing: Timing, start_up_seconds: float) -> bool:
    """Timing ends once the rate is known well, or has had its share of the trial."""
    samples, most_seconds = _whole_steps(report, timing), speed.timing_seconds(start_up_seconds)
    spent_seconds = sum(step["seconds"] for step in report["timed"])
    if report["is_last"] or not samples:
        return bool(report["is_last"])
    if len(samples) < speed.LEAST_SAMPLES:
        return bool(spent_seconds >= 2 * most_seconds)
    is_known = speed.rate_error(samples) <= _GOOD_ENOUGH_ERROR
    return bool(spent_seconds >= (_LEAST_SHARE_OF_TIME if is_known else 1) * most_seconds)


def speed_of(report: Report, timing: Timing, hardware: Hardware) -> tuple[Speed, float] | None:
    """The speed, and the seconds of one of the job's steps."""
    if not (samples := _whole_steps(report, timing)):
        return None
    if _counts_tokens(report):
        token_seconds = 1 / speed.rate(samples)
        reference = [each for each in report["reference"] if each[1]]
        token_seconds += 1 / speed.rate(reference) if reference else 0
        step_seconds = timing.step_tokens / hardware.gpu_count * token_seconds
    else:
        step_seconds = fmean(seconds for seconds, _ in samples) / timing.cycle_steps
    run_seconds = timing.job.settings.total_training_steps * step_seconds
    measured = Speed(timing.step_tokens / step_seconds, run_seconds, speed.rate_error(samples))
    return measured, step_seconds


def _whole_steps(report: Report, timing: Timing) -> list[Sample]:
    """Each timed step, or each round of generation, as long as the job's own would have been."""
    counts, size = _counts_tokens(report), timing.cycle_steps
    steps = [_with_all_passes(step, timing.passes) for step in report["timed"]]
    cycles = [steps[at : at + size] for at in range(0, len(steps) - size + 1, size)]
    return [(sum(s for s, _ in each), sum(t for _, t in each) if counts else 1) for each in cycles]


def _with_all_passes(step: Report, passes: int) -> Sample:
    """The missing passes are like all but the last, which also reduces the gradients."""
    made: Sequence[Sample] = step["passes"]
    usual, missing = made[:-1] or made or [(0, 0)], max(0, passes - len(made))
    seconds = step["seconds"] + missing * fmean(seconds for seconds, _ in usual)
    return seconds, sum(tokens for _, tokens in made) + missing * fmean(t for _, t in usual)


def _counts_tokens(report: Report) -> bool:
    """A trainer that generates its own rows shows none in the batch that it is handed."""
    return all(any(tokens for _, tokens in step["passes"]) for step in report["timed"])
