"""What reading a user's file yields."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vramplan.core import Hardware, Job
from vramplan.core.epochs import Epochs
from vramplan.core.versions import release, version_of
from vramplan.launch.command import command_of


class LoggedCommand(NamedTuple):
    """A command that would start the job of a log."""

    words: list[str]
    versions: dict[str, str] = {}  # noqa: RUF012 (never changed)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A launch script or config in vramplan's words. None means that the file does not say."""

    framework: str
    kind: str
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """By vramplan's names. What the file leaves out has the framework's default, not ours."""
    stated: Set[str] = frozenset()
    """The settings that the file spells out."""
    kept: Set[str] = frozenset()
    """Tunable settings that no appended argument can undo."""
    least_versions: dict[str, str] = field(default_factory=dict)
    """Version settings, each with the first release that has the keys which the file uses."""
    data: str | None = None
    """The training data, as the file names it."""
    epochs: Epochs | None = None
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
    late_problems: Callable[[Job, Hardware], list[str]] | None = None
    """Those that depend on the hardware too."""
    unmodelled: list[str] = field(default_factory=list)
    """Each `key=value` that moves memory and that the prediction ignores."""
    most_growth: dict[str, float] = field(default_factory=dict)
    """Of `unmodelled`, by key: the most that it can add, as a share of the peak. 0 for one that
    only saves. One that is not here has no bound, so the job cannot pass."""
    most_growth_mib: dict[str, Callable[[Job, Hardware], float]] = field(default_factory=dict)
    """As `most_growth`, for a bound that is a size."""
    notes: list[str] = field(default_factory=list)
    keyless: Set[str] = frozenset()
    """Settings that the file's release has no key for, so that a fix must leave them."""
    respell: Callable[[dict[str, Any], Job, Hardware], dict[str, Any]] | None = None
    """Turns a job's `export.config` into the keys of the file's release."""

    def growth_mib(self, entry: str, job: Job, hardware: Hardware, peak_mib: float) -> float:
        """The bound on an entry of `unmodelled`."""
        key = entry.partition("=")[0]
        if size := self.most_growth_mib.get(key):
            return size(job, hardware)
        return self.most_growth.get(key, math.inf) * peak_mib

    def config(self, job: Job, hardware: Hardware) -> dict[str, Any]:
        """The job by the keys that this file's program takes."""
        values = command_of(job).export.config(job, hardware)
        return self.respell(values, job, hardware) if self.respell else values

    def job(self, model: str | None = None) -> Job:
        """With the settings that are known, and a version that the file's own keys call for."""
        known = {name: v for name, v in self.settings.items() if name not in self.unresolved}
        job = Job(self.kind, model or self.model or "", self.framework).replace(**known)
        least = self.least_versions.items()
        newer = {name: v for name, v in least if release(v) > release(version_of(job, name))}
        return job.replace(**newer)
