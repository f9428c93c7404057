"""Each framework's spelling of the settings, and its defaults.

A dialect module has `keys(kind)`, which maps a setting to the framework's keys (the first is the
one that exporters write), and `defaults(kind)`, which replaces declared defaults.
"""

from collections.abc import Mapping
from functools import cache

from vramplan.core.dialects import builtin, nemo_rl, trl, verl, vllm
from vramplan.core.settings import DECLARATIONS, Value

_DIALECTS = {"verl": verl, "trl": trl, "nemo-rl": nemo_rl, "vllm": vllm, "builtin": builtin}

FRAMEWORKS = {
    "grpo": ("verl", "trl", "nemo-rl"),
    "ppo": ("verl",),
    "dpo": ("trl", "nemo-rl"),
    "rm": ("trl", "nemo-rl"),
    "sft": ("trl", "nemo-rl"),
    "serve": ("vllm",),
    "generate": ("builtin",),
    "precompute": ("builtin",),
}
"""The frameworks that run each kind of job; the first is its default."""


@cache
def keys(kind: str, framework: str) -> Mapping[str, tuple[str, ...]]:
    """The framework's keys for each setting that it has one for."""
    return dict(_DIALECTS[framework].keys(kind))


@cache
def defaults(kind: str, framework: str) -> Mapping[str, Value]:
    """Every setting that applies to this job, with its default."""
    replaced = _DIALECTS[framework].defaults(kind)
    return {
        name: replaced.get(name, declared.default)
        for name, declared in DECLARATIONS.items()
        if kind in declared.jobs and framework in (declared.frameworks or [framework])
    }


@cache
def spellings(kind: str, framework: str) -> Mapping[str, str]:
    """Every accepted key, mapped to its setting.

    Our own names win, then the framework's keys, then the last part of a dotted key where that
    is unambiguous, then vLLM's names for the engine's settings.
    """
    applicable = defaults(kind, framework)
    spelled = {key: name for name, own in keys(kind, framework).items() for key in own}
    endings: dict[str, set[str]] = {}
    for key, name in spelled.items():
        endings.setdefault(key.rpartition(".")[2], set()).add(name)
    short = {ending: names.pop() for ending, names in endings.items() if len(names) == 1}
    engine = {key: name for name, own in vllm.keys("serve").items() for key in own}
    accepted = engine | short | spelled | {name: name for name in applicable}
    return {key: name for key, name in accepted.items() if name in applicable}
