"""Hydra's YAML configs, composed into dotted keys.

Hydra itself would import the packages on a search path, and stop at the first file that is absent.
Here what is absent is reported, so that a framework can supply its own defaults for it.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from vramplan.core import InputError
from vramplan.core.files import is_file, read_text
from vramplan.core.yaml_files import load_yaml

MAX_FILES = 200
_MAX_HOPS = 20
_LONGEST_TEXT = 4096
_ENTRY = re.compile(r"(?:(override|optional) +)?([^@ ]+)(?:@(\S*))?")
_HEADER = re.compile(r"(?m)^# *@package +(\S+)")
_WHOLE = re.compile(r"\$\{(?:([\w.]+)|oc\.select: *([\w.]+) *(?:, *(.*))?)\}", re.DOTALL)
_INNER = re.compile(r"\$\{[\w.]+\}")
_WORDS = {"true": True, "false": False, "null": None, "{}": None}


@dataclass
class HydraConfig:
    values: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    """For each key, the file that has the last word."""
    choices: dict[str, str] = field(default_factory=dict)
    """The option of each config group: the overrides, and then the files' own."""
    absent: list[str] = field(default_factory=list)
    """The configs that are named and not found."""


def find_config(name: str, folders: Sequence[Path]) -> Path | None:
    paths = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    return next(filter(is_file, paths), None)


def compose_config(name: str, folders: Sequence[Path], choices: Mapping[str, str]) -> HydraConfig:
    """The config `name` with its defaults lists. `choices` may hold keys that name no group."""
    config, wanted, budget = HydraConfig(), dict(choices), iter(range(MAX_FILES))

    def merge(name: str, package: str) -> None:
        if (path := find_config(name, folders)) is None:
            config.absent.append(name.removesuffix(".yaml"))
            return
        if next(budget, None) is None:
            raise InputError(f"{path}: its defaults name over {MAX_FILES} files, or each other.")
        text = read_text(path)
        raw = dict(_parsed(path, text))
        if header := _HEADER.search(text):
            package = _package("", header[1])
        entries = list(_entries(raw.pop("defaults", None), posixpath.dirname(name), path))
        for keyword, group, _, option in entries:
            if keyword == "override":
                config.choices[group] = wanted.setdefault(group, option)
        for keyword, group, own_package, option in entries:
            if keyword == "_self_":
                own = dict(flattened(raw, package))
                config.values = merged(config.values, own)
                config.files |= dict.fromkeys(own, path)
            elif keyword == "config":
                merge(group, _package(package, own_package))
            elif keyword != "override" and not group.startswith("hydra/"):
                inner = _package(package, own_package)
                label = group if inner == group.replace("/", ".") else f"{group}@{inner}"
                option = config.choices[label] = wanted.get(label, option)
                option = _INNER.sub(lambda found: config.choices.get(found[0][2:-1], ""), option)
                chosen = f"{group}/{option}"
                if option != "None" and (keyword != "optional" or find_config(chosen, folders)):
                    merge(chosen, inner)

    merge(name, "")
    return config


@lru_cache(maxsize=MAX_FILES)
def _parsed(path: Path, text: str) -> Mapping[Any, Any]:
    """Once for each `text`, since every launch of a sweep composes the same files."""
    raw = load_yaml(path) or {}
    if not isinstance(raw, dict):
        raise InputError(f"{path} is not a mapping of keys to values.")
    return raw


def _entries(defaults: Any, folder: str, path: Path) -> Iterator[tuple[str, str, str, str]]:
    """Each keyword, group, package and option. The file's own keys are last unless placed."""
    listed: list[Any] = defaults if isinstance(defaults, list) else []
    listed = listed if "_self_" in listed else [*listed, "_self_"]
    for entry in listed:
        has_option = isinstance(entry, dict) and len(entry) == 1
        text, option = next(iter(entry.items())) if has_option else (entry, "")
        if not (match := _ENTRY.fullmatch(str(text))):
            raise InputError(f"{path}: {str(entry)[:80]} is not an entry of a defaults list.")
        group = posixpath.normpath(posixpath.join(folder, match[2])).lstrip("/")
        implied = match[2] if has_option else posixpath.dirname(match[2])
        package = implied.strip("./").replace("/", ".") if match[3] is None else match[3]
        keyword = "_self_" if text == "_self_" else (match[1] or "") if has_option else "config"
        yield keyword, group, package, str(option)


def _package(parent: str, own: str) -> str:
    if own.startswith("_global_"):
        parent, own = "", own.removeprefix("_global_").lstrip(".")
    return ".".join(part for part in (parent, own) if part not in ("", "_here_"))


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves by dotted keys. An empty group is a key without a value."""
    for name, value in tree.items():
        key = f"{prefix}.{name}" if prefix else str(name)
        if isinstance(value, dict) and value:
            yield from flattened(value, key)
        else:
            yield key, None if value in ({}, "???") else value


def merged(values: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """A later value replaces a group, and a later group a value. No value leaves a group be."""
    replaced = tuple(f"{key}." for key, value in later.items() if value is not None)
    kept = {key: value for key, value in values.items() if not key.startswith(replaced)} | {**later}
    groups = groups_of(kept)
    return {key: value for key, value in kept.items() if key not in groups}


def groups_of(keys: Iterable[str]) -> set[str]:
    parents = {key.rpartition(".")[0] for key in keys} - {""}
    return parents | groups_of(parents) if parents else parents


def interpolated(values: Mapping[str, Any]) -> dict[str, Any]:
    """Follows `${key}` and `${oc.select:key,default}`. Others, and circles, keep their `${`."""
    done: dict[str, Any] = {}

    def value_of(key: str, hops: int) -> Any:
        if key not in done:
            done[key] = values[key]  # What a circle finds.
            done[key] = follow(values[key], key, hops + 1)
        return done[key]

    def follow(text: Any, owner: str, hops: int) -> Any:
        if not (isinstance(text, str) and "${" in text) or hops > _MAX_HOPS:
            return text
        if not (whole := _WHOLE.fullmatch(text)):
            joined = _INNER.sub(lambda found: str(follow(found[0], owner, hops + 1)), text)
            return joined if len(joined) <= _LONGEST_TEXT else text
        key = whole[1] or whole[2]
        if dots := len(key) - len(key.lstrip(".")):
            key = ".".join([*owner.split(".")[:-dots], key[dots:]])
        if key in values:
            return value_of(key, hops)
        if any(each.startswith(f"{key}.") for each in values):
            return None  # A whole group, which no setting is.
        if whole[1]:
            return text
        default = (whole[3] or "null").strip("'\"")
        plain = int(default) if re.fullmatch(r"-?\d{1,18}", default) else default
        return follow(_WORDS.get(default.lower(), plain), owner, hops + 1)

    return {key: value_of(key, 0) for key in values}
