"""Fitting the factors on the terms of time, and the error that they leave.

It is least squares on logs, pulled toward the priors, with outliers weighted down. All runs on CUDA
first size the terms together. Each framework and back end then moves them as far as stacks differ.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from vramplan.core import Hardware, Job, Measurement
from vramplan.core.step import Phase, Step
from vramplan.memory.timing.terms import ON_HOST, OVERLAP, TERMS
from vramplan.predictor.calibration import ranges_of
from vramplan.predictor.estimate import NORMAL_90
from vramplan.predictor.timing.calibration import (
    CHIP_DOUBT,
    OF_CHIP,
    Scale,
    StackFit,
    TimeFit,
    chip,
    step_of,
    traits_of,
)
from vramplan.predictor.timing.learning import measured_seconds

Array = NDArray[np.float64]

# Chosen, and all of the log of a time. Rows repeat the errors of their script and their machine,
# so each counts as far noisier than a repeat of it is.
_STEP_NOISE, _STAGE_NOISE = 0.25, 0.3
_OUTLIER = 0.1
# A model left out still has runs of its own script in the fit, which a user does not.
_LEAST_ERROR = 0.15
_FEWEST_RUNS_OF_A_CARD = 5
# A stage that takes less than this share of its step says little.
_SMALL_SHARE = 0.03
_ROUNDS, _MOST_CHANGE, _SETTLED = 40, 0.5, 1e-3
_MIN_MODELS_TO_CALIBRATE = 3
_DIGITS = 4

_NAMES = tuple(TERMS)
_IS_ON_HOST = np.array([name in ON_HOST for name in _NAMES])
_IS_OF_CHIP = np.array([name in OF_CHIP for name in _NAMES])


class _TimedRun(NamedTuple):
    job: Job
    hardware: Hardware
    step: Step
    seconds: float
    stage_seconds: dict[str, float]


def fit(measurements: Iterable[Measurement]) -> TimeFit:
    runs = list(filter(None, map(_run, measurements)))
    on_cuda = [run for run in runs if run.hardware.card.backend == "cuda"]
    prior = {name: term.doubt for name, term in TERMS.items()}
    shared = _Problem(on_cuda, StackFit(), prior).solve() if on_cuda else StackFit()
    moves = {
        name: float(np.hypot(shared.doubts.get(name, term.doubt), term.between_stacks))
        for name, term in TERMS.items()
    }
    by_stack = defaultdict(list)
    for run in runs:
        by_stack[run.job.framework, run.hardware.card.backend].append(run)
    stacks: dict[str, dict[str, StackFit]] = defaultdict(dict)
    for (framework, backend), own in by_stack.items():
        problem = _Problem(own, shared, moves if backend == "cuda" else prior)
        cards = Counter(run.hardware.card.name for run in own)
        stacks[framework][backend] = msgspec.structs.replace(
            problem.solve(),
            error=_left_out_error(own, problem),
            cards=tuple(sorted(name for name in cards if cards[name] >= _FEWEST_RUNS_OF_A_CARD)),
            ranges=ranges_of(traits_of(run.job, run.hardware, run.step) for run in own),
        )
    return TimeFit(shared=shared, stacks=dict(stacks))


def _run(measurement: Measurement) -> _TimedRun | None:
    """Only a run whose lengths and card are known can size a term."""
    card = measurement.hardware.card
    has_speed = measurement.step_seconds or measurement.tokens_per_second
    if not has_speed or card.backend == "cpu" or not card.has_known_speed:
        return None
    job, hardware = measurement.timed_job(), measurement.hardware.build()
    step = step_of(job, hardware)
    seconds = measured_seconds(measurement, step)
    if seconds is None or step.assumed or step.background:
        return None
    return _TimedRun(job, hardware, step, seconds, measurement.stage_seconds or {})


def _left_out_error(runs: Sequence[_TimedRun], problem: "_Problem") -> float | None:
    """The deviation whose 90% interval holds that share of the times of models left out."""
    models = np.array([run.job.shape.parameters for run in runs])
    if len(distinct := np.unique(models)) < _MIN_MODELS_TO_CALIBRATE:
        return None
    errors = []
    for model in distinct:
        without = problem.solve(models != model)
        errors += [
            np.log(Scale.of(without, run.hardware.card).seconds(run.step) / run.seconds)
            for run in runs
            if run.job.shape.parameters == model
        ]
    return round(max(_LEAST_ERROR, float(np.quantile(np.abs(errors), 0.9)) / NORMAL_90), _DIGITS)


class _Problem:
    """Runs as arrays. A reading is a step's time or a stage's; the unknowns are logs of factors."""

    def __init__(
        self, runs: Sequence[_TimedRun], start: StackFit, doubts: dict[str, float]
    ) -> None:
        self._start = start
        self._chips = sorted({chip(run.hardware.card) for run in runs})
        means = [start.factors.get(name, 1) for name in _NAMES]
        self._means = np.log(means + [start.chips.get(name, 1) for name in self._chips])
        self._doubts = np.array([doubts[name] for name in _NAMES] + [CHIP_DOUBT] * len(self._chips))
        self._last = self._means
        phases: list[tuple[Phase, str]] = []
        readings, members = [], []
        for at, run in enumerate(runs):
            first = len(phases)
            phases += [(phase, chip(run.hardware.card)) for phase in run.step.phases]
            for stage, seconds in ({None: run.seconds} | run.stage_seconds).items():
                own = [first + n for n, p in enumerate(run.step.phases) if stage in (None, p.stage)]
                if own:
                    noise = _STAGE_NOISE if stage else _STEP_NOISE
                    readings.append((at, seconds, bool(stage) * _SMALL_SHARE * run.seconds, noise))
                    members.append(own)
        self._terms = np.array(
            [[p.repeats * p.terms.get(name, 0) for name in _NAMES] for p, _ in phases], dtype=float
        )
        self._of_chip = np.array([[own == each for each in self._chips] for _, own in phases])
        self._run_of, self._seconds, self._floor, self._noise = map(
            np.array, zip(*readings, strict=True)
        )
        self._members = np.concatenate(members)
        self._starts = np.cumsum([0, *map(len, members[:-1])])

    def solve(self, is_kept: NDArray[np.bool_] | None = None) -> StackFit:
        """Gauss-Newton steps, from where the fit on all runs ended."""
        counts = 1 if is_kept is None else is_kept[self._run_of]
        logs, precision = self._last, 1 / self._doubts**2
        for _ in range(_ROUNDS):
            errors, slopes = self._errors(logs)
            weights = counts / self._noise**2 / np.maximum(1, abs(errors) / _OUTLIER)
            curvature = slopes.T @ (weights[:, None] * slopes) + np.diag(precision)
            pull = slopes.T @ (weights * errors) + precision * (logs - self._means)
            change = np.linalg.solve(curvature, pull).clip(-_MOST_CHANGE, _MOST_CHANGE)
            logs = logs - change
            if abs(change).max() < _SETTLED:
                break
        self._last = logs if is_kept is None else self._last
        factors = np.exp(logs).round(_DIGITS).tolist()
        doubts = (1 / np.sqrt(curvature.diagonal())).round(_DIGITS).tolist()
        return StackFit(
            factors=dict(zip(_NAMES, factors, strict=False)),
            doubts=dict(zip((*_NAMES, *self._chips), doubts, strict=True)),
            chips=self._start.chips | dict(zip(self._chips, factors[len(_NAMES) :], strict=True)),
        )

    def _errors(self, logs: Array) -> tuple[Array, Array]:
        """The log of predicted over measured for each reading, and its slope in each unknown."""
        of_terms, of_chips = np.split(np.exp(logs), [len(_NAMES)])
        terms = self._terms * of_terms
        terms[:, _IS_OF_CHIP] *= (self._of_chip @ of_chips)[:, None]
        host, device = terms @ _IS_ON_HOST, terms @ ~_IS_ON_HOST
        whole = np.maximum((host**OVERLAP + device**OVERLAP) ** (1 / OVERLAP), np.finfo(float).tiny)
        lanes = np.where(_IS_ON_HOST, host[:, None], device[:, None])
        decided = terms * (lanes / whole[:, None]) ** (OVERLAP - 1)
        by_chip = self._of_chip * (decided @ _IS_OF_CHIP)[:, None]
        summed = np.add.reduceat(np.hstack([decided, by_chip])[self._members], self._starts)
        predicted = summed[:, : len(_NAMES)].sum(axis=1) + self._floor
        return np.log(predicted / (self._seconds + self._floor)), summed / predicted[:, None]
