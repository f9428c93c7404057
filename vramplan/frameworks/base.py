"""What every framework module offers, and what reading a user's file yields."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A launch script or config in vramplan's words. None means that the file does not say."""

    framework: str
    kind: str
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """By vramplan's names. What the file leaves out has the framework's default, not ours."""
    data: str | None = None
    """The training data, as the file names it."""
    card: str | None = None
    gpu_count: int | None = None
    """Over all nodes."""
    nodes: int | None = None
    cpus: int | None = None
    """On one node, as is `host_memory_mib`."""
    host_memory_mib: int | None = None
    unresolved: dict[str, str] = field(default_factory=dict)
    """A setting's name, "model" or "gpu_count", and why its value is not known."""
    missing: dict[str, str] = field(default_factory=dict)
    """A setting that the framework demands and the file lacks, and the problem to report."""
    late_defaults: Callable[[Job, Hardware], dict[str, Any]] | None = None
    """The framework's defaults that depend on the model or the card."""
    repairs: dict[str, Any] = field(default_factory=dict)
    """By the framework's keys: what to write into the file to end its `problems`."""
    problems: list[str] = field(default_factory=list)
    """Broken rules that only the file shows, such as a required key left out."""
    unmodelled: list[str] = field(default_factory=list)
    """Each `key=value` that moves memory and that the prediction ignores."""
    notes: list[str] = field(default_factory=list)


class Framework(Protocol):
    """The functions of a framework's module."""

    TRIAL_STEPS: int

    def config(self, job: Job, hardware: Hardware) -> dict[str, Any]:
        """The job by the framework's own keys, dotted where its config nests."""

    def overrides(self, job: Job, hardware: Hardware) -> list[str]:
        """Arguments for the framework's command: quoted for Hydra if need be, not for a shell."""

    def launch_text(self, job: Job, hardware: Hardware) -> str:
        """Text to paste into a shell."""

    def trial_overrides(self, job: Job, hardware: Hardware, scratch: Path) -> list[str]:
        """Arguments for a few worst-case steps that leave nothing outside `scratch`."""

    def trial_doubt(self, job: Job, log: Path, scratch: Path) -> str | None:
        """Why the log does not prove that the overrides took effect and steps ran, if so."""
