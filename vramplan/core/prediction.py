"""What the predictor says of one job on one kind of device."""

from typing import Literal

import msgspec

Label = Literal["within_margin", "above_margin", "memory_failure"]
Basis = Literal["measured", "interpolated", "extrapolated", "analytic"]

BASES: dict[Basis, str] = {
    "measured": "This setting was run on this card.",
    "interpolated": "Runs like this one were measured.",
    "extrapolated": "The measured runs differ from this one.",
    "analytic": "No run of this kind was measured: formulas alone.",
}
HIGHEST_CHANCE: dict[Basis, float] = {"extrapolated": 0.95, "analytic": 0.9}
"""Where nothing similar was measured, a term may be missing altogether. These are chosen."""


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
    allocated_mib: float | None = None
    reserved_mib: float | None = None
    """The highest values of torch's two counters on a GPU, in the process that trains or serves."""
    kv_cache_mib: float | None = None
    host_mib: float | None = None
    """Host RAM on one node."""
    refusal: str | None = None
    """The admission rule that fails the run, where one does."""
    shortfall_mib: float = 0.0
    """How far the peak is over the limit, or an admission rule from passing."""
    terms: dict[str, dict[str, float]] = {}
    """Stage to named term to MiB."""
    step_seconds: float | None = None
    step_seconds_low: float | None = None
    step_seconds_high: float | None = None
    """One optimizer step, or one RL step, and its 90% interval. A built-in job's step is a row."""
    stage_seconds: dict[str, float] = {}
    """The step's time by stage."""
    tokens_per_second: float | None = None
    """Of a built-in job, over all workers: tokens generated, or else all input tokens."""
    notes: list[str] = []

    @property
    def p_fit_if_modelled(self) -> float:
        """`p_fit` without the doubt that its basis adds to every setting alike: for ranking."""
        return min(1.0, self.p_fit / HIGHEST_CHANCE.get(self.basis, 1))
