"""The settings that a kind of job has in a framework, and the names that each goes by."""

from collections.abc import Mapping
from functools import cache

from vramplan.core.framework import framework_named
from vramplan.core.settings import DECLARATIONS, Key, Value

# vLLM's own names, which people use for an engine under any framework.
_ENGINE_NAMES = {
    "gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "tensor_parallel_size": "rollout_tp_size",
}


@cache
def keys(kind: str, framework: str) -> Mapping[str, Key]:
    """The framework's table of keys, for the settings of this kind of job."""
    table = framework_named(framework).settings.keys(kind)
    return {name: key for name, key in table.items() if kind in DECLARATIONS[name].jobs}


@cache
def defaults(kind: str, framework: str) -> Mapping[str, Value]:
    """Every setting that applies to this job, with its default."""
    tool = framework_named(framework)
    own, replaced = {*keys(kind, framework), *tool.releases}, tool.settings.defaults(kind)
    return {
        name: replaced.get(name, declared.default)
        for name, declared in DECLARATIONS.items()
        if kind in declared.jobs and (declared.shared or name in own)
    }


@cache
def spellings(kind: str, framework: str) -> Mapping[str, str]:
    """Every accepted key, mapped to its setting.

    Our own names win, then the framework's keys, then the last part of a dotted key, which is
    the first such key's in the table.
    """
    applicable = defaults(kind, framework)
    spelled = {own: name for name, key in keys(kind, framework).items() for own in key.names}
    endings = {own.rpartition(".")[2]: name for own, name in reversed(spelled.items())}
    accepted = _ENGINE_NAMES | endings | spelled | {name: name for name in applicable}
    return {key: name for key, name in accepted.items() if name in applicable}
