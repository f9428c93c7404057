"""Fitting a framework's coefficients, a residual and the uncertainty, with scikit-learn.

A reading is the highest of several linear sums, and a failure is an inequality. The fit therefore
alternates: pick each reading's highest stage and drop the inequalities that hold, then solve a
weighted least squares that is pulled toward the priors and keeps every coefficient at or above 0.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LinearRegression, Ridge

from vramplan.core import InputError, Measurement
from vramplan.core.framework import frameworks
from vramplan.predictor.calibration import (
    SEED_NOISE_MIB,
    UNFITTED,
    BackendFit,
    Fit,
    calibrated,
    distances_from,
    doubts,
    fingerprint,
    prior_of,
    ranges_of,
)
from vramplan.predictor.estimate import Estimate, analytic
from vramplan.predictor.evidence import Bracket, Case
from vramplan.predictor.intervals import LeftOut, sized
from vramplan.predictor.timing.fitting import fit as fit_time

Array = NDArray[np.float64]

# Chosen, neither measured nor fitted.
_ROUNDS = 8
# Rows repeat one another's errors, so each counts as far noisier than a seed is.
_PEAK_NOISE_MIB = 1000
_STAGE_NOISE_MIB = 2000
_OUTLIER_MIB = 700
# The sizes above suit runs of this size or more. For smaller runs they shrink in proportion.
_FULL_SIZE_MIB = 16_000
# However well a coefficient is fitted, another model differs by this share of its prior deviation.
_BETWEEN_MODELS = 0.2
_RESIDUAL_SHRINKAGE = 20
_MIN_MODELS_TO_CALIBRATE = 3
_DIGITS = 4


class _Rows(NamedTuple):
    """Readings as arrays. `terms` is [reading, candidate stage, term], padded with zeros."""

    terms: Array
    low_mib: Array
    high_mib: Array
    noise_mib: Array
    outlier_mib: Array
    case: NDArray[np.intp]

    def of_cases(self, is_kept: NDArray[np.bool_]) -> _Rows:
        return _Rows(*(column[is_kept[self.case]] for column in self))  # type: ignore[arg-type]


class _Start(NamedTuple):
    """What the fit of one back end starts from."""

    names: tuple[str, ...]
    means: Array
    deviations: Array
    size_share: float
    """Of `_FULL_SIZE_MIB`, at most 1."""


def fit(measurements: Iterable[Measurement]) -> Fit:
    """Each framework is fitted on its own runs, and takes from the others what those leave open."""
    cases = [_with_possible_terms(Case.of(each)) for each in measurements]
    if not cases:
        raise InputError("There is no run to fit on.")
    names = dict.fromkeys(case.job.framework for case in cases)
    grouped = {name: [case for case in cases if case.job.framework == name] for name in names}
    fitted = {name: _fit_framework(own) for name, own in grouped.items()}
    time = fit_time(case.measurement for case in cases)
    return Fit(frameworks=_with_shared_terms(fitted, cases), time=time)


def _with_possible_terms(case: Case) -> Case:
    """A run that may have had them is taken to have, which sizes them."""
    own, possible = case.footprint.terms, case.footprint.possible
    terms = {stage: own[stage] | possible.get(stage, {}) for stage in own}
    return case._replace(footprint=replace(case.footprint, terms=terms))


def _with_shared_terms(
    fitted: dict[str, dict[str, BackendFit]], cases: Sequence[Case]
) -> dict[str, dict[str, BackendFit]]:
    """Every framework with priors, where a term that its runs lack is as another's runs found it.

    Terms of one name are the same physics. Of several lenders, the one that shares most terms wins.
    """
    met: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        if not case.hardware.is_cpu:
            met[case.job.framework].update(*case.footprint.terms.values())
    shared = {name: dict(backends) for name, backends in fitted.items()}
    for tool in (each for each in frameworks() if each.priors):
        lacking = tool.priors.keys() - met.get(tool.name, set())
        for lender in sorted(met, key=lambda name: len(met[name] & lacking)):
            for backend in fitted[lender].keys() - {"cpu"} if met[lender] & lacking else ():
                own = shared.setdefault(tool.name, {}).get(backend, UNFITTED)
                lent = _borrowing(own, fitted[lender][backend], met[lender] & lacking)
                shared[tool.name][backend] = lent
    return shared


def _borrowing(own: BackendFit, lender: BackendFit, names: set[str]) -> BackendFit:
    scale = lender.error_scale / own.error_scale
    sized_names = names & lender.deviations.keys()
    return msgspec.structs.replace(
        own,
        coefficients=own.coefficients | {name: lender.coefficients[name] for name in names},
        deviations=own.deviations
        | {name: round(scale * lender.deviations[name], _DIGITS) for name in sized_names},
    )


def _fit_framework(cases: Sequence[Case]) -> dict[str, BackendFit]:
    """Each back end's fit. ROCm starts from CUDA's coefficients, and without runs keeps them."""
    framework = cases[0].job.tool
    met = (name for case in cases for terms in case.footprint.terms.values() for name in terms)
    names = tuple(dict.fromkeys([*framework.priors, *met]))
    priors = np.array([prior_of(name, framework) for name in names], dtype=float)
    backends: dict[str, BackendFit] = {}
    for backend in ("cuda", "rocm", "cpu"):
        lent = backends["cuda"].coefficients if backend == "rocm" and backends else None
        if own := [case for case in cases if case.hardware.card.backend == backend]:
            means = np.array([lent[name] for name in names]) if lent else priors[:, 0]
            size_mib = median(max(analytic(case.footprint).stages().values()) for case in own)
            start = _Start(names, means, priors[:, 1], min(1, size_mib / _FULL_SIZE_MIB))
            backends[backend] = _fit_backend(own, start)
        elif lent:
            backends[backend] = BackendFit(coefficients=lent, deviations={})
    return backends


def _fit_backend(cases: Sequence[Case], start: _Start) -> BackendFit:
    rows = _rows(cases, start)
    traits = [case.job.tool.traits(case.job, case.hardware) for case in cases]
    # Base, instruct and long-context variants of one model are no news to one another.
    models = np.array([case.job.shape.parameters for case in cases])
    distinct = np.unique(models)
    left_out: list[LeftOut] = []
    for model in distinct if len(distinct) >= _MIN_MODELS_TO_CALIBRATE else ():
        is_kept = models != model
        kept, others = (np.flatnonzero(mask).tolist() for mask in (is_kept, ~is_kept))
        without = _fit_terms(
            [cases[at] for at in kept], [traits[at] for at in kept], rows.of_cases(is_kept), start
        )
        errors = (_left_out(without, cases[at], traits[at]) for at in others)
        left_out += filter(None, errors)
    return msgspec.structs.replace(
        sized(_fit_terms(cases, traits, rows, start), left_out, start.deviations),
        measured=frozenset(fingerprint(case.footprint, case.hardware) for case in cases),
    )


def _fit_terms(
    cases: Sequence[Case], traits: Sequence[dict[str, float]], rows: _Rows, start: _Start
) -> BackendFit:
    coefficients, deviations = _solve(rows, start)
    scatters = cases[0].job.tool.scatter > 0
    fitted = BackendFit(
        coefficients=_by_name(start.names, coefficients),
        deviations=_by_name(start.names, deviations),
        noise_mib=round(SEED_NOISE_MIB * start.size_share, 1),
        cards=tuple(sorted({case.hardware.card.name for case in cases})),
        ranges=ranges_of(traits),
    )
    # A fixed residual suits runs of one script. Between scripts, errors grow with the run.
    residuals_mib = {} if scatters else _residuals(_estimates(fitted, cases))
    return msgspec.structs.replace(fitted, residuals_mib=residuals_mib)


def _left_out(fitted: BackendFit, case: Case, traits: dict[str, float]) -> LeftOut | None:
    """The error of the device's level, else of the reserved memory, else of the allocated."""
    counters = case.counter_readings()
    reading = counters.get("reserved") or counters.get("allocated")
    reading = case.peak_reading() if case.measurement.peak_mib else reading
    if case.failed or reading is None or reading.low_mib != reading.high_mib:
        return None
    sums_mib = {
        stage: sum(fitted.coefficients[name] * mib for name, mib in terms.items())
        + fitted.residuals_mib.get(stage, 0)
        for stage, terms in reading.candidates.items()
    }
    stage = max(sums_mib, key=sums_mib.__getitem__)
    doubt = doubts(distances_from(fitted, traits, case.hardware), case.job.tool)
    error_mib = reading.low_mib - sums_mib[stage]
    return LeftOut(case.job.shape.parameters, case.footprint.terms[stage], error_mib, *doubt)


def _solve(rows: _Rows, start: _Start) -> tuple[Array, Array]:
    """The coefficients, and the deviation of each."""
    means, is_free, outlier_mib = start.means, start.deviations > 0, rows.outlier_mib
    prior_rows = np.diag(1 / start.deviations[is_free])
    # Starting above the means lets a term that is expected to be 0 win its stage a reading.
    coefficients = means + start.deviations / 2 * (means == 0)
    for _ in range(_ROUNDS):
        highest = (rows.terms @ coefficients).argmax(axis=1)
        terms = rows.terms[np.arange(len(highest)), highest]
        predicted_mib = terms @ coefficients
        target_mib = predicted_mib.clip(rows.low_mib, rows.high_mib)
        error_mib = abs(target_mib - predicted_mib)
        is_active = (rows.low_mib == rows.high_mib) | (error_mib > 0)
        weights = is_active / rows.noise_mib / np.sqrt(np.maximum(1, error_mib / outlier_mib))
        fixed_mib = terms[:, ~is_free] @ means[~is_free]
        design = np.vstack([terms[:, is_free] * weights[:, None], prior_rows])
        targets = np.concatenate([(target_mib - fixed_mib) * weights, prior_rows @ means[is_free]])
        regression = LinearRegression(positive=True, fit_intercept=False).fit(design, targets)
        coefficients[is_free] = regression.coef_
    variances = np.zeros(len(start.names))
    variances[is_free] = np.linalg.inv(design.T @ design).diagonal()
    return coefficients, np.sqrt(variances + (_BETWEEN_MODELS * start.deviations) ** 2)


def _residuals(estimates: Sequence[tuple[Case, Estimate]]) -> dict[str, float]:
    """What the terms leave over at the limiting stage, shrunk toward 0.

    Chiefly, a setting's peak is its worst seed's, while a stage's reading is their mean.
    """
    if not estimates:
        return {}
    errors = [_peak_error(case, estimate) for case, estimate in estimates]
    stages = sorted({stage for stage, _ in errors})
    is_limiting = [[stage == each for each in stages] for stage, _ in errors]
    ridge = Ridge(alpha=_RESIDUAL_SHRINKAGE, fit_intercept=False)
    ridge.fit(np.array(is_limiting, dtype=float), [error_mib for _, error_mib in errors])
    return {stage: round(float(mib), 1) for stage, mib in zip(stages, ridge.coef_, strict=True)}


def _estimates(fitted: BackendFit, cases: Iterable[Case]) -> list[tuple[Case, Estimate]]:
    """The cases that have a peak, each with its estimate."""
    return [
        (case, calibrated(fitted, case.job, case.hardware, case.footprint))
        for case in cases
        if not case.failed and case.measurement.peak_mib is not None
    ]


def _peak_error(case: Case, estimate: Estimate) -> tuple[str, float]:
    stage, mib = max(estimate.stages().items(), key=lambda item: item[1])
    return stage, case.peak_bounds_mib()[0] - mib


def _rows(cases: Sequence[Case], start: _Start) -> _Rows:
    found: list[tuple[Bracket, float, float, int]] = []
    for position, case in enumerate(cases):
        scatter = 2 * case.job.tool.scatter
        # A refusal keeps its place as a reading that holds whatever the coefficients.
        peak = case.peak_reading() or Bracket(case.footprint.terms, 0, np.inf)
        found.append((peak, _PEAK_NOISE_MIB, scatter, position))
        found += [(each, _STAGE_NOISE_MIB, scatter, position) for each in case.stage_readings()]
        for counter, each in case.counter_readings().items():
            # Tensors differ by the scatter; the allocator doubles that.
            share = 0.5 if counter == "allocated" else 1
            found.append((each, _PEAK_NOISE_MIB, share * scatter, position))
    readings, noises_mib, scatters, positions = zip(*found, strict=True)
    most_stages = max(len(reading.candidates) for reading in readings)
    terms = np.zeros((len(readings), most_stages, len(start.names)))
    for row, reading in zip(terms, readings, strict=True):
        for stage_row, stage in zip(row, reading.candidates.values(), strict=False):
            stage_row[:] = [stage.get(name, 0) for name in start.names]
    low_mib = np.array([reading.low_mib for reading in readings], dtype=float)
    high_mib = np.array([reading.high_mib for reading in readings], dtype=float)
    # Between scripts the noise is a share of the run, which their one scatter says.
    scatter_mib = np.array(scatters) * (terms @ start.means).max(axis=1)
    fixed_mib = start.size_share * np.array(noises_mib, dtype=float)
    noise_mib = np.where(scatter_mib > 0, scatter_mib, fixed_mib)
    outlier_mib = np.where(scatter_mib > 0, scatter_mib / 2, start.size_share * _OUTLIER_MIB)
    return _Rows(terms, low_mib, high_mib, noise_mib, outlier_mib, np.array(positions))


def _by_name(names: Sequence[str], values: Array) -> dict[str, float]:
    return {name: round(float(value), _DIGITS) for name, value in zip(names, values, strict=True)}
