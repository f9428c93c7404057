"""The fitted model of memory: its stored form, and how it is applied to a footprint."""

import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import Hardware, InputError, Job, migrations
from vramplan.core.files import atomic_path, check_version, read_text
from vramplan.core.footprint import Footprint, Prior, Terms
from vramplan.core.framework import Framework
from vramplan.core.paths import DATA_DIR
from vramplan.memory.terms import GIVEN_BACK, needed
from vramplan.predictor.estimate import Estimate
from vramplan.predictor.timing.calibration import TimeFit

FIT_VERSION = 2
SHIPPED_FIT = DATA_DIR / "fit.json"
SHIPPED_TABLES = DATA_DIR / "rlvrambench"
SHIPPED_TRAINER_RUNS = DATA_DIR / "fine_tuning"
SHIPPED_FOLDERS = (SHIPPED_TABLES, SHIPPED_TRAINER_RUNS)

SEED_NOISE_MIB = 300
"""Between two seeds of RLVRAMBench's runs."""
KNOWN_EXACTLY = frozenset({"other_processes", "driver_reserve"})
# Of a term that its framework gives no prior for: counted from the source, but never measured.
_USUAL_PRIOR = Prior(1, 0.2)
# The rest are chosen: no run lies beyond the data, to fit them on.
# An interval grows by this share for each doubling, or switch, between a job and the data.
_WIDENING_PER_DOUBLING = 0.25
# A term may also be missing out there: this share of a stage, less what is known exactly.
_MISSING_PER_DOUBLING = 0.015
_MOST_MISSING = 0.05
_WORTH_A_NOTE = 0.15
Ranges = dict[str, tuple[float, float]]

# Token counts are smooth and only roughly known, so a little past the data is still inside it.
_TOKEN_SLACK = 1.3
_SLACK = {"response length": _TOKEN_SLACK, "micro-batch tokens": _TOKEN_SLACK}


class BackendFit(msgspec.Struct, frozen=True, kw_only=True):
    """One framework on CUDA, on ROCm or on the CPU, whose allocators differ."""

    coefficients: dict[str, float]
    deviations: dict[str, float]
    """Of each coefficient, for a model that was not measured."""
    residuals_mib: dict[str, float] = {}
    """What the terms leave over, by stage."""
    noise_mib: float = SEED_NOISE_MIB
    error_scale: float = 1.0
    """Makes the intervals hold 90% of the peaks of models left out."""
    is_calibrated: bool = False
    """Whether there were models enough to leave one out."""
    cards: tuple[str, ...] = ()
    ranges: Ranges = {}
    measured: frozenset[int] = frozenset()
    """The `fingerprint` of each setting fitted on. It decides `basis` and no figure."""

    def factors(self, terms: Iterable[str], framework: Framework) -> tuple[Terms, Terms]:
        """Coefficients and deviations, by term. One that the fit has not met has its prior."""
        known = self.coefficients.keys() & self.deviations.keys()
        unmet = {name: prior_of(name, framework) for name in terms if name not in known}
        means = {name: prior.mean for name, prior in unmet.items()} | self.coefficients
        return means, {name: prior.deviation for name, prior in unmet.items()} | self.deviations


UNFITTED = BackendFit(coefficients={}, deviations={})


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FIT_VERSION
    frameworks: dict[str, dict[str, BackendFit]]
    """By framework, then by back end."""
    time: TimeFit = TimeFit()
    """A fit from before times were predicted has none, and gives them by the formulas alone."""

    def of(self, job: Job, hardware: Hardware) -> BackendFit | None:
        """The fit for this job and card; None where the footprint stands as it is."""
        stored = self.frameworks.get(job.framework, {}).get(hardware.card.backend)
        return stored or (UNFITTED if job.tool.priors and not hardware.is_cpu else None)


def prior_of(term: str, framework: Framework) -> Prior:
    return framework.priors.get(term) or (Prior(1, 0) if term in KNOWN_EXACTLY else _USUAL_PRIOR)


def read_fit(path: Path) -> Fit:
    try:
        stored = msgspec.json.decode(read_text(path), type=dict[str, Any])
        check_version(stored.get("version"), FIT_VERSION, str(path))
        current = migrations.fit_from_v1(stored) if stored["version"] == 1 else stored
        return msgspec.convert(current, Fit)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a fitted model: {error}. Fit it again.") from error


def write_fit(fit: Fit, path: Path) -> None:
    encoded = msgspec.json.format(msgspec.json.encode(fit, order="deterministic"), indent=1)
    with atomic_path(path) as temporary:
        temporary.write_bytes(encoded + b"\n")


def fingerprint(footprint: Footprint, hardware: Hardware) -> int:
    """A number that is equal for jobs that ask the same of the same card."""
    stages = [
        round(sum(mib for name, mib in terms.items() if name not in GIVEN_BACK))
        for terms in footprint.terms.values()
    ]
    return zlib.crc32(f"{hardware.card.name}{hardware.gpu_count}{stages}".encode())


def calibrated(fit: BackendFit, job: Job, hardware: Hardware, footprint: Footprint) -> Estimate:
    distances = distances_from(fit, job.tool.traits(job, hardware), hardware)
    widening, missing_share = doubts(distances, job.tool)
    # Until runs of its own have sized the error, the formula's stated one holds.
    if not fit.is_calibrated and not (job.tool.priors and fit.cards):
        missing_share = max(missing_share, footprint.relative_error)
    names = set().union(*footprint.terms.values(), *footprint.possible.values())
    coefficients, deviations = fit.factors(names, job.tool)

    def deviation_mib(nominal: Terms) -> float:
        errors_mib = [deviations[name] * mib for name, mib in nominal.items()]
        of_terms_mib = fit.error_scale * widening * math.hypot(fit.noise_mib, *errors_mib)
        modelled = (coefficients[name] * mib for name, mib in nominal.items() if deviations[name])
        return math.hypot(of_terms_mib, missing_share * sum(modelled))

    terms, stages = {}, footprint.terms
    for stage, nominal in stages.items():
        terms[stage] = {name: coefficients[name] * mib for name, mib in nominal.items()}
        if residual_mib := fit.residuals_mib.get(stage):
            terms[stage]["residual"] = residual_mib
    estimate = Estimate.of(footprint, terms, {at: deviation_mib(stages[at]) for at in stages})
    estimate.need_deviations_mib = {
        stage: deviation_mib(needed(nominal))
        for stage, nominal in stages.items()
        if not GIVEN_BACK.keys().isdisjoint(nominal)
    }
    estimate.possible_mib = {
        stage: sum((coefficients[name] + deviations[name]) * mib for name, mib in nominal.items())
        for stage, nominal in footprint.possible.items()
    }
    possible_mib = max(estimate.possible_mib.values(), default=0)
    if possible_mib > _WORTH_A_NOTE * max(estimate.stages().values()):
        estimate.notes.append(
            "Rows of varying length can leave much more in torch's cache, which it gives back "
            "before it fails. The interval's upper end includes that."
        )
    if not fit.cards:
        unmeasured = f"{job.framework} run on {hardware.card.backend}"
        basis = "the physics, as other runs sized it" if fit.coefficients else "physics alone"
        estimate.notes.append(f"No {unmeasured} is in the fit: {basis}.")
    elif distances:
        estimate.basis = "extrapolated"
        estimate.notes.append(f"Beyond the measured runs: {', '.join(distances)}.")
    else:
        is_measured = fingerprint(footprint, hardware) in fit.measured
        estimate.basis = "measured" if is_measured else "interpolated"
    return estimate


def distances_from(fit: BackendFit, traits: Mapping[str, float], hardware: Hardware) -> Terms:
    """All that lies outside the fitted runs, each with its distance in doublings."""
    return beyond(traits, fit.ranges) | (
        {} if hardware.card.name in fit.cards else {"this card": 1}
    )


def doubts(distances: Mapping[str, float], tool: Framework) -> tuple[float, float]:
    """The factor on the terms' deviations, and the share of a stage that may be missing."""
    distance = math.hypot(*distances.values())
    missing_share = min(_MOST_MISSING, _MISSING_PER_DOUBLING * distance)
    return 1 + _WIDENING_PER_DOUBLING * distance, math.hypot(missing_share, tool.scatter)


def ranges_of(seen: Iterable[Mapping[str, float]]) -> Ranges:
    ranges: Ranges = {}
    for figures in seen:
        for name, value in figures.items():
            low, high = ranges.get(name, (value, value))
            ranges[name] = (min(low, value), max(high, value))
    return {name: (math.floor(low), math.ceil(high)) for name, (low, high) in ranges.items()}


def beyond(figures: Mapping[str, float], ranges: Ranges) -> dict[str, float]:
    """The traits outside their range, each with its distance in doublings."""
    distances = {}
    for name, value in figures.items():
        low, high = ranges.get(name, (value, value))
        if not low <= value <= high:
            ratio = max(low / value, value / high) / _SLACK.get(name, 1)
            if ratio > 1:
                distances[name] = math.log2(ratio)
    return distances
