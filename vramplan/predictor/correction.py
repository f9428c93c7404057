"""Learning a change to each term's coefficient from a few measurements: a Kalman filter.

The unknowns are one change for each named term, one offset for each stage and one for all stages.
Other models' runs come first, and count as noisy. Then the doubt about this model's own ways is
added, and its runs follow. So an error is blamed on the terms that are large and least known, and
carries over to other settings as far as they hold those terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from vramplan.core.footprint import Footprint
from vramplan.predictor.bounds import REPEAT_ERROR
from vramplan.predictor.calibration import BackendFit
from vramplan.predictor.estimate import Estimate
from vramplan.predictor.evidence import Case, Reading

Array = NDArray[np.float64]

_NORMAL = NormalDist()
# The share of a term's deviation by which models differ from one another on one stack.
_BETWEEN_MODELS = 0.4
# An offset's deviation, as a share of the smallest stage; an unexplained error of a whole run.
_OFFSET_ERROR = 0.05
_STAGE_READING_ERROR = 0.03
# A reading further off than this many deviations shows that the deviations were too small.
_SURPRISE = 2.0
_KNOWN_EXACTLY = frozenset({"other_processes", "driver_reserve"})


class Correction:
    def __init__(self, own: Sequence[Case], others: Sequence[Case], fit: BackendFit | None) -> None:
        self._fit = fit
        footprints = [case.footprint for case in (*others, *own)]
        stages = {stage: None for each in footprints for stage in each.terms}
        names = {n: None for each in footprints for terms in each.terms.values() for n in terms}
        self._term_index = {name: position for position, name in enumerate(names)}
        self._stage_index = {stage: len(names) + position for position, stage in enumerate(stages)}
        self._changes = np.zeros(len(names) + len(stages) + 1)
        self._has_learned = False
        if not footprints:
            return
        self._relative_error = footprints[-1].relative_error
        smallest_mib = min(sum(terms.values()) for terms in footprints[-1].terms.values())
        offset_mib = min(_OFFSET_ERROR, self._relative_error) * smallest_mib
        deviations = np.array([*map(self._deviation, names), *[offset_mib] * (len(stages) + 1)])
        self._covariance = np.diag(deviations**2)
        between_models = _BETWEEN_MODELS * deviations
        self._learn(others, between_models)
        self._covariance += np.diag(between_models**2)
        self._learn(own, np.zeros_like(deviations))
        # No term may shrink as it grows.
        lowest = [-self._coefficient(name) for name in names]
        self._changes[: len(names)] = np.maximum(self._changes[: len(names)], lowest)

    def apply(self, estimate: Estimate, footprint: Footprint) -> None:
        if not self._has_learned:
            return
        features = self._features(footprint.terms)
        changes_mib = (features @ self._changes).tolist()
        variances = ((features @ self._covariance) * features).sum(axis=1).tolist()
        before = estimate.stages()
        for stage, change_mib, variance in zip(before, changes_mib, variances, strict=True):
            estimate.shift(stage, max(change_mib, -before[stage]))
            terms = footprint.terms[stage].items()
            unseen = (self._deviation(n) * mib for n, mib in terms if n not in self._term_index)
            repeat_mib = REPEAT_ERROR * (before[stage] + change_mib)
            learned_mib = math.sqrt(max(0.0, variance))
            estimate.deviations_mib[stage] = math.hypot(learned_mib, repeat_mib, *unseen)

    def _learn(self, cases: Iterable[Case], between_models: Array) -> None:
        for case in cases:
            # A stage's reading is the less exact: it inherits memory from the stage before.
            for reading in case.stage_readings():
                self._read(reading, _STAGE_READING_ERROR, between_models)
            if peak := case.peak_reading():
                self._read(peak, REPEAT_ERROR, between_models)

    def _read(self, reading: Reading, error: float, between_models: Array) -> None:
        """Lower every stage that is above the reading; if none reaches it, raise the likeliest."""
        features = self._features(reading.candidates)
        prior_mib = np.array([self._prior_mib(*each) for each in reading.candidates.items()])
        noises = (error * reading.low_mib) ** 2 + (features**2) @ between_models**2
        low_mib, high_mib = reading.low_mib - prior_mib, reading.high_mib - prior_mib
        is_exact = reading.low_mib == reading.high_mib
        shifts_mib = features @ self._changes
        too_high = [
            row for row in np.argsort(high_mib - shifts_mib) if shifts_mib[row] > high_mib[row]
        ]
        for row in too_high:
            if features[row] @ self._changes > high_mib[row]:
                self._update(-features[row], -high_mib[row], noises[row], is_exact)
        if not too_high and reading.low_mib > 0:
            variances = ((features @ self._covariance) * features).sum(axis=1) + noises
            row = np.argmin((low_mib - shifts_mib) / np.sqrt(variances))
            self._update(features[row], low_mib[row], noises[row], is_exact)

    def _update(self, features: Array, bound_mib: float, noise: float, is_exact: bool) -> None:
        """Condition on `features @ changes` being `bound_mib`, or being at least that."""
        gap_mib = bound_mib - features @ self._changes
        direction = self._covariance @ features
        explained = features @ direction
        missing = (gap_mib / _SURPRISE) ** 2 - explained - noise
        if gap_mib > 0 and missing > 0:
            # Widen along the terms involved, leaving what they do not touch as sure as it was.
            self._covariance += np.outer(direction, direction) * missing / explained**2
            direction = self._covariance @ features
        variance = features @ direction + noise
        distance = gap_mib / math.sqrt(variance)
        if is_exact:
            pull, narrowing = distance, 1.0
        else:
            # The mean and variance of a normal that is cut off below the bound.
            pull = _NORMAL.pdf(distance) / (1 - _NORMAL.cdf(distance))
            narrowing = pull * (pull - distance)
        self._changes += direction * pull / math.sqrt(variance)
        self._covariance -= np.outer(direction, direction) * narrowing / variance
        self._has_learned = True

    def _features(self, stages: Mapping[str, Mapping[str, float]]) -> Array:
        features = np.zeros((len(stages), len(self._changes)))
        features[:, -1] = 1
        for row, (stage, terms) in zip(features, stages.items(), strict=True):
            known = [name for name in terms if name in self._term_index]
            row[[self._term_index[name] for name in known]] = [terms[name] for name in known]
            if stage in self._stage_index:
                row[self._stage_index[stage]] = 1
        return features

    def _prior_mib(self, stage: str, terms: Mapping[str, float]) -> float:
        residual_mib = self._fit.residuals_mib.get(stage, 0) if self._fit else 0
        return residual_mib + sum(self._coefficient(name) * mib for name, mib in terms.items())

    def _coefficient(self, name: str) -> float:
        return self._fit.coefficients[name] if self._fit else 1.0

    def _deviation(self, name: str) -> float:
        if self._fit:
            return self._fit.deviations[name]
        # Several terms share a formula's stated error, so each is allowed more than that.
        return 0.0 if name in _KNOWN_EXACTLY else 1.5 * self._relative_error
