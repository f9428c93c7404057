"""What `check` is given: a plan, a launch script, or a YAML of TRL or NeMo RL."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vramplan import frameworks
from vramplan.core import dialects
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.core.files import load_yaml, read_text
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.plan import Plan, looks_like_plan
from vramplan.core.settings import DECLARATIONS
from vramplan.frameworks import edits, trl
from vramplan.frameworks.base import Reading
from vramplan.frameworks.launches import Launch
from vramplan.frameworks.nemo_rl import export as nemo_rl
from vramplan.frameworks.scripts import read_script
from vramplan.launch.shell.syntax import Source

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_STARTS_AS_YAML = re.compile(r"(?:[ \t]*(?:#(?!!).*|---)?\n)*[\w-]+:\s")
_FLAGS = {"model": "--model", "gpu_count": "--gpus"}


@dataclass(frozen=True)
class CheckedFile:
    path: Path
    reading: Reading
    launch: Launch | None = None
    plan: Plan | None = None

    def job(self, model: str | None) -> Job:
        """Only the settings that are known. `require` says whether that is enough."""
        reading = self.reading
        known = {k: v for k, v in reading.settings.items() if k not in reading.unresolved}
        return Job(reading.kind, model or reading.model or "", reading.framework).replace(**known)

    def require(self, supplied: Collection[str]) -> None:
        """Names every value that the file leaves open and the user has not supplied."""
        unresolved = dict(self.reading.unresolved)
        if not self.reading.model:
            unresolved.setdefault("model", "the file names no model")
        lines = []
        for name, why in unresolved.items():
            way = _FLAGS.get(name, f"--set {name}=VALUE" if name in DECLARATIONS else None)
            if name not in supplied:
                lines.append(
                    f"  - {why.rstrip('.')}." + (f" To set it directly: {way}" if way else "")
                )
        if lines:
            listing = "\n".join(lines)
            raise InputError(f"{self.path} is not run, and leaves these values open:\n{listing}")

    def diff(
        self, before: tuple[Job, Hardware], after: tuple[Job, Hardware], added: Collection[str]
    ) -> str:
        """The edit from one to the other. `added` are settings to write even where equal."""
        if self.plan:
            return self._yaml_diff(_plan_changes(before, after))
        job = after[0]
        config = frameworks.get(job.framework).config
        old, new = config(*before), config(*after)
        spelled = dialects.keys(job.kind, job.framework)
        forced = {spelled[name][0] for name in added if name in spelled}
        changes = {key: new[key] for key in new if new[key] != old.get(key) or key in forced}
        changes |= self.reading.repairs
        if self.launch:
            return edits.script_diff(self.launch, changes)
        written = load_yaml(self.path)
        own = {
            keys[0]: key for keys in spelled.values() for key in reversed(keys) if key in written
        }
        return self._yaml_diff({own.get(key, key): value for key, value in changes.items()})

    def _yaml_diff(self, changes: Mapping[str, Any]) -> str:
        return edits.yaml_diff(Source(read_text(self.path), str(self.path), self.path), changes)


def read_file(path: Path, env: Mapping[str, str]) -> CheckedFile:
    if path.suffix.lower() == ".py":
        raise InputError(f"{path} is a program. Give the shell script that starts it, or its YAML.")
    if path.suffix.lower() not in _YAML_SUFFIXES and not _STARTS_AS_YAML.match(read_text(path)):
        return CheckedFile(path, *read_script(path, env))
    raw = load_yaml(path)
    if looks_like_plan(raw):
        plan = Plan.load(path)
        return CheckedFile(path, _plan_reading(plan), plan=plan)
    if not isinstance(raw, dict):
        raise InputError(f"{path} holds no settings. Give a plan, or a YAML of TRL or NeMo RL.")
    if "actor_rollout_ref" in raw:
        raise CannotJudgeError(
            f"{path} is a Hydra config of verl, which is not read. Give the launch script, or "
            "describe the job to `vramplan suggest` with --set."
        )
    reader = nemo_rl if raw.keys() & {"policy", "defaults"} else trl
    return CheckedFile(path, reader.read(path, env))


def _plan_reading(plan: Plan) -> Reading:
    return Reading(
        framework=plan.job.framework,
        kind=plan.job.kind,
        model=plan.job.model,
        settings=dict(plan.tuned_job.given),
        gpu_count=plan.hardware.gpu_count,
        nodes=plan.hardware.nodes,
        cpus=plan.hardware.cpus,
        host_memory_mib=plan.hardware.host_memory_mib,
    )


def _plan_changes(before: tuple[Job, Hardware], after: tuple[Job, Hardware]) -> dict[str, Any]:
    """A pinned setting wins over the candidates, so that is where a fix goes."""
    old = before[0].to_dict()
    changes = {f"pinned.{k}": v for k, v in after[0].to_dict().items() if old.get(k) != v}
    if after[1].gpu_count != before[1].gpu_count:
        changes |= {"hardware.gpu_count": after[1].gpu_count, "hardware.nodes": after[1].nodes}
    return changes
