"""Learning a change to each term's coefficient from a few measurements: a Kalman filter.

The unknowns are one change for each named term, one offset for each stage and one for all stages.
Other models' runs come first, and count as noisy. Then the doubt about this model's own ways is
added, and its runs follow. So an error is blamed on the terms that are large and least known, and
carries over to other settings as far as they hold those terms.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from vramplan.core import Footprint
from vramplan.core.framework import Framework
from vramplan.memory.terms import needed
from vramplan.predictor.bounds import REPEAT_ERROR
from vramplan.predictor.calibration import KNOWN_EXACTLY, BackendFit, prior_of
from vramplan.predictor.estimate import Estimate
from vramplan.predictor.evidence import Bracket, Case

Array = NDArray[np.float64]

_NORMAL = NormalDist()
# Chosen, neither measured nor fitted: `python -m benchmarks learning` scores the result.
# The share of a term's deviation by which models differ from one another on one stack.
_OWN_WAYS = 0.4
# An offset's deviation, as a share of the smallest stage.
_OFFSET_ERROR = 0.05
_STAGE_READING_ERROR = 0.03
# A prior deviation under this marks a term that is counted from the parameters.
_LEAST_ESTIMATED = 0.1
# A reading further off than this many deviations shows that the deviations were too small.
_SURPRISE = 2.0
# How much of another model's surprising peak is put down to the stack. Of its failure, nothing:
# one can have any cause.
_SHARED_SURPRISE = 0.25


class Correction:
    def __init__(
        self, own: Sequence[Case], others: Sequence[Case], tool: Framework, fit: BackendFit | None
    ) -> None:
        self._prior, self._fit = partial(prior_of, framework=tool), fit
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
        own_ways = (_OWN_WAYS * deviations) ** 2
        is_estimated = [self._prior(name).deviation >= _LEAST_ESTIMATED for name in names]
        self._is_estimated = np.array([*is_estimated, *[False] * (len(stages) + 1)], dtype=float)
        self._prior_variances = deviations**2 + own_ways
        self._covariance = np.diag(deviations**2)
        for case in others:
            self._learn(case, own_ways, blamed_share=0 if case.failed else _SHARED_SURPRISE)
        self._covariance += np.diag(own_ways)
        for case in own:
            self._learn(case, np.zeros_like(own_ways), blamed_share=1)
        # No term may shrink as it grows.
        lowest = [-self._coefficient(name) for name in names]
        self._changes[: len(names)] = np.maximum(self._changes[: len(names)], lowest)

    def apply(self, estimate: Estimate, footprint: Footprint) -> None:
        """Move each stage, and scale its deviation as the filter's own has changed."""
        if not self._has_learned:
            return
        features = self._features(footprint.terms)
        changes_mib = (features @ self._changes).tolist()
        needs = {stage: needed(terms) for stage, terms in footprint.terms.items()}
        in_cache_mib = ((features - self._features(needs)) @ self._changes).tolist()
        variances_before = (features**2 @ self._prior_variances).tolist()
        variances = self._variances(features).tolist()
        for row, (stage, mib) in enumerate(estimate.stages().items()):
            change_mib = max(changes_mib[row], -mib)
            estimate.shift(stage, change_mib - in_cache_mib[row])
            if in_cache_mib[row]:
                estimate.shift(stage, in_cache_mib[row], "learned_cache")
            unseen = sum(
                (self._deviation(name) * term_mib) ** 2
                for name, term_mib in footprint.terms[stage].items()
                if name not in self._term_index
            )
            left = max(0.0, variances[row] + unseen) / (variances_before[row] + unseen)
            estimate.deviations_mib[stage] = math.hypot(
                estimate.deviations_mib[stage] * math.sqrt(left), REPEAT_ERROR * (mib + change_mib)
            )

    def _learn(self, case: Case, own_ways: Array, blamed_share: float) -> None:
        # A stage's reading is the less exact: it inherits memory from the stage before.
        readings = [(reading, _STAGE_READING_ERROR) for reading in case.stage_readings()]
        readings += [(each, _STAGE_READING_ERROR) for each in case.counter_readings().values()]
        if peak := case.peak_reading():
            readings.append((peak, REPEAT_ERROR))
        for reading, error in readings:
            features = self._features(reading.candidates)
            noises = (error * reading.low_mib) ** 2 + features**2 @ own_ways
            is_exact = reading.low_mib == reading.high_mib
            for row, sign, bound_mib in self._bounds(reading, features, noises):
                self._update(sign * features[row], bound_mib, noises[row], is_exact, blamed_share)

    def _bounds(
        self, reading: Bracket, features: Array, noises: Array
    ) -> Iterator[tuple[int, int, float]]:
        """Stages to correct, as (row, sign, bound): sign x the stage's change reaches the bound.

        Every stage above the reading comes down. If there is none, the likeliest one goes up.
        """
        prior_mib = np.array([self._prior_mib(*each) for each in reading.candidates.items()])
        low_mib, high_mib = reading.low_mib - prior_mib, reading.high_mib - prior_mib
        changes_mib = features @ self._changes
        if (changes_mib > high_mib).any():
            for row in np.argsort(high_mib - changes_mib).tolist():
                if features[row] @ self._changes > high_mib[row]:
                    yield row, -1, -high_mib[row]
        elif reading.low_mib > 0:
            distances = (low_mib - changes_mib) / np.sqrt(self._variances(features) + noises)
            row = int(distances.argmin())
            yield row, 1, low_mib[row]

    def _update(
        self, features: Array, bound_mib: float, noise: float, is_exact: bool, blamed_share: float
    ) -> None:
        """Condition on `features @ changes` being `bound_mib`, or being at least that.

        `blamed_share` of a surprise is put down to the terms, and the rest to noise.
        """
        gap_mib = bound_mib - float(features @ self._changes)
        direction = self._covariance @ features
        explained = features @ direction
        missing = (gap_mib / _SURPRISE) ** 2 - explained - noise
        if gap_mib > 0 and missing > 0:
            # Widen along the terms involved, leaving what they do not touch as sure as it was.
            widening = np.outer(direction, direction)
            suspects = self._is_estimated * (features != 0)
            if not is_exact and suspects.any():
                # A bound does not say which term missed, so a lighter setting may still fit.
                widening = np.diag(suspects)
            self._covariance += blamed_share * missing / (features @ widening @ features) * widening
            noise += (1 - blamed_share) * missing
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

    def _variances(self, features: Array) -> Array:
        variances: Array = ((features @ self._covariance) * features).sum(axis=1)
        return variances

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
        return self._fit.coefficients.get(name, self._prior(name).mean) if self._fit else 1.0

    def _deviation(self, name: str) -> float:
        if self._fit:
            return self._fit.deviations.get(name, self._prior(name).deviation)
        # Several terms share a formula's stated error, so each is allowed more than that.
        return 0.0 if name in KNOWN_EXACTLY else 1.5 * self._relative_error
