"""The fitted model of verl's memory: its stored form, and how it is applied to a footprint."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from vramplan.core.errors import InputError
from vramplan.core.files import atomic_path, check_version, read_text
from vramplan.core.footprint import Footprint
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.paths import DATA_DIR
from vramplan.core.prediction import Basis
from vramplan.predictor import coverage
from vramplan.predictor.estimate import Estimate
from vramplan.predictor.priors import PRIORS

FIT_VERSION = 1
SHIPPED_FIT = DATA_DIR / "fit.json"
SHIPPED_TABLES = DATA_DIR / "rlvrambench"

_SEED_NOISE_MIB = 300
# An interval grows by this share for each doubling, or switch, between a job and the data.
_WIDENING_PER_DOUBLING = 0.25
# A term may also be missing out there: this share of a stage, less what is known exactly.
_MISSING_PER_DOUBLING = 0.015
_MOST_MISSING = 0.05


class BackendFit(msgspec.Struct, frozen=True, kw_only=True):
    """For CUDA or for ROCm, whose allocators differ."""

    coefficients: dict[str, float]
    deviations: dict[str, float]
    """Of each coefficient, for a model that was not measured."""
    residuals_mib: dict[str, float] = {}
    """What the terms leave over, by stage."""
    error_scale: float = 1.0
    """Makes the intervals hold 90% of the peaks of models left out."""
    cards: tuple[str, ...] = ()
    ranges: coverage.Ranges = {}
    measured: frozenset[int] = frozenset()
    """The `fingerprint` of each setting fitted on. It decides `basis` and no figure."""


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FIT_VERSION
    backends: dict[str, BackendFit]

    def for_hardware(self, hardware: Hardware) -> BackendFit:
        return self.backends["rocm" if hardware.card.backend == "rocm" else "cuda"]


class _Versioned(msgspec.Struct):
    version: object = None


def unfitted(coefficients: Mapping[str, float] | None = None) -> BackendFit:
    """The priors' deviations, around their means or around another backend's fit."""
    means = {name: prior.mean for name, prior in PRIORS.items()}
    return BackendFit(
        coefficients=dict(coefficients or means),
        deviations={name: prior.deviation for name, prior in PRIORS.items()},
    )


def read_fit(path: Path) -> Fit:
    text = read_text(path)
    try:
        check_version(msgspec.json.decode(text, type=_Versioned).version, FIT_VERSION, str(path))
        stored = msgspec.json.decode(text, type=Fit)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not a fitted model: {error}. Fit it again.") from error
    if stored.backends.keys() != {"cuda", "rocm"}:
        raise InputError(f"{path} must hold a fit for cuda and one for rocm. Fit it again.")
    # A term that is newer than the file starts from its prior.
    prior = unfitted()
    backends = {
        name: msgspec.structs.replace(
            fit,
            coefficients=prior.coefficients | fit.coefficients,
            deviations=prior.deviations | fit.deviations,
        )
        for name, fit in stored.backends.items()
    }
    return Fit(backends=backends)


def write_fit(fit: Fit, path: Path) -> None:
    encoded = msgspec.json.format(msgspec.json.encode(fit, order="deterministic"), indent=1)
    with atomic_path(path) as temporary:
        temporary.write_bytes(encoded + b"\n")


def fingerprint(footprint: Footprint, hardware: Hardware) -> int:
    """Equal for jobs that ask the same of the same card."""
    stages = [round(sum(terms.values())) for terms in footprint.terms.values()]
    return zlib.crc32(f"{hardware.card.name}{hardware.gpu_count}{stages}".encode())


def calibrated(fit: BackendFit, job: Job, hardware: Hardware, footprint: Footprint) -> Estimate:
    distances = coverage.beyond(coverage.traits(job, hardware), fit.ranges)
    if hardware.card.name not in fit.cards:
        distances["this card"] = 1
    distance = math.hypot(*distances.values())
    scale = fit.error_scale * (1 + _WIDENING_PER_DOUBLING * distance)
    missing_share = min(_MOST_MISSING, _MISSING_PER_DOUBLING * distance)
    coefficients, deviations = fit.coefficients, fit.deviations
    terms, deviations_mib = {}, {}
    for stage, nominal in footprint.terms.items():
        terms[stage] = {name: coefficients[name] * mib for name, mib in nominal.items()}
        if residual_mib := fit.residuals_mib.get(stage):
            terms[stage]["residual"] = residual_mib
        errors_mib = [deviations[name] * mib for name, mib in nominal.items()]
        modelled_mib = sum(mib for name, mib in nominal.items() if deviations[name])
        deviations_mib[stage] = math.hypot(
            scale * math.hypot(_SEED_NOISE_MIB, *errors_mib), missing_share * modelled_mib
        )
    basis, notes = _basis(fit, hardware, footprint, distances)
    return Estimate(
        terms=terms,
        deviations_mib=deviations_mib,
        basis=basis,
        admissions=footprint.admissions,
        kv_cache_mib=footprint.kv_cache_mib,
        host_mib=footprint.host_mib,
        notes=footprint.notes + notes,
    )


def _basis(
    fit: BackendFit, hardware: Hardware, footprint: Footprint, distances: Mapping[str, float]
) -> tuple[Basis, list[str]]:
    if not fit.cards or hardware.is_cpu:
        return "analytic", [f"No verl run on {hardware.card.backend} is in the fit: physics alone."]
    if distances:
        return "extrapolated", [f"Beyond the measured runs: {', '.join(distances)}."]
    return "measured" if fingerprint(footprint, hardware) in fit.measured else "interpolated", []
