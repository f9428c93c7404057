"""What a job needs by the physics, before uncertainty and the user's measurements are added."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Admission:
    """A check that a framework makes, and that fails the run whatever the peak."""

    stage: str
    need_mib: float
    available_mib: float
    message: str
    """Shown where the need is the larger: the cause, and what to change in which direction."""


@dataclass(frozen=True)
class Footprint:
    terms: dict[str, dict[str, float]]
    """Stage, in the order of a run, to named term to MiB on one device. A stage is their sum."""
    admissions: tuple[Admission, ...] = ()
    kv_cache_mib: float | None = None
    host_mib: float | None = None
    """Host RAM on one node."""
    relative_error: float = 0.08
    """One standard deviation of an unmeasured formula, as a share of its peak."""
    notes: list[str] = field(default_factory=list)
