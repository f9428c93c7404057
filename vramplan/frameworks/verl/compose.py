"""The config that a verl command line composes, by today's keys, and the release that it is for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vramplan.core import CannotJudgeError, InputError, Job
from vramplan.core.versions import release
from vramplan.frameworks.verl import history, keys, renames
from vramplan.frameworks.verl.overrides import Override, base_of, release_of, values_of
from vramplan.frameworks.verl.programs import Origin, start_of
from vramplan.frameworks.verl.settings import ACTOR, MODEL
from vramplan.launch.hydra import split_override
from vramplan.launch.hydra_config import interpolated
from vramplan.launch.launches import Launch
from vramplan.launch.shell.state import Argument
from vramplan.launch.shell.unknowns import first_unknown, is_known, is_unset

_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
_ENGINE_GROUPS = ("model_engine", "engine")
_FIRST_TURN = "data.max_start_length"
_LONGEST_KEY = 500


@dataclass
class Composed:
    start: Origin
    overrides: list[Override]
    release: str = ""
    """The one in `history` whose keys and defaults these are."""
    proof: list[str] = field(default_factory=list)
    """The keys that show it not to be the newest."""
    written: dict[str, Any] = field(default_factory=dict)
    """Every key in the program's own spelling, with its value."""
    effective: dict[str, Any] = field(default_factory=dict)
    """The same, with today's spellings added."""
    values: dict[str, Any] = field(default_factory=dict)
    """Those of `effective` that are stated, or that are not today's default."""
    stated: set[str] = field(default_factory=set)
    spellings: dict[str, str] = field(default_factory=dict)
    """By today's key, the program's own where that differs."""
    absorbed: set[str] = field(default_factory=set)
    """A fork's keys whose effect is said with verl's."""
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

    @property
    def has_reference(self) -> bool:
        return bool(self.get(f"{ACTOR}.use_kl_loss") or self.get("algorithm.use_kl_in_reward"))

    @cached_property
    def base(self) -> dict[str, Any]:
        """The config before its overrides."""
        return base_of(self.start, self.release)

    @property
    def todays(self) -> Mapping[str, Any]:
        return history.newest(self.start.tree.removeprefix("old_"))


def compose(launch: Launch) -> Composed:
    flags, arguments = _hydra_flags(launch)
    texts = (split_override(argument.text) for argument in arguments)
    overrides = [Override(*parts) for parts in texts if parts]
    if any(len(each.key) > _LONGEST_KEY for each in overrides):
        raise InputError(f"{launch.span} has a key of over {_LONGEST_KEY} characters.")
    start = start_of(launch, flags, {each.key: each.text for each in overrides})
    unread = (each for each in overrides if "@" in each.key and each.key not in start.choices)
    if (group := next(unread, None)) and not launch.is_lenient:
        raise CannotJudgeError(
            f"{launch.span} replaces {group.key} with a config that is not here."
        )
    engine = next((each.text for each in reversed(overrides) if each.key in _ENGINE_GROUPS), None)
    chosen = (engine, *map(start.choices.get, _ENGINE_GROUPS))
    if "megatron" in chosen and start.tree in ("rl", "sft"):
        start.tree += "_megatron"
    composed = Composed(start, overrides, notes=start.notes)
    for argument in arguments:
        _note_stray(composed, argument)
    given = launch.versions.get("verl_version")
    composed.release, composed.proof = release_of(start, overrides, given)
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
        elif not flag.startswith("-") or "." in flag:  # No flag of Hydra's has a dot.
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
            "key=value. Look for a stray space or dash, also after a backslash."
        )
    else:
        composed.doubts[""] = str(first_unknown(text))


def _resolve(composed: Composed) -> None:
    overridden = values_of(composed.overrides)
    composed.written = interpolated(composed.base | overridden)
    stated = {*composed.start.own, *overridden}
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
    if _FIRST_TURN in values:
        # Search-R1 and its forks cut the first prompt to that, and all later turns to the other.
        implied["data.max_prompt_length"] = values[_FIRST_TURN]
        implied["data.max_response_length"] = values.get("data.max_prompt_length")
        composed.absorbed = {_FIRST_TURN, "data.max_obs_length", "max_turns"}
        composed.notes.append(
            f"As in Search-R1, {_FIRST_TURN} is taken to cap the prompt, and "
            "data.max_prompt_length all turns and search results after it."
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
