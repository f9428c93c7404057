"""A command that starts LLaMA-Factory: its YAML, its overrides or flags, and its GPUs."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vramplan.core import InputError
from vramplan.core.files import is_file
from vramplan.core.yaml_files import load_yaml
from vramplan.frameworks.llama_factory import history
from vramplan.frameworks.trainer import fields as shared
from vramplan.launch.launches import Entry, Launch, split_flags
from vramplan.launch.shell.unknowns import first_unknown, is_known, is_unset, without_marks

_CLI = re.compile(r"(?:^|/)(?:llamafactory-cli|lmf|llamafactory[./]cli(?:\.py)?)$")
_LAUNCHER = re.compile(r"(?:^|/)llamafactory[./]launcher(?:\.py)?$")
_COMMANDS = {
    "train": None,
    **{kind: kind for kind in ("sft", "dpo", "rm")},  # of the v1 trainer
    **dict.fromkeys(("api", "chat", "eval", "export", "merge", "webchat", "webui"), "serve"),
}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_LONGEST_VALUE = 4096


@dataclass
class Passed:
    """What a command hands to the trainer."""

    path: Path | None = None
    values: dict[str, Any] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def recognise(word: str, following: str) -> Entry | None:
    """The stage is in the config. Commands that train nothing count as servers beside a trainer."""
    if _CLI.search(word) and following in _COMMANDS:
        return Entry(_COMMANDS[following], f"llamafactory-cli {following}", words=2)
    return Entry(None, word) if _LAUNCHER.search(word) else None


def takes(program: Launch) -> bool:
    """Its own `src/train.py`, or a program that is given the same keys."""
    try:
        keys = passed(program).values
    except InputError:
        return False
    trains = not {"stage", "do_train"}.isdisjoint(keys)
    return trains and history.is_its_own(keys) and not history.is_v1(keys)


def takes_flags(launch: Launch) -> bool:
    """Whether it is given `--key value`, and not a YAML and `key=value`. The two do not mix."""
    return bool(launch.arguments) and launch.arguments[0].text.startswith("-")


def refuses_overrides(launch: Launch) -> str | None:
    if is_on(launch, "USE_V1"):
        return "No trial is written for LLaMA-Factory's v1 trainer. Use `vramplan check` on it."
    if takes_flags(launch):
        return (
            f"{launch.span}: LLaMA-Factory takes overrides only after a YAML. Move the flags into "
            'one, and start it as `llamafactory-cli train FILE.yaml "$@"`.'
        )
    if history.release_given({}) < history.TAKES_OVERRIDES_SINCE:
        return "LLaMA-Factory takes overrides from 0.9.3 on, and an older one is installed."
    return None


def passed(launch: Launch) -> Passed:
    if takes_flags(launch):
        return Passed(None, *shared.flag_values(split_flags(launch.arguments)[1]))
    name, *rest = [argument.text for argument in launch.arguments] or [""]
    if not is_known(name):
        raise InputError(f"{launch.span}: the config is not known: {first_unknown(name)}.")
    if not name.endswith(_CONFIG_SUFFIXES):
        raise InputError(f"{launch.span}: LLaMA-Factory takes a YAML, or flags.")
    path = launch.config_file({"config": name}, {}) or Path(name)
    path = path if is_file(path) else shared.beside(launch, {}).find(name) or path
    found = Passed(path, load(path))
    for text in (each for each in rest if not is_unset(each)):
        key, equals, value = text.partition("=")
        if not is_known(key):
            found.doubts["arguments"] = str(first_unknown(key))
        elif key.startswith("-"):
            found.problems.append(f"After a YAML, LLaMA-Factory takes key=value, not {key}.")
        elif not is_known(value):
            found.doubts[key.partition(".")[0]] = str(first_unknown(value))
            found.values.pop(key, None)
        elif equals:
            found.doubts.pop(key, None)
            found.values = _merged(found.values, key.split(".")[:8], _typed(key, value))
    return found


def load(path: Path) -> dict[str, Any]:
    loaded = load_yaml(path)
    if not isinstance(loaded, dict):
        raise InputError(f"{path} is no config of LLaMA-Factory: that is one flat mapping.")
    return {str(key): value for key, value in loaded.items()}


def is_on(launch: Launch, variable: str) -> bool:
    return without_marks(launch.call.variables.get(variable, "")).lower() in ("true", "y", "1")


def is_cli(launch: Launch) -> bool:
    return launch.entry.startswith("llamafactory-cli")


def gpus(launch: Launch) -> tuple[int | None, int | None, str | None]:
    """All GPUs and the nodes, as far as the variables say, and why they are not known."""
    if not is_cli(launch):
        return shared.visible_gpus(launch), None, None
    counts = {name: launch.call.variables.get(name) for name in ("NPROC_PER_NODE", "NNODES")}
    for name, text in counts.items():
        if text and not (text.isdecimal() and len(text) < 7 and int(text)):
            return None, None, f"{name}: {text if is_known(text) else first_unknown(text)}"
    per_node, nodes = (int(text) if text else None for text in counts.values())
    per_node = per_node or shared.visible_gpus(launch)
    return per_node and per_node * (nodes or 1), nodes, None


def _typed(key: str, text: str) -> Any:
    """OmegaConf reads an override's value as YAML."""
    try:
        if len(text) > _LONGEST_VALUE or re.search(r"[\[{,:]\s*\*\w", text):
            return text
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{key}={text[:200]}: not valid YAML.") from error


def _merged(values: Any, path: list[str], value: Any) -> Any:
    if not path:
        return values | value if isinstance(values, dict) and isinstance(value, dict) else value
    values = values if isinstance(values, dict) else {}
    return values | {path[0]: _merged(values.get(path[0]), path[1:], value)}
