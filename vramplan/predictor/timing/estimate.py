"""A step's time with its uncertainty, and the fields of a prediction that follow from it."""

import math
from dataclasses import dataclass

import msgspec

from vramplan.core import Hardware, Job, Prediction
from vramplan.core.cards import links_of
from vramplan.core.step import Step
from vramplan.predictor.calibration import beyond
from vramplan.predictor.estimate import NORMAL_90
from vramplan.predictor.timing.calibration import (
    Scale,
    TimeFit,
    doubt_of_terms,
    step_of,
    traits_of,
)

# Standard deviations of the log of a time. All are chosen: no run lies there, to fit them on.
_UNTIMED_ERROR = 0.3
_CPU_ERROR = 0.6
_UNKNOWN_CARD_ERROR = 0.6
_ERROR_PER_DOUBLING, _MOST_ERROR_BY_DISTANCE = 0.08, 0.3
_OTHER_CARD_DOUBLINGS = 2.5
# A mean length that is not given may be this many times shorter, or longer up to its cap.
_LENGTH_RATIO = 4
_WORTH_A_NOTE = 0.05
_DIGITS = 4


@dataclass(slots=True)
class TimeEstimate:
    """Filled in by the physics and the fit, then corrected by the user's measurements."""

    step: Step
    stages: dict[str, float]
    error: float
    """One standard deviation of the log of the time, at the lengths that were assumed."""
    length_errors: tuple[float, float]
    """The logs of how much shorter, and how much longer, other lengths could make it."""
    doubt: str
    """What makes it less sure than the benchmark's figures, if anything."""
    notes: list[str]

    def added_to(self, prediction: Prediction) -> Prediction:
        seconds, step = sum(self.stages.values()), self.step
        down, up = (math.hypot(NORMAL_90 * self.error, each) for each in self.length_errors)
        return msgspec.structs.replace(
            prediction,
            step_seconds=_rounded(seconds),
            step_seconds_low=_rounded(seconds * math.exp(-down)),
            step_seconds_high=_rounded(seconds * math.exp(up)),
            stage_seconds={stage: _rounded(each) for stage, each in self.stages.items()},
            tokens_per_second=_rounded(step.tokens / seconds) if step.workers else None,
            notes=[*prediction.notes, *filter(None, [self.doubt]), *self.notes],
        )


def estimated(fit: TimeFit, scale: Scale, job: Job, hardware: Hardware) -> TimeEstimate:
    step, card = step_of(job, hardware), hardware.card
    stages, shares = scale.stages(step), scale.shares(step)
    stack = fit.of(job.framework, card)
    error, doubt = _error_beyond_terms(fit, job, hardware, step)
    of_terms = doubt_of_terms(stack, shares, card, is_elsewhere=card.name not in stack.cards)
    length_errors = _length_errors(scale, job, hardware, step, sum(stages.values()))
    notes = list(step.notes)
    if max(length_errors) > _WORTH_A_NOTE:
        lengths = " and ".join(f"{name}={each.tokens:.0f}" for name, each in step.assumed.items())
        notes.append(f"The time is for {lengths}. Set the real ones, and its interval narrows.")
    if hardware.nodes > 1 and not step.workers:
        network_gbit_s = 8 * links_of(card).network_gb_s * hardware.gpus_per_node
        notes.append(f"The time assumes a network of {network_gbit_s:,.0f} Gb/s for each node.")
    return TimeEstimate(step, stages, math.hypot(error, of_terms), length_errors, doubt, notes)


def _error_beyond_terms(
    fit: TimeFit, job: Job, hardware: Hardware, step: Step
) -> tuple[float, str]:
    """What the formulas themselves may miss, and why that is more than among the timed runs."""
    card, own = hardware.card, fit.own(job.framework, hardware.card)
    if not card.has_known_speed:
        return _UNKNOWN_CARD_ERROR, (
            f"The time is a guess: the speed of a {card.name} card is not known. Name one of "
            "the catalog, or measure it with `vramplan probe`."
        )
    if own is None:
        untimed = f"no {job.framework} run on {card.backend} was timed"
        error = _CPU_ERROR if hardware.is_cpu else _UNTIMED_ERROR
        return error, f"The time is from formulas alone: {untimed}. `vramplan probe` measures it."
    distances = beyond(traits_of(job, hardware, step), own.ranges)
    distances |= {} if card.name in own.cards else {"this card": _OTHER_CARD_DOUBLINGS}
    distance = math.hypot(*distances.values())
    of_distance = min(_MOST_ERROR_BY_DISTANCE, _ERROR_PER_DOUBLING * distance)
    doubt = f"The time is extrapolated from runs that differ in: {', '.join(distances)}."
    return math.hypot(own.error or _UNTIMED_ERROR, of_distance), doubt if distances else ""


def _length_errors(
    scale: Scale, job: Job, hardware: Hardware, step: Step, seconds: float
) -> tuple[float, float]:
    def log_ratio(ratio: float) -> float:
        lengths = {
            name: max(1, min(each.cap_tokens, ratio * each.tokens))
            for name, each in step.assumed.items()
        }
        if all(lengths[name] == each.tokens for name, each in step.assumed.items()):
            return 0
        return math.log(scale.seconds(step_of(job.replace(**lengths), hardware)) / seconds)

    return max(0, -log_ratio(1 / _LENGTH_RATIO)), max(0, log_ratio(_LENGTH_RATIO))


def _rounded(figure: float) -> float:
    return float(f"{figure:.{_DIGITS}g}")
