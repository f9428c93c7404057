"""The job that a verl log holds: the config that it prints at its start, or Hydra's overrides."""

import ast
import re
from contextlib import suppress
from typing import Any

from vramplan.frameworks.verl import history
from vramplan.frameworks.verl.settings import ACTOR, ENTRY
from vramplan.launch.hydra import override
from vramplan.launch.hydra_config import flattened, interpolated
from vramplan.launch.reading import LoggedCommand

# What Ray, a launcher or a timestamp puts before the config's lines tells them from the others.
_CONFIG = re.compile(r"(?m)^(.{0,200}?)\{'actor_rollout_ref': ")
_OVERRIDES = re.compile(r"Error executing job with overrides: (\[.*\])")
_MOST_LINES = 5000
_LEAST_KEYS = 80  # Every release has more.


def command_in(log: str) -> LoggedCommand | None:
    if config := _printed_config(log):
        return _command_of(dict(flattened(config)))
    for found in _OVERRIDES.finditer(log):
        words = _literal(found[1])
        if isinstance(words, list) and any("actor_rollout_ref." in str(each) for each in words):
            return LoggedCommand(["python", "-m", ENTRY, *map(str, words)])
    return None


def _printed_config(log: str) -> Any:
    """pprint's lines, from the first to the one that closes the mapping."""
    if not (start := _CONFIG.search(log)):
        return None
    prefix, lines = re.sub(r"\d", "0", start[1]), list[str]()
    for line in log[start.start() :].split("\n", _MOST_LINES)[:_MOST_LINES]:
        head, text = line[: len(prefix)], line[len(prefix) :].rstrip()
        if re.sub(r"\d", "0", head) == prefix and (not lines or text.startswith(" ")):
            lines.append(text)
            if text.endswith("}"):
                return _literal("\n".join(lines))
    return None


def _literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return ast.literal_eval(text)
    return None


def _command_of(values: dict[str, Any]) -> LoggedCommand:
    """The overrides that turn the nearest release's defaults into those values."""
    is_megatron = values.get(f"{ACTOR}.strategy") == "megatron"
    tree = "rl_megatron" if is_megatron else "rl"
    if len(values) < _LEAST_KEYS:  # An excerpt, whose missing keys tell nothing of the release.
        return LoggedCommand(["python", "-m", ENTRY, *map(override, values, values.values())])
    version = history.nearest_release(tree, values)
    base = history.defaults(tree, version)
    copied = tuple(f"{key}." for key, value in base.items() if "${" in str(value))  # Whole groups.
    own = {
        key: value
        for key, value in values.items()
        if history.is_tracked(key) and value != {} and not key.startswith(copied)
    }
    leaders = {key: value for key, value in own.items() if "${" not in str(base.get(key))}
    followers = interpolated({**base, **leaders})
    changed = {
        key: value
        for key, value in own.items()
        if value != (base.get(key) if key in leaders else followers[key])
    }
    words = ["+" * (key not in base) + override(key, value) for key, value in changed.items()]
    config = ["--config-name", history.TREES[tree][0]] if is_megatron else []
    return LoggedCommand(["python", "-m", ENTRY, *config, *words], {"verl_version": version})
