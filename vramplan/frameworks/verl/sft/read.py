"""A command that starts one of verl's SFT trainers, as a job."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from vramplan.core import DECLARATIONS, Hardware, InputError, Job, spelling
from vramplan.frameworks.verl import from_keys, history, keys, megatron_keys
from vramplan.frameworks.verl.compose import Composed
from vramplan.frameworks.verl.settings import ACTOR
from vramplan.frameworks.verl.sft.actor import as_actor
from vramplan.frameworks.verl.sft.rules import OF_NEWER_TRAINER
from vramplan.frameworks.verl.sft.settings import MAX_LENGTH, actors_key
from vramplan.frameworks.verl.tokens import step_lengths
from vramplan.launch.hydra import parse_value
from vramplan.launch.launches import Launch, split_flags
from vramplan.launch.reading import Reading

_OVER_ALL_GPUS = "data.micro_batch_size"


def as_actors(composed: Composed) -> Composed:
    """The config by the keys of the RL trainer's actor, so that one reader serves both."""
    is_megatron = composed.start.tree == "sft_megatron"
    moved = {
        key: actors
        for key in composed.effective
        if key in history.every_key() or megatron_keys.is_open(key)
        if (actors := actors_key(key, is_megatron))
    }

    def renamed(values: Mapping[str, Any]) -> dict[str, Any]:
        return {moved.get(key, key): value for key, value in values.items()}

    engine = composed.get("engine") or composed.start.choices.get("engine", "fsdp")
    chosen = {megatron_keys.ENGINE: "dp" if engine == "fsdp" else engine}
    # The two configs have other defaults for these.
    batch = {key: value for key, value in composed.effective.items() if key.startswith("data.")}
    view = replace(
        composed,
        effective=renamed(composed.effective) | chosen,
        values=renamed(batch | composed.values) | chosen,
        stated={moved.get(key, key) for key in composed.stated},
        doubts=renamed(composed.doubts),
        spellings={actors: composed.spelt(key) for key, actors in moved.items()}
        | {megatron_keys.ENGINE: "engine"},
    )
    view.base = renamed(composed.base)
    return view


def read(composed: Composed, launch: Launch) -> Reading:
    """`composed` is `as_actors`."""
    table, is_older = spelling.keys("sft", "verl"), composed.start.tree == "old_sft"
    found = from_keys.settings("grpo", composed)
    settings = {name: value for name, value in found.settings.items() if name in table}
    unresolved = {name: why for name, why in found.unresolved.items() if name in table}
    try:
        settings["max_length"] = DECLARATIONS["max_length"].read(
            composed.get(MAX_LENGTH), MAX_LENGTH
        )
    except InputError as error:
        why = composed.doubts.get(MAX_LENGTH)
        unresolved["max_length"] = f"{MAX_LENGTH}: {why}" if why else str(error)
    gpu_count, nodes = _gpus(composed, launch, unresolved)
    model = composed.values.get(keys.MODEL_PATH)
    is_total = composed.get(f"{ACTOR}.ppo_micro_batch_size_per_gpu") is None
    total = composed.get(_OVER_ALL_GPUS) if is_total else None
    return Reading(
        framework="verl",
        kind="sft",
        model=None if model is None else str(model),
        settings=settings | ({"fsdp_sft_trainer": True} if is_older else {}),
        stated={*found.stated & table.keys(), *["max_length"] * (MAX_LENGTH in composed.stated)},
        gpu_count=gpu_count,
        nodes=nodes,
        unresolved=unresolved,
        late_defaults=partial(_share_of, total) if type(total) is int else None,
        keyless={*OF_NEWER_TRAINER * is_older, *["actor_micro_batch"] * bool(total)},
    )


def _share_of(total: int, job: Job, hardware: Hardware) -> dict[str, Any]:
    ranks = step_lengths(as_actor(job), hardware.gpu_count).ranks
    return {"actor_micro_batch": max(1, int(total // ranks))}


def _gpus(
    composed: Composed, launch: Launch, unresolved: dict[str, str]
) -> tuple[int | None, int | None]:
    """torchrun's counts. Only the trainer that runs on Ray reads those of the config."""
    flags = {flag.name: flag for flag in split_flags(launch.launcher)[1] if flag.values}
    counts: list[int] = []
    for name, key in (("nproc_per_node", keys.GPUS_PER_NODE), ("nnodes", keys.NODES)):
        if launch.entry.removesuffix(".py").endswith("_ray"):
            name, value, why = key, composed.get(key), composed.doubts.get(key)
        elif flag := flags.get(name):
            name, value, why = f"--{name}", parse_value(flag.values[0]), flag.doubt
        else:
            value, why = 1 if counts else "auto", None
        if value in ("auto", "gpu"):
            return None, None
        if type(value) is not int or value < 1:
            unresolved["gpu_count"] = f"{name}: {why or f'{value!r} is not a count'}"
            return None, None
        counts.append(value)
    return counts[0] * counts[1], counts[1]
