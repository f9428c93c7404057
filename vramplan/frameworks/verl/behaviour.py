"""What each release of verl does differently to memory, read from its wheels of 0.2 to 0.9.1."""

from typing import Literal, NamedTuple

from vramplan.core import Job
from vramplan.core.versions import release, version_of
from vramplan.frameworks.verl.settings import is_megatron

# 0.10.0.dev0, on which the A100 runs were made, branched from 0.9.0 and is older than 0.9.1.
_SAME_AS = {"0.10.0.dev0": "0.9.0"}
_MEASURED_MINORS = ((0, 9), (0, 10))
_ENGINE_WORKERS = (0, 8)  # Until then the default was `fsdp_workers.py` with `dp_actor.py`.

Order = Literal["data", "length", "finish"]


class Behaviour(NamedTuple):
    order: Order
    """Of a rank's sequences: as in the data, sorted by length, or as their rollouts finished."""
    divides_in_place: bool
    """The logits, by the temperature, through a view: autograd then copies them three times."""
    copies_logits: bool
    """To divide them by the temperature."""
    defers_reduction: bool
    """Gradients stay whole between micro-batches."""
    keeps_reference_root: bool
    """The reference's embeddings stay gathered after its pass."""
    summons_by_layer: bool
    """`layered_summon` works under FSDP1. From 0.9 it finds no adapter, and summons to the CPU."""
    has_engine_process: bool
    has_bucket: bool
    pads_to_caps: bool
    """Where padding is not removed. Later workers pad to a micro-batch's longest sequence."""
    takes_ragged_passes: bool
    """FSDP's last log-prob pass may be smaller than the others."""
    takes_any_mini_batch: bool
    """Also one above the train batch, which is then a single update."""
    compiles_entropy: bool
    """From 0.8 the switch is the FSDP engine's."""
    offloads_reference: bool
    """Megatron's. Unless it is told, it follows the actor from 0.7, and stays before that."""
    serves_reward_model: bool
    """With an inference engine. Until 0.7.1 it was a forward pass in the trainer's process."""


def behaviour(job: Job) -> Behaviour:
    settings, name = job.settings, version_of(job, "verl_version")
    version = release(_SAME_AS.get(name, name))
    is_v1 = version >= (0, 9) and settings.use_v1 is not False
    is_090 = version == (0, 9, 0)
    is_scaled = settings.rollout_temperature not in (None, 1)
    defers = settings.use_no_sync_for_gradient_accumulation
    is_older = version < _ENGINE_WORKERS
    compiles = settings.actor_torch_compile if is_older else settings.use_torch_compile
    follows = settings.parameter_offload and version >= (0, 7)
    offloads = settings.ref_parameter_offload
    return Behaviour(
        order="finish" if is_v1 else "length" if version >= (0, 6, 1) else "data",
        divides_in_place=version < (0, 9) and not settings.use_fused_kernels,
        copies_logits=is_090 or (version > (0, 9, 0) and is_scaled),
        defers_reduction=is_090 if defers is None else defers,
        keeps_reference_root=version >= _ENGINE_WORKERS,
        summons_by_layer=version < (0, 9),
        has_engine_process=version >= (0, 7),
        pads_to_caps=is_older,
        takes_ragged_passes=is_older and not is_megatron(settings),
        takes_any_mini_batch=version < (0, 3),
        has_bucket=version >= (0, 7, 1),
        compiles_entropy=compiles is not False,
        offloads_reference=follows if offloads is None else offloads,
        serves_reward_model=version >= (0, 7, 1),
    )


def steps_from_measured(job: Job) -> int:
    """0 for the measured minor releases, 1 for another, 2 where the workers are other code."""
    version = release(version_of(job, "verl_version"))
    return (version[:2] not in _MEASURED_MINORS) + (version < _ENGINE_WORKERS)
