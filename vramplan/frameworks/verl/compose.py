"""The config that a verl command line composes, by today's keys, and the release that it is for."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import yaml

from vramplan.core import Job
from vramplan.core.versions import installed, release
from vramplan.frameworks.verl import history, keys, renames
from vramplan.frameworks.verl.programs import Origin, start_of
from vramplan.frameworks.verl.settings import ACTOR, MODEL, ROLLOUT
from vramplan.launch.hydra import parse_value, split_override
from vramplan.launch.hydra_config import flattened, interpolated, merged
from vramplan.launch.launches import Launch
from vramplan.launch.shell.state import Argument
from vramplan.launch.shell.unknowns import first_unknown, is_known, is_unset

_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
_ENGINE_GROUPS = ("model_engine", "engine")
_DEFERRING = "use_no_sync_for_gradient_accumulation"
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
        if self.text.startswith("{") and len(self.text) < _LONGEST_DICT:
            try:
                spaced = re.sub(r":(?=[^\s/])", ": ", self.text)
                return dict(flattened({self.key: yaml.safe_load(spaced)}))
            except (yaml.YAMLError, ValueError, RecursionError):
                pass
        return {self.key: parse_value(self.text)}


@dataclass
class Composed:
    start: Origin
    overrides: list[Override]
    release: str = ""
    """The one in `history` whose keys and defaults these are."""
    proof: list[str] = field(default_factory=list)
    """The keys that show it not to be the newest."""
    oldest_release: str = ""
    """The first that has all its keys."""
    written: dict[str, Any] = field(default_factory=dict)
    """Every key in the program's own spelling, with its value."""
    effective: dict[str, Any] = field(default_factory=dict)
    """The same, with today's spellings added."""
    values: dict[str, Any] = field(default_factory=dict)
    """Those of `effective` that are stated, or that are not today's default."""
    stated: set[str] = field(default_factory=set)
    spellings: dict[str, str] = field(default_factory=dict)
    """By today's key, the program's own where that differs."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Keys whose value is not known, and why. The key "" is a whole argument."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def get(self, key: str) -> Any:
        return self.effective.get(key, keys.DEFAULTS.get(key))

    def is_before(self, version: str) -> bool:
        return release(self.release) < release(version)

    def spelt(self, key: str) -> str:
        return self.spellings.get(key, key)

    def counts_over_all_gpus(self, key: str) -> bool:
        """Whether this older key decides a micro-batch, in the place of its `_per_gpu`."""
        is_set = self.get(key) is not None or key in self.doubts
        is_taken = key in renames.OVER_ALL_GPUS and self.is_before(history.ENGINE_WORKERS)
        return is_set and is_taken and f"{key}_per_gpu" not in self.stated

    def samples_in_micro_batch(self, setting: str, job: Job) -> int:
        """Until there were `_per_gpu` keys, the policy's micro-batches counted prompts."""
        is_early = f"{ACTOR}.ppo_micro_batch_size_per_gpu" not in self.base
        counts_prompts = is_early and job.applies("rollout_n") and setting != "critic_micro_batch"
        return job.settings.rollout_n if counts_prompts else 1

    @cached_property
    def base(self) -> dict[str, Any]:
        """The config before its overrides."""
        return _base(self.start, self.release)

    @property
    def todays(self) -> Mapping[str, Any]:
        return history.newest(self.start.tree.removeprefix("old_"))


def compose(launch: Launch) -> Composed:
    flags, arguments = _hydra_flags(launch)
    texts = (split_override(argument.text) for argument in arguments)
    overrides = [Override(*parts) for parts in texts if parts]
    start = start_of(launch, flags, {each.key: each.text for each in overrides})
    engine = next((each.text for each in reversed(overrides) if each.key in _ENGINE_GROUPS), None)
    if "megatron" in (engine, start.choices.get("model_engine")) and start.tree in ("rl", "sft"):
        start.tree += "_megatron"
    composed = Composed(start, overrides, notes=start.notes)
    for argument in arguments:
        _note_stray(composed, argument)
    _choose_release(composed, launch.versions.get("verl_version"))
    _resolve(composed)
    return composed


def _hydra_flags(launch: Launch) -> tuple[dict[str, str], list[Argument]]:
    """Its flags by their long names, and the other arguments."""
    flags, arguments, remaining = {}, [], iter(launch.arguments)
    for argument in remaining:
        flag, equals, value = argument.text.partition("=")
        flag = _FLAGS.get(flag, flag)
        if flag in _FLAGS.values():
            flags[flag] = value if equals else next(remaining, Argument("")).text
        elif not flag.startswith("-"):
            arguments.append(argument)
    return flags, arguments


def _note_stray(composed: Composed, argument: Argument) -> None:
    text = argument.text
    if is_unset(text):
        variable = first_unknown(text).variable
        composed.notes.append(f"${variable} is not set, so it adds no overrides.")
    elif split_override(text):
        return
    elif is_known(text):
        composed.problems.append(
            f"{argument.span}: Hydra refuses the argument {text[:80]!r}, which is not "
            "key=value. Look for a stray space, also after a backslash."
        )
    else:
        composed.doubts[""] = str(first_unknown(text))


def _base(start: Origin, version: str) -> dict[str, Any]:
    verls = history.defaults(start.tree, version) if start.verls is None else start.verls
    return merged(verls, start.own)


def refused(composed: Composed, base: Mapping[str, Any]) -> list[Override]:
    """The overrides of a key that the config lacks, and those that add one which it has."""
    values, present = dict(base), set(history.with_groups(base))
    present |= {*composed.start.choices, *["engine", "optim"] * ("engine" in present)}
    found = []
    for each in composed.overrides:
        is_checked = history.is_tracked(each.key) and not each.key.startswith(
            composed.start.own_keys
        )
        is_lacking = not each.prefix and each.key not in present
        is_scalar = is_known(each.text) and not each.text.startswith(("[", "{"))
        is_twice = each.prefix == "+" and is_scalar and values.get(each.key) is not None
        found += [each] * (is_checked and (is_lacking or is_twice))
        values |= each.values
        present |= history.with_groups(each.values) if each.prefix else set()
    return found


def _objections(composed: Composed, version: str) -> list[str]:
    """The keys that this release would stop at. A key of no release tells nothing."""
    base = _base(composed.start, version)
    found = [
        each.prefix + each.key
        for each in refused(composed, base)
        if each.key in history.every_key()
    ]
    values = base | {key: v for each in composed.overrides for key, v in each.values.items()}
    if (
        release(version) >= release(history.SERVERS_ONLY)
        and values.get(f"{ROLLOUT}.mode") == "sync"
    ):
        found.append(f"{ROLLOUT}.mode=sync")
    is_dynamic = values.get(f"{ACTOR}.use_dynamic_bsz") is True
    if release(version) >= release(history.ENGINE_WORKERS) and not is_dynamic:
        found += [
            key
            for key in renames.OVER_ALL_GPUS
            if values.get(key) is not None and values.get(f"{key}_per_gpu") is None
        ]
    return found


def _choose_release(composed: Composed, given: str | None) -> None:
    """The user's; else that of a config at hand; else the newest with the fewest objections."""
    start = composed.start
    known = history.releases_of(start.tree)
    composed.oldest_release = known[0]
    if given:
        composed.release = history.release_for(start.tree, given)
    elif start.verls is not None:
        own = {*start.verls, *start.own}
        composed.release = history.nearest_release(start.tree, own)
        # The branch that left 0.9.0 has most keys of 0.9.1, and still defers its reductions.
        if composed.release == "0.9.1" and not _has_ending(own, _DEFERRING, start.tree):
            composed.release = "0.9.0"
    else:
        objections = {name: _objections(composed, name) for name in known}
        fewest = min(map(len, objections.values()))
        best = [name for name in known if len(objections[name]) == fewest]
        here = installed("verl")
        usual = history.release_for(start.tree, here) if here else known[-1]
        if (name := f"{ROLLOUT}.name") not in _stated(composed) and usual not in best:
            best = [each for each in best if _base(start, each).get(name)] or best
        composed.release, composed.oldest_release = usual if usual in best else best[-1], best[0]
        composed.proof = [k for k in objections[usual] if k not in objections[composed.release]]


def _has_ending(own: Collection[str], ending: str, tree: str) -> bool:
    """Also true of a tree that has no such key in any release."""
    return any(key.endswith(ending) for key in own) or not any(
        key.endswith(ending) for key in history.newest(tree)
    )


def _stated(composed: Composed) -> set[str]:
    return {*composed.start.own, *(key for each in composed.overrides for key in each.values)}


def _resolve(composed: Composed) -> None:
    overridden = {key: v for each in composed.overrides for key, v in each.values.items()}
    composed.written = interpolated(composed.base | overridden)
    stated = _stated(composed)
    composed.spellings = renames.old_spellings(composed.start.tree, composed.written, stated)
    effective = composed.written | {n: composed.written[o] for n, o in composed.spellings.items()}
    effective |= _implied(composed, effective)
    composed.stated = stated | {new for new, old in composed.spellings.items() if old in stated}
    usual = interpolated({**composed.todays, **{k: effective[k] for k in composed.stated}})
    for key, value in effective.items():
        is_megatron = key.endswith(".strategy") and value == "megatron"
        is_own = key in composed.stated or value != usual.get(key) or is_megatron
        if doubt := _doubt(value):
            value = None
            composed.doubts |= {key: doubt} if is_own else {}
        composed.effective[key] = value
        composed.values |= {key: value} if is_own else {}


def _implied(composed: Composed, values: Mapping[str, Any]) -> dict[str, Any]:
    """What a release or a trainer does without a key for it, said with today's keys."""
    if composed.start.tree == "old_sft":
        lacking = {"engine.strategy": "fsdp", "model.use_remove_padding": False}
        return {key: lacking[key] for key in lacking.keys() - values} | {
            "data.use_dynamic_bsz": False
        }
    if not composed.start.tree.startswith("rl"):
        return {}
    lacking = {
        "algorithm.use_kl_in_reward": values.get(f"{ACTOR}.use_kl_loss") is not True,
        f"{MODEL}.use_remove_padding": False,
        f"{ACTOR}.use_dynamic_bsz": False,
    }
    implied: dict[str, Any] = {key: lacking[key] for key in lacking.keys() - values}
    if composed.start.tree == "rl_megatron" and composed.is_before(history.ENGINE_WORKERS):
        packs = values.get(f"{ACTOR}.megatron.use_remove_padding", True)
        implied[f"{MODEL}.use_remove_padding"] = packs
    batches = (
        values.get("async_training.require_batches"),
        values.get(f"{ACTOR}.ppo_mini_batch_size"),
    )
    if type(batches[0]) is int and type(batches[1]) is int:
        implied["data.train_batch_size"] = batches[0] * batches[1]
    return implied


def _doubt(value: Any) -> str | None:
    if not isinstance(value, str):
        return None
    if not is_known(value):
        return str(first_unknown(value))
    return f"the interpolation {value[:80]} is not followed" if "${" in value else None
