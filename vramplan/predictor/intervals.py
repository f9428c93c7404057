"""Sizing each term's deviation by the errors on models that were left out of the fit.

An error's variance is the sum of its terms' variances. Each error is shared among its terms by
theirs, and each term's is then set to what it was blamed for, until that settles. So a term that is
known exactly adds nothing to an interval, and one that misses widens only the jobs that hold it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from vramplan.core import Terms
from vramplan.predictor.calibration import BackendFit
from vramplan.predictor.estimate import NORMAL_90

# Chosen, neither measured nor fitted.
_ROUNDS = 100
# A term's starting deviation counts as much as the errors of this many models.
_PRIOR_MODELS = 0.2
_WILDEST_DEVIATIONS = 3
# A term that is counted from the parameters must not be blamed for what merely goes with it.
_MOST_WIDENING = 2
# Above 0.9, since the next model tends to be further off than the few that were left out.
_COVERAGE = 0.93
# No model with this many peaks is left with a smaller share of them inside.
_ENOUGH_PEAKS, _LEAST_COVERAGE = 10, 0.85
_DIGITS = 4


class LeftOut(NamedTuple):
    """One peak, from a fit that did not see its model."""

    model: int
    terms: Terms
    """The nominal ones of the limiting stage."""
    error_mib: float
    widening: float
    missing_share: float


def sized(
    fit: BackendFit, left_out: Sequence[LeftOut], prior_deviations: NDArray[np.float64]
) -> BackendFit:
    """The fit with the deviations, the noise and the scale that these errors call for."""
    if not left_out:
        return fit
    names = list(fit.deviations)
    terms = np.array([[each.terms.get(name, 0) for name in names] for each in left_out])
    errors_mib = np.array([each.error_mib for each in left_out])
    widening = np.array([each.widening for each in left_out])
    # The rows of one model repeat one another's errors, so together they count as one.
    rows_of = Counter(each.model for each in left_out)
    weights = np.array([1 / rows_of[each.model] for each in left_out])
    modelled = [fit.coefficients[name] * (fit.deviations[name] > 0) for name in names]
    missing_mib = np.array([each.missing_share for each in left_out]) * (terms @ modelled)

    squares = (np.column_stack([terms, np.ones(len(terms))]) * widening[:, None]) ** 2
    variances = start = np.array([*fit.deviations.values(), fit.noise_mib]) ** 2
    most = np.append(_MOST_WIDENING * prior_deviations, np.inf) ** 2
    for _ in range(_ROUNDS):
        total = squares @ variances + missing_mib**2
        blame = squares * variances * (weights / total)[:, None]
        surprise = np.minimum(errors_mib**2 / total, _WILDEST_DEVIATIONS**2)
        found = variances * (surprise @ blame)
        variances = (_PRIOR_MODELS * start + found) / (_PRIOR_MODELS + blame.sum(axis=0))
        variances = np.minimum(variances, most)

    unexplained = np.maximum(0, (errors_mib / NORMAL_90) ** 2 - missing_mib**2)
    scales = np.sqrt(unexplained / (squares @ variances))
    order = np.argsort(scales)
    covering = np.searchsorted(np.cumsum(weights[order]), _COVERAGE * weights.sum())
    models = np.array([each.model for each in left_out])
    of_models = [
        np.quantile(scales[models == model], _LEAST_COVERAGE)
        for model, rows in rows_of.items()
        if rows >= _ENOUGH_PEAKS
    ]
    *deviations, noise_mib = np.sqrt(variances).tolist()
    return msgspec.structs.replace(
        fit,
        deviations={n: round(each, _DIGITS) for n, each in zip(names, deviations, strict=True)},
        noise_mib=round(noise_mib, 1),
        error_scale=round(float(max(1, scales[order[covering]], *of_models)), _DIGITS),
        is_calibrated=True,
    )
