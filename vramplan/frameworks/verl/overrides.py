"""A command's overrides: which of them a config refuses, and which release they are for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from vramplan.core.versions import installed, release
from vramplan.frameworks.verl import history, keys, renames
from vramplan.frameworks.verl.programs import Origin
from vramplan.frameworks.verl.settings import ACTOR, ROLLOUT
from vramplan.launch.hydra import parse_value
from vramplan.launch.hydra_config import flattened, merged
from vramplan.launch.shell.unknowns import is_known

_DEFERRING = "use_no_sync_for_gradient_accumulation"
_SYNC_MODE = f"{ROLLOUT}.mode=sync"
_LONGEST_DICT = 2000


class Override(NamedTuple):
    prefix: str
    key: str
    text: str

    @property
    def values(self) -> dict[str, Any]:
        """A value that is not known keeps its marks."""
        if self.prefix == "~" or not is_known(self.text):
            return {self.key: None if self.prefix == "~" else self.text}
        is_plain = len(self.text) < _LONGEST_DICT and "&" not in self.text  # YAML's anchors
        if self.text.startswith("{") and is_plain:
            try:
                spaced = re.sub(r":(?=[^\s/])", ": ", self.text)
                return dict(flattened({self.key: yaml.safe_load(spaced)}))
            except (yaml.YAMLError, ValueError, RecursionError):
                pass
        return {self.key: parse_value(self.text)}


def values_of(overrides: Sequence[Override]) -> dict[str, Any]:
    return {key: value for each in overrides for key, value in each.values.items()}


def base_of(start: Origin, version: str) -> dict[str, Any]:
    """The config before its overrides."""
    verls = history.defaults(start.tree, version) if start.verls is None else start.verls
    return merged(verls, start.own)


def refused(
    start: Origin, overrides: Sequence[Override], base: Mapping[str, Any]
) -> list[Override]:
    """The overrides of a key that the config lacks, and those that add one which it has."""
    values, present = dict(base), {*history.with_groups(base), *start.choices}
    found = []
    for each in overrides:
        is_checked = history.is_tracked(each.key) and not each.key.startswith(start.own_keys)
        is_lacking = not each.prefix and each.key not in present
        is_scalar = is_known(each.text) and not each.text.startswith(("[", "{"))
        is_twice = each.prefix == "+" and is_scalar and values.get(each.key) is not None
        found += [each] * (is_checked and (is_lacking or is_twice))
        values |= each.values
        present |= history.with_groups(each.values) if each.prefix else set()
    return found


def release_of(
    start: Origin, overrides: Sequence[Override], given: str | None
) -> tuple[str, list[str]]:
    """The user's; else that of a config at hand; else the one that keys show, with those keys."""
    if given:
        return history.release_for(start.tree, given), []
    if start.verls is None:
        version, proof = _inferred(start, overrides)
        return version, proof + ["fsdp_sft_trainer"] * (start.tree == "old_sft")
    own = {*start.verls, *start.own}
    nearest = history.nearest_release(start.tree, own)
    # The branch that left 0.9.0 has most keys of 0.9.1, and still defers its reductions.
    switches = {key for key in history.newest(start.tree) if key.endswith(_DEFERRING)}
    is_branch = nearest == "0.9.1" and not switches <= own
    return "0.9.0" if is_branch else nearest, []


def _inferred(start: Origin, overrides: Sequence[Override]) -> tuple[str, list[str]]:
    """Of the releases with the fewest objections: the installed one, else the newest.

    Micro-batches over all GPUs were deprecated in 0.2, so with those it is the oldest.
    """
    known, here = history.releases_of(start.tree), installed("verl")
    usual = history.release_for(start.tree, here) if here else known[-1]
    if not _objections(start, overrides, usual):
        return usual, []
    objections = {name: _objections(start, overrides, name) for name in known}
    # A script from between two releases has keys of the later one, and the earlier one's mode.
    ranks = {name: (_SYNC_MODE in found, len(found)) for name, found in objections.items()}
    best = [name for name in known if ranks[name] == min(ranks.values())]
    if usual in best:
        return usual, []
    if keys.ENGINE not in {*start.own, *values_of(overrides)}:  # It had a default until 0.6.
        best = [name for name in best if base_of(start, name).get(keys.ENGINE)] or best
    chosen = best[-1] if renames.OVER_ALL_GPUS.keys().isdisjoint(objections[usual]) else best[0]
    return chosen, [key for key in objections[usual] if key not in objections[chosen]]


def _objections(start: Origin, overrides: Sequence[Override], version: str) -> list[str]:
    """The keys that this release would stop at. A key of no release tells nothing."""
    base, verls = base_of(start, version), history.every_key()
    found = [
        each.prefix + each.key for each in refused(start, overrides, base) if each.key in verls
    ]
    values = base | values_of(overrides)
    is_sync = values.get(f"{ROLLOUT}.mode") == "sync"
    found += [_SYNC_MODE] * (is_sync and release(version) >= release(history.SERVERS_ONLY))
    is_dynamic = values.get(f"{ACTOR}.use_dynamic_bsz") is True
    if release(version) >= release(history.ENGINE_WORKERS) and not is_dynamic:
        found += [
            key
            for key in renames.OVER_ALL_GPUS
            if values.get(key) is not None and values.get(f"{key}_per_gpu") is None
        ]
    return found
