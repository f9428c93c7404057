"""TRL and NeMo RL in a script: a YAML file, and arguments that win over it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vramplan.core import dialects
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.frameworks import trl
from vramplan.frameworks.base import Reading
from vramplan.frameworks.launches import Flag, Launch, split_flags
from vramplan.frameworks.nemo_rl import export as nemo_rl
from vramplan.launch.hydra import parse_value, split_override
from vramplan.launch.shell.unknowns import first_unknown, is_known

_LAUNCHER_FLAGS = ("num_processes", "num_machines", "nproc_per_node", "nnodes", "config_file")
_MODEL_KEYS = ("model_name_or_path", "policy.model_name")
_GPU_KEYS = (
    "num_processes",
    "nproc_per_node",
    "nnodes",
    "cluster.gpus_per_node",
    "cluster.num_nodes",
)
# Each stands for, or switches, a setting of another name.
_DECISIVE_KEYS = ("use_peft", "load_in_4bit", "load_in_8bit", "deepspeed", "fsdp", "fsdp_config")


def read_config_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    if launch.kind is None:
        raise CannotJudgeError(f"{launch.span} starts {launch.entry}, which is not modelled.")
    values, doubts = _trl_flags(launch) if launch.framework == "trl" else _nemo_overrides(launch)
    if "config" in doubts:
        raise InputError(f"{launch.span}: --config is not known: {doubts['config']}.")
    path: Path | None = launch.find(str(values.pop("config"))) if "config" in values else None
    if launch.framework == "trl":
        reading = trl.read(path, env, values, launch.kind)
    elif path is None:
        raise InputError(f"{launch.span} names no YAML. Add the --config that NeMo RL should use.")
    else:
        reading = nemo_rl.read(path, env, values, launch.kind)
    return replace(
        reading,
        gpu_count=reading.gpu_count or _visible_gpus(launch),
        unresolved=reading.unresolved | _unresolved(launch.kind, launch.framework, doubts),
    )


def _trl_flags(launch: Launch) -> tuple[dict[str, Any], dict[str, str]]:
    """With those of `accelerate launch` or `torchrun` in front that say how many GPUs there are."""
    launcher = split_flags(launch.launcher)[1]
    flags = [
        replace(flag, values=flag.values[:1]) for flag in launcher if flag.name in _LAUNCHER_FLAGS
    ]
    flags += split_flags(launch.arguments)[1]
    values = {flag.name: _typed(flag) for flag in flags if not flag.doubt}
    for name in [name for name in values if name.startswith("no_") and values[name] is True]:
        values[name.removeprefix("no_")] = not values.pop(name)
    return values, {flag.name: flag.doubt for flag in flags if flag.doubt}


def _typed(flag: Flag) -> Any:
    if len(flag.values) != 1:
        return list(flag.values) or True
    if flag.values[0].startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(flag.values[0])
    return parse_value(flag.values[0])


def _nemo_overrides(launch: Launch) -> tuple[dict[str, Any], dict[str, str]]:
    texts: dict[str, str] = {}
    arguments = iter(argument.text for argument in launch.arguments)
    for text in arguments:
        if text == "--config":
            texts["config"] = next(arguments, "")
        elif parts := split_override(text.removeprefix("--")):
            texts[parts[1]] = parts[2]
    values = {key: parse_value(text) for key, text in texts.items() if is_known(text)}
    return values, {key: str(first_unknown(texts[key])) for key in texts.keys() - values.keys()}


def _unresolved(kind: str, framework: str, doubts: Mapping[str, str]) -> dict[str, str]:
    """Only the unknowns that bear on memory."""
    names = {
        **dialects.spellings(kind, framework),
        **dict.fromkeys(_MODEL_KEYS, "model"),
        **dict.fromkeys(_GPU_KEYS, "gpu_count"),
        **{key: key for key in _DECISIVE_KEYS},
    }
    return {names[key]: f"{key}: {why}" for key, why in doubts.items() if key in names}


def _visible_gpus(launch: Launch) -> int | None:
    """`trl` starts a process for each visible GPU."""
    devices = launch.call.visible_devices
    return len(devices.split(",")) if devices and is_known(devices) else None
