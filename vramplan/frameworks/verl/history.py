"""The keys and defaults of each release of verl, and which release a set of keys is for."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from vramplan.core.paths import DATA_DIR
from vramplan.core.versions import release

CONFIG_FOLDER = "verl/trainer/config"
HISTORY_FILE = DATA_DIR / "verl_configs.json"
ABSENT = "(absent)"
TREES: dict[str, tuple[str, dict[str, str]]] = {
    "rl": ("ppo_trainer", {}),
    "rl_megatron": ("ppo_megatron_trainer", {}),
    "sft": ("sft_trainer_engine", {}),
    "sft_megatron": ("sft_trainer_engine", {"engine": "megatron", "optim": "megatron"}),
    "old_sft": ("sft_trainer", {}),
}
"""Each by its config's name, and the options of config groups that choose it."""

ENGINE_WORKERS = "0.8.0"
"""The first release whose workers take no micro-batch over all GPUs, and none for the critic."""
SERVERS_ONLY = "0.7.0"
"""The first without `mode=sync`. From here an engine takes requests of the whole context."""

_UNTRACKED = re.compile(r"profil|nsight|_target_$|^(?:hydra|transfer_queue|skip|ray_kwargs)\.")


def is_tracked(key: str) -> bool:
    """Whether the history has such keys. Profilers and the like would double its size."""
    return not _UNTRACKED.search(key)


@cache
def _history() -> Any:
    return json.loads(HISTORY_FILE.read_bytes())


@cache
def releases_of(tree: str) -> tuple[str, ...]:
    """Those that have the tree, oldest first."""
    return tuple(name for name in _history()["releases"] if defaults(tree, name))


@cache
def defaults(tree: str, version: str) -> Mapping[str, Any]:
    """As the YAML has them, with interpolations. `version` is one of the history's."""
    order = _history()["releases"]
    reached = set(order[: order.index(version) + 1])
    values = {
        key: next((value for name, value in reversed(moves.items()) if name in reached), ABSENT)
        for key, trees, moves in _history()["keys"]
        if tree in trees.split()
    }
    return {key: value for key, value in values.items() if value != ABSENT}


def newest(tree: str) -> Mapping[str, Any]:
    return defaults(tree, releases_of(tree)[-1])


@cache
def every_key() -> frozenset[str]:
    """Of any release and tree, groups included."""
    return with_groups([key for key, _, _ in _history()["keys"]])


def with_groups(keys: Collection[str]) -> frozenset[str]:
    from vramplan.launch.hydra_config import groups_of  # It imports PyYAML, which is slow.

    return frozenset({*keys, *groups_of(keys)})


def release_for(tree: str, version: str) -> str:
    """The history's release that stands for any version: the last up to it, in its minor if any."""
    known = releases_of(tree)
    minor = [name for name in known if release(name)[:2] == release(version)[:2]]
    earlier = [name for name in minor or known if release(name) <= release(version)]
    return earlier[-1] if earlier else (minor or known)[0]


def nearest_release(tree: str, keys: Collection[str]) -> str:
    """The release that a whole config, as of a fork or a checkout, differs from least."""
    own = {key for key in keys if key in every_key()}
    return min(releases_of(tree), key=lambda name: len(own ^ defaults(tree, name).keys()))
