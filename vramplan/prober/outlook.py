"""What the timed trials say of every candidate's time.

The predictor's times are the prior. What the trials differ from them by is a Gaussian process over
the settings, so a surprise at one micro-batch also moves its neighbours.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from vramplan.core import Tuning
from vramplan.prober.speed import Speed

# These are chosen. With them, settings one doubling apart differ by 9% more than predicted.
_SURPRISE = 0.18
_DOUBLINGS_APART = 2.0
_SWITCH_DOUBLINGS = 1.0
_DOUBT_OF_PREDICTED_GAIN = 0.5
_DOUBT_OF_LEVEL = 3.0


class Saving(NamedTuple):
    """Of one candidate against the best, as shares of the best's time."""

    expected: float
    """Counting a slower one as none, since it would not be taken."""
    chance_past_noise: float


class Outlook:
    """`costs` are the predicted times, in any unit; `speeds` are by index, and there is one."""

    def __init__(
        self,
        tunings: Sequence[Tuning],
        names: Sequence[str],
        costs: Sequence[float],
        speeds: Mapping[int, Speed],
    ) -> None:
        self._settings = [[tuned.get(name) for name in names] for tuned in tunings]
        self._timed, self._speeds = list(speeds), speeds
        prior = np.log(costs)
        self._predicted = prior - prior[self._timed[0]]
        surprises = np.log([speeds[i].run_seconds for i in self._timed]) - prior[self._timed]
        self._to_timed = np.array(
            [[self._covariance(i, j) for j in self._timed] for i in range(len(tunings))]
        )
        noise = np.diag([speeds[i].error ** 2 for i in self._timed])
        self._inverse = np.linalg.inv(self._to_timed[self._timed] + noise)
        level = surprises.mean()
        self._log_seconds = prior + level + self._to_timed @ self._inverse @ (surprises - level)

    def run_seconds(self, index: int) -> float:
        return math.exp(self._log_seconds[index])

    def saving(self, index: int, best: int) -> Saving:
        between = self._to_timed[index] - self._to_timed[best]
        variance = self._covariance(index, index) + self._covariance(best, best)
        variance -= 2 * self._covariance(index, best) + between @ self._inverse @ between
        gain = NormalDist(
            self._log_seconds[best] - self._log_seconds[index], math.sqrt(max(variance, 1e-12))
        )
        expected = gain.mean * (1 - gain.cdf(0)) + gain.variance * gain.pdf(0)
        noise = self._speeds.get(best, self._speeds[self._timed[0]]).error * math.sqrt(2)
        return Saving(1 - math.exp(-expected), 1 - gain.cdf(noise))

    def _covariance(self, one: int, other: int) -> float:
        pairs = zip(self._settings[one], self._settings[other], strict=True)
        distance = math.hypot(*(_doublings(*pair) for pair in pairs)) / _DOUBLINGS_APART
        of_gain = _DOUBT_OF_PREDICTED_GAIN**2 * self._predicted[one] * self._predicted[other]
        return float(_DOUBT_OF_LEVEL**2 + _SURPRISE**2 * math.exp(-(distance**2) / 2) + of_gain)


def _doublings(one: Any, other: Any) -> float:
    if all(type(each) in (int, float) and each > 0 for each in (one, other)):
        return math.log2(one / other)
    return 0.0 if one == other else _SWITCH_DOUBLINGS
