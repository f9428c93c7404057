"""What the predictor says of one job on one kind of device."""

from typing import Literal

import msgspec

Label = Literal["within_margin", "above_margin", "memory_failure"]
Basis = Literal["measured", "interpolated", "extrapolated", "analytic"]


class Prediction(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    label: Label
    approved: bool
    """Safe enough to recommend."""
    p_fit: float
    """The chance that the run finishes within the margin."""
    peak_mib: float
    peak_low_mib: float
    peak_high_mib: float
    """With `peak_low_mib`, a 90% interval."""
    limiting_stage: str
    stages: dict[str, float]
    basis: Basis
    kv_cache_mib: float | None = None
    host_mib: float | None = None
    """Host RAM on one node."""
    refusal: str | None = None
    """The admission rule that fails the run, where one does."""
    shortfall_mib: float = 0.0
    """How far the peak is over the limit, or an admission rule from passing."""
    terms: dict[str, dict[str, float]] = {}
    """Stage to named term to MiB."""
    notes: list[str] = []
