"""A trial's steady speed, with its error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev

LEAST_ERROR = 0.02
"""What two launches of one setting differ by, however long each is timed. Chosen."""
ONE_STEP_ERROR = 0.08
"""Of a single step: what RLVRAMBench's seeds differ by."""
LEAST_SAMPLES = 3
_SHORTEST_TIMING_SECONDS = 2.0
_TIMING_SHARE_OF_START_UP = 0.5

Sample = tuple[float, float]
"""Seconds, and the tokens done in them."""


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float | None
    run_seconds: float
    """What the whole job would take, which is what trials are compared by."""
    error: float
    """One standard deviation, as a share."""


def timing_seconds(start_up_seconds: float) -> float:
    """How long a trial is timed. The more a launch costs, the more a second one is worth saving."""
    return max(_SHORTEST_TIMING_SECONDS, _TIMING_SHARE_OF_START_UP * start_up_seconds)


def rate(samples: Sequence[Sample]) -> float:
    """Tokens a second."""
    return sum(tokens for _, tokens in samples) / sum(seconds for seconds, _ in samples)


def rate_error(samples: Sequence[Sample]) -> float:
    """The standard error of that ratio, as a share of it, with the difference between launches."""
    if len(samples) < LEAST_SAMPLES:
        return ONE_STEP_ERROR
    speed, total_tokens = rate(samples), sum(tokens for _, tokens in samples)
    scatter = stdev(tokens - speed * seconds for seconds, tokens in samples)
    return math.hypot(LEAST_ERROR, scatter * math.sqrt(len(samples)) / total_tokens)
