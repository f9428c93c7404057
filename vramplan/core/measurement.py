"""One observed run: what the predictor learns from."""

from datetime import datetime, timezone
from typing import Any

import msgspec

from vramplan.core import migrations
from vramplan.core.hardware import Hardware, HardwareSpec
from vramplan.core.job import Job
from vramplan.core.prediction import Label
from vramplan.core.settings.builtin import OF_READING
from vramplan.core.shape import ModelShape
from vramplan.core.versions import package_of, releases, version_of

MEASUREMENT_VERSION = 2
SPEEDS = ("step_seconds", "stage_seconds", "tokens_per_second")


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    """A job and its outcome. With the model's shape, it stays usable where the folder is gone."""

    version: int = MEASUREMENT_VERSION
    kind: str
    framework: str
    model: str
    shape: ModelShape
    settings: dict[str, Any]
    hardware: HardwareSpec
    outcome: Label
    peak_mib: float | None = None
    """One device's peak. After a memory failure it is only a lower bound."""
    counters_mib: dict[str, float] | msgspec.UnsetType = msgspec.UNSET
    """Those of torch's `allocated` and `reserved` that a trainer's log gave. Without a peak, such a
    run shows only that it finished."""
    stages: dict[str, float] = {}
    failure_stage: str | None = None
    kv_cache_mib: float | None = None
    seconds: float | None = None
    """Of the whole trial or run, its start-up included."""
    step_seconds: float | None = None
    """A steady optimizer step, or RL step, of the job as `settings` describe it."""
    stage_seconds: dict[str, float] | None = None
    """That step by stage, where a table gives it."""
    tokens_per_second: float | None = None
    """One worker's steady speed in a built-in job: tokens generated, or else all input tokens."""
    timed_settings: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET
    """The batch and lengths of the timed steps, where they are not those of `settings`."""
    stack: dict[str, str] = {}
    """Software versions, kept apart from the card."""
    source: str = ""
    """`probe`, `run`, or the name of an imported file."""
    created: str = msgspec.field(default_factory=now)

    @classmethod
    def of(cls, job: Job, hardware: Hardware, outcome: Label, **observed: Any) -> "Measurement":
        """The job's, without the user's own text (system message, rubric, names of files).

        The versions are kept, so that it means the same beside other installed packages.
        """
        private = {"system", "stop", "rubric", "json_schema", "chat_template_kwargs"}
        private |= {"eval_data", "eval_split", *OF_READING}
        job = job.unless_given(job.tool.card_defaults(job, hardware))
        settings = {name: version_of(job, name) for name in releases(job)} | job.to_dict()
        return cls(
            kind=job.kind,
            framework=job.framework,
            model=job.model,
            shape=job.shape,
            settings={name: value for name, value in settings.items() if name not in private},
            hardware=hardware.to_spec(),
            outcome=outcome,
            **observed,
        )

    def timed_job(self) -> Job:
        """The job that its speed is of."""
        return self.job().replace(**self.timed_settings or {})

    def job(self) -> Job:
        job = Job(self.kind, self.model, self.framework, shape=self.shape, **self.settings)
        if self.version > 1:
            return job
        packages = releases(job).items()
        used = {name: self.stack.get(package_of(name), each.known) for name, each in packages}
        migrated = migrations.settings_from_v1(self.framework, self.settings)
        return job.replace(**used | migrated | dict(job.given))
