"""What the dispatcher needs from a set of workers, on this machine or on a cluster."""

from dataclasses import dataclass, field
from typing import Protocol

from vramplan.core import Job, VramplanError
from vramplan.core.work import Request, Result
from vramplan.devices.history import History


@dataclass
class Reply:
    """A worker's answer to one call. Token counts are for that call alone."""

    wants: int
    """Rows that it would take now."""
    results: list[Result] = field(default_factory=list)
    model_tokens: int = 0
    generated_tokens: int = 0
    notes: list[str] = field(default_factory=list)
    has_shrunk: bool = False
    """Whether the engine ran out of memory, and went on with smaller settings."""
    gpu_peaks_mib: list[float] = field(default_factory=list)
    """The peak of each of the worker's GPUs, by torch's own counters."""


@dataclass
class Death:
    """The news that a worker is gone, with whatever rows it held."""

    cause: str
    out_of_memory: bool = False
    error: VramplanError | None = None
    """A fault of the job itself, which another worker would meet too."""


Event = Reply | Death


class Pool(Protocol):
    """Workers numbered from 0. Each takes one call at a time and answers it with one event."""

    device_names: list[str]

    @property
    def memory(self) -> History: ...

    def arrange(self, devices_per_replica: int) -> int:
        """Share the devices out, begin to watch them, and return the number of workers."""

    def load(self, worker: int, job: Job) -> None:
        """Load the model, in a new process if the last one died."""

    def advance(self, worker: int, requests: list[Request]) -> None:
        """Add rows, and compute for a moment."""

    def wait(self, timeout_seconds: float) -> list[tuple[int, Event]]: ...

    def stop(self, worker: int) -> None:
        """End a worker that does not answer. No event follows."""

    def close(self) -> None:
        """End every worker. It may be called again."""
