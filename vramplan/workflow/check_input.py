"""What `check` is given: a plan, a launch script, or a YAML of TRL or NeMo RL."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vramplan.core import DECLARATIONS, Hardware, InputError, Job
from vramplan.core.files import read_text
from vramplan.core.plan import Plan, looks_like_plan
from vramplan.core.yaml_files import load_yaml
from vramplan.launch import edits
from vramplan.launch.command import commands
from vramplan.launch.launches import Launch
from vramplan.launch.other_tools import refuse_their_config
from vramplan.launch.reading import Reading
from vramplan.launch.scripts import read_script
from vramplan.launch.shell.syntax import SourceText

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_STARTS_AS_YAML = re.compile(r"(?:[ \t]*(?:#(?!!).*|---)?\n)*[\w-]+:\s")
_FLAGS = {"model": "--model", "gpu_count": "--gpus"}


@dataclass(frozen=True)
class CheckedFile:
    path: Path
    reading: Reading
    launch: Launch | None = None
    plan: Plan | None = None
    is_editable: bool = True
    """A log is not."""

    def require(self, supplied: Collection[str]) -> None:
        """Refuse a file that leaves values open which the user has not supplied, naming each."""
        unresolved = dict(self.reading.unresolved)
        if not self.reading.model:
            unresolved.setdefault("model", "the file names no model")
        lines = []
        for name, why in unresolved.items():
            way = _FLAGS.get(name, f"--set {name}=VALUE" if name in DECLARATIONS else None)
            hint = f" To set it directly: {way}" if way else ""
            if name not in supplied:
                lines.append(f"  - {why.rstrip('.')}.{hint}")
        if lines:
            listing = "\n".join(lines)
            raise InputError(f"{self.path} is not run, and leaves these values open:\n{listing}")

    def diff(
        self, before: tuple[Job, Hardware], after: tuple[Job, Hardware], added: Collection[str]
    ) -> str:
        """The edit from one to the other. `added` are settings to write even where equal."""
        if not self.is_editable:
            return ""
        if self.plan:
            return self._yaml_diff(_plan_changes(before, after))
        job = after[0]
        old, new = self.reading.config(*before), self.reading.config(*after)
        spelled = {name: key.names for name, key in job.keys.items() if key.names}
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
        return edits.yaml_diff(SourceText(read_text(self.path), str(self.path), self.path), changes)


def read_file(path: Path, env: Mapping[str, str], versions: Mapping[str, str] = {}) -> CheckedFile:
    """`versions` are the version settings that the user gave."""
    if path.suffix.lower() == ".py":
        raise InputError(f"{path} is a program. Give the shell script that starts it, or its YAML.")
    if path.suffix.lower() not in _YAML_SUFFIXES and not _STARTS_AS_YAML.match(read_text(path)):
        return CheckedFile(path, *read_script(path, env, versions))
    raw = load_yaml(path)
    if looks_like_plan(raw):
        plan = Plan.load(path)
        return CheckedFile(path, _plan_reading(plan), plan=plan)
    if isinstance(raw, dict):
        refuse_their_config(str(path), raw)
    for tool in commands() if isinstance(raw, dict) else ():
        if reading := tool.reader().read_config(path, raw, env):
            return CheckedFile(path, reading)
    raise InputError(
        f"{path} holds no settings that vramplan knows. Give a plan, a launch script, or a "
        "trainer's YAML with keys such as model_name_or_path or policy."
    )


def _plan_reading(plan: Plan) -> Reading:
    return Reading(
        framework=plan.job.framework,
        kind=plan.job.kind,
        model=plan.job.model,
        settings=dict(plan.tuned_job.given),
        epochs=plan.epochs,
        gpu_count=plan.hardware.gpu_count,
        nodes=plan.hardware.nodes,
        cpus=plan.hardware.cpus,
        host_memory_mib=plan.hardware.host_memory_mib,
    )


def _plan_changes(before: tuple[Job, Hardware], after: tuple[Job, Hardware]) -> dict[str, Any]:
    """A fix by the keys of a plan's file. Settings are pinned, to win over the candidates."""
    old = before[0].to_dict()
    changes = {f"pinned.{k}": v for k, v in after[0].to_dict().items() if old.get(k) != v}
    if after[1].gpu_count != before[1].gpu_count:
        changes |= {"hardware.gpu_count": after[1].gpu_count, "hardware.nodes": after[1].nodes}
    return changes
