"""A job: what to run, on which model, with which settings."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from vramplan.core import guard, spelling
from vramplan.core.errors import InputError, did_you_mean
from vramplan.core.framework import MODULES, Framework, framework_named, frameworks
from vramplan.core.models import load_shape
from vramplan.core.settings import DECLARATIONS, Key, Settings, Value
from vramplan.core.settings.declare import KINDS
from vramplan.core.shape import ModelShape

_DECLARED = Settings()


class Job:
    """`Job("grpo", model="Qwen/Qwen2.5-7B-Instruct", lora_rank=64)`.

    Settings take our names or the framework's own. One that is given is pinned: the planner
    searches only the others. None counts as not given. A job never changes; see `replace`.
    `shape` stands in for a model that cannot be looked up.
    """

    def __init__(
        self,
        kind: str,
        model: str | os.PathLike[str],
        framework: str | None = None,
        *,
        shape: ModelShape | None = None,
        **settings: Any,
    ) -> None:
        self.kind = _read_kind(kind)
        self.model = os.fspath(model).strip()
        self.framework = _read_framework(self.kind, framework)
        self.given: Mapping[str, Any] = self._read_settings(settings)
        self._shape = shape
        guard.will_load(self.model)

    @cached_property
    def settings(self) -> Settings:
        return _DECLARED.changed(**self._values())

    @property
    def tool(self) -> Framework:
        """The framework itself, where `framework` is its name."""
        return framework_named(self.framework)

    @property
    def keys(self) -> Mapping[str, Key]:
        return spelling.keys(self.kind, self.framework)

    @property
    def title(self) -> str:
        """`grpo in verl`; of a built-in job, its kind."""
        return self.kind if self.tool.runs_here else f"{self.kind} in {self.framework}"

    @property
    def shape(self) -> ModelShape:
        return self._shape or load_shape(self.model, self.settings.trust_remote_code)

    def replace(self, **changes: Any) -> Job:
        """A copy with these settings given too; None takes one back."""
        job = object.__new__(Job)
        job.kind, job.model, job.framework = self.kind, self.model, self.framework
        job._shape = self._shape
        changed = {self.setting_name(key) for key in changes}
        kept = {name: value for name, value in self.given.items() if name not in changed}
        job.given = kept | self._read_settings(changes)
        return job

    def without(self, names: Iterable[str]) -> Job:
        """A copy with these settings taken back, where it has them."""
        return self.replace(**dict.fromkeys(filter(self.applies, names)))

    def unless_given(self, settings: Mapping[str, Any]) -> Job:
        """A copy with those of these settings that it does not give already."""
        return self.replace(**settings).replace(**self.given)

    def applies(self, name: str) -> bool:
        """Whether this kind of job, in this framework, has that setting."""
        return name in spelling.defaults(self.kind, self.framework)

    def to_dict(self) -> dict[str, Any]:
        """Every setting of this job that has a value, defaults included."""
        return {name: value for name, value in self._values().items() if value is not None}

    def setting_name(self, key: str) -> str:
        """Our name for a key in any accepted spelling."""
        accepted = spelling.spellings(self.kind, self.framework)
        plain = key if key in accepted else key.strip().lstrip("+-").replace("-", "_").lower()
        if plain not in accepted:
            raise InputError(self._unknown_key_message(key, plain))
        return accepted[plain]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.given.items())
        return f"Job({self.kind!r}, model={self.model!r}, framework={self.framework!r}{settings})"

    def _identity(self) -> tuple[object, ...]:
        return self.kind, self.model, self.framework, frozenset(self.given.items())

    def _values(self) -> dict[str, Any]:
        usual = spelling.defaults(self.kind, self.framework)
        return {**usual, **self.given, **self.tool.implied(self.given)}

    def _read_settings(self, settings: Mapping[str, Any]) -> dict[str, Value]:
        values: dict[str, Value] = {}
        for key, raw in settings.items():
            name = self.setting_name(key)
            value = None if raw is None else DECLARATIONS[name].read(raw, key)
            if value is None:
                continue
            if values.setdefault(name, value) != value:
                raise InputError(f"{name} is given twice, as {values[name]} and {value}. Keep one.")
        return values

    def _unknown_key_message(self, key: str, plain: str) -> str:
        unknown = f"{key} is not a setting of {self.title}."
        for other in frameworks(self.kind):
            if plain in spelling.spellings(self.kind, other.name):
                return f"{unknown} Drop it, or use --for {other.name}."
        hint = did_you_mean(plain, spelling.spellings(self.kind, self.framework))
        return f"{unknown}{hint} `vramplan settings {self.kind}` lists them."


def _read_kind(kind: str) -> str:
    name = str(kind).strip().lower()
    if name not in KINDS:
        raise InputError(f"Unknown job {kind!r}. Choose one of {', '.join(KINDS)}.")
    return name


def framework_name(typed: str) -> str:
    return typed.strip().lower().replace("_", "-")


def _read_framework(kind: str, framework: str | None) -> str:
    name = framework_name(framework or next(frameworks(kind)).name)
    if name not in MODULES or kind not in framework_named(name).kinds:
        known = ", ".join(each.name for each in frameworks(kind))
        raise InputError(f"vramplan does not plan {kind} for {framework}. It does for: {known}.")
    return name
