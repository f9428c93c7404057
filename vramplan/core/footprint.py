"""What a job needs by the physics, before uncertainty and the user's measurements are added."""

from dataclasses import dataclass, field
from typing import NamedTuple

Terms = dict[str, float]
"""Named sizes that add up: bytes in `vramplan.memory`, MiB in a footprint."""
Stages = dict[str, Terms]

STAGES_OF_ROLE = {
    "startup": ("loading", "load"),
    "rollout": ("generation",),
    "log_prob": ("log_probs", "reference", "precompute"),
    "update": ("training",),
    "weight_sync": ("refit",),
    "validation": ("evaluation",),
}
"""Logs and tables name the part of a run by its role. These stages have it under another name."""


class Prior(NamedTuple):
    """What is believed, before any measurement, of the factor on a term's nominal size."""

    mean: float
    deviation: float


@dataclass(frozen=True)
class Admission:
    """A check that a framework makes, and that fails the run whatever the peak."""

    stage: str
    need_mib: float
    available_mib: float
    message: str
    """Shown where the need is the larger: the cause, and what to change in which direction."""
    error_mib: float = 0.0
    """One standard deviation of the difference between the two sides."""
    is_kv_pool: bool = False
    """Whether `available_mib` is the KV pool: the one rule that a higher utilization helps."""


@dataclass(frozen=True)
class Footprint:
    terms: Stages
    """Stage, in the order of a run, to named term to MiB on one device. A stage is their sum."""
    admissions: tuple[Admission, ...] = ()
    kv_cache_mib: float | None = None
    host_mib: float | None = None
    """Host RAM on one node."""
    relative_error: float = 0.08
    """One standard deviation of an unmeasured formula, as a share of its peak."""
    notes: list[str] = field(default_factory=list)
    possible: Stages = field(default_factory=dict)
    """Cache that a run may add to a stage, and gives back before it fails. It raises only the
    interval's upper end."""
