"""The plan: the one file that suggest writes, probe confirms and run executes."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from vramplan.core import guard, migrations
from vramplan.core.epochs import Epochs
from vramplan.core.errors import InputError
from vramplan.core.files import atomic_path, check_version
from vramplan.core.hardware import Hardware, HardwareSpec
from vramplan.core.job import Job
from vramplan.core.paths import is_hub_id, whole_path
from vramplan.core.prediction import Prediction
from vramplan.core.settings import Tuning

PLAN_VERSION = 3
MAX_TIMELINE_POINTS = 120
"""For each device. Writers thin a timeline to this, so a plan stays far under its size limit."""

Outcome = Literal["within_margin", "above_margin", "memory_failure", "timeout", "error"]


class _Record(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Candidate(_Record, kw_only=True):
    tuned: Tuning
    """What the planner chose, on top of the job's own settings."""
    prediction: Prediction
    why: str = ""


class Timeline(_Record, kw_only=True):
    """Memory over time: for each device, its MiB at evenly spaced moments."""

    step_seconds: float
    device_mib: list[list[int]]


class Trial(_Record, kw_only=True):
    tuned: Tuning
    outcome: Outcome
    peak_mib: float | None
    seconds: float
    context: str = ""
    """A digest of the job, hardware, software, input and command that it holds for."""
    rate: float | None = None
    """Steady tokens a second over all devices, where the trial measured it."""
    run_seconds: float | None = None
    """What the whole job would take at the trial's speed."""
    speed_error: float | None = None
    """One standard deviation of those two, as a share."""
    message: str = ""


class Confirmation(_Record, kw_only=True):
    tuned: Tuning
    peak_mib: float
    settings: dict[str, Any] = {}
    """Every setting of the trial, so that an edit of the plan shows on any machine."""
    context: str
    environment: dict[str, str]
    """The cards and the versions that it was confirmed on."""
    created: str


class RunRecord(_Record, kw_only=True):
    peak_mib: float | None
    seconds: float
    created: str
    rows: int | None = None
    failed: int | None = None
    exit_status: int | None = None


@dataclass
class Plan:
    job: Job
    """With the settings that the user pinned, and no others."""
    hardware: Hardware
    candidates: list[Candidate]
    """Best first; the nearest misses where nothing fits. A probe moves its winner to the front."""
    derived: dict[str, Any] = field(default_factory=dict)
    """Fixed settings that planning worked out: measured lengths, the effective batch."""
    data: Path | None = None
    notes: list[str] = field(default_factory=list)
    ways_out: list[str] = field(default_factory=list)
    """Where nothing fits: what would."""
    trials: list[Trial] = field(default_factory=list)
    confirmed: Confirmation | None = None
    last_run: RunRecord | None = None
    timeline: Timeline | None = None
    """Of the latest run, or of the trial that confirmed."""
    from_script: bool = False
    """Whether its job was read inside a script, which then gets no flags even if it takes some."""
    price: float | None = None
    """Of one GPU for an hour."""
    epochs: Epochs | None = None
    """Of the file that `check` made it from."""

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def fits(self) -> bool:
        return self.best.prediction.approved

    @property
    def base_job(self) -> Job:
        """The job with everything set but the tunables that are searched."""
        return self.job_with({})

    @property
    def tuned_job(self) -> Job:
        """The job as it would run."""
        return self.job_with(self.best.tuned)

    @property
    def settings(self) -> dict[str, Any]:
        return self.tuned_job.to_dict()

    def job_with(self, tuned: Tuning) -> Job:
        """The job with that tuning. Pinned settings win, so editing the file overrules it."""
        return self.job.unless_given(self.derived | tuned)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as YAML. Paths are stored whole, so it works from any folder."""
        from vramplan.core.yaml_files import dump_yaml

        model = Path(self.job.model).expanduser()
        stored = _PlanFile(
            version=PLAN_VERSION,
            job=self.job.kind,
            framework=self.job.framework,
            model=str(model.absolute()) if model.is_dir() else self.job.model,
            data=whole_path(self.data) if self.data else None,
            pinned=dict(self.job.given),
            hardware=self.hardware.to_spec(),
            **{name: getattr(self, name) for name in _STORED_AS_THEY_ARE},
        )
        plain = msgspec.json.decode(msgspec.json.encode(stored))
        text = dump_yaml(plain)
        with atomic_path(Path(path)) as temporary:
            temporary.write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        from vramplan.core.yaml_files import load_yaml

        path = Path(path)
        raw = load_yaml(path)
        if not looks_like_plan(raw):
            raise InputError(f"{path} is not a plan. Make one with `vramplan suggest ... --out`.")
        check_version(raw["version"], PLAN_VERSION, f"The plan {path}")
        try:
            stored = msgspec.convert(raw, _PlanFile, strict=False)
            plan = cls(
                job=Job(stored.job, stored.model, stored.framework).replace(**stored.pinned or {}),
                hardware=stored.hardware.build(),
                data=_beside(path, stored.data) if stored.data else None,
                **{name: getattr(stored, name) for name in _STORED_AS_THEY_ARE},
            )
            if stored.version == 1:
                plan._add_pinned(migrations.settings_from_v1(plan.job.framework, plan.job.given))
            for candidate in plan.candidates:
                plan.job_with(candidate.tuned)
        except (msgspec.ValidationError, InputError) as error:
            raise InputError(f"The plan {path} is not valid: {error}") from error
        if not plan.candidates:
            raise InputError(f"The plan {path} has no candidates. Run `vramplan suggest` again.")
        for named in filter(None, (plan.data, plan.base_job.settings.eval_data)):
            guard.will_read(Path(str(named)))
        return plan

    def _add_pinned(self, settings: Tuning) -> None:
        self.job = self.job.replace(**settings)
        if self.confirmed and self.confirmed.settings:
            self.confirmed.settings |= settings


def _beside(plan: Path, data: str) -> Path:
    beside = plan.parent / Path(data).expanduser()
    return Path(data) if is_hub_id(data) and not beside.exists() else beside


def looks_like_plan(raw: object) -> bool:
    """Whether loaded YAML is ours, rather than a framework's config."""
    return isinstance(raw, dict) and {"version", "job"} <= raw.keys()


class _PlanFile(_Record, kw_only=True):
    version: int
    job: str
    framework: str
    model: str
    data: str | None = None
    pinned: dict[str, Any] | None
    derived: dict[str, Any] = {}
    hardware: HardwareSpec
    price: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None
    epochs: Epochs | None = None
    confirmed: Confirmation | None = None
    notes: list[str] = []
    ways_out: list[str] = []
    candidates: list[Candidate]
    trials: list[Trial] = []
    last_run: RunRecord | None = None
    timeline: Timeline | None = None
    from_script: bool = False


_STORED_AS_THEY_ARE = [
    each.name for each in fields(Plan) if each.name not in ("job", "hardware", "data")
]
