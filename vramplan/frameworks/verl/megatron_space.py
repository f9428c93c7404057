"""The layouts of Megatron that a verl search tries."""

from collections.abc import Callable

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks import axes
from vramplan.frameworks.verl import placement, timing, tokens
from vramplan.frameworks.verl.behaviour import behaviour
from vramplan.frameworks.verl.training import has_reference_model
from vramplan.memory import megatron_layouts
from vramplan.memory.lengths import cap_tokens
from vramplan.memory.timing.terms import nominal_seconds

# Of the usable memory. Far from the measured runs, a tight layout may not be approved.
_ROOM_SHARES = (0.85, 0.75, 0.6)
# Layouts are compared in passes of this size.
_USUAL_PASS_TOKENS = 8192
# Settings that only FSDP has, at the value that asks nothing of it.
_OF_FSDP: Tuning = {
    "sequence_parallel_size": 1,
    "activation_offload": False,
    "offload_policy": False,
}
_OF_FSDP |= {"fsdp_size": None, "dtype": "float32", "lora_target_modules": None}


def is_used(job: Job, hardware: Hardware) -> bool:
    """Left open, it trains a mixture of experts on several GPUs: FSDP gathers every expert."""
    settings = job.settings
    if "strategy" in job.given or settings.strategy == "megatron":
        return settings.strategy == "megatron"
    asks_for_fsdp = any(getattr(settings, name) != usual for name, usual in _OF_FSDP.items())
    gpus = placement.trainer_gpus(settings, hardware.gpu_count)
    return job.shape.experts > 0 and gpus > 1 and not asks_for_fsdp


def layouts(job: Job, hardware: Hardware, least_mib: Callable[[Tuning], float]) -> list[Tuning]:
    """The fastest layout for each amount of room, and the roomiest. There are too many to try."""
    trainers = placement.of_trainer(job.settings, hardware)
    fixed: Tuning = {"strategy": "megatron", "gradient_checkpointing": True}
    on_cpu = axes.grid(job, optimizer_cpu_fraction=[0.0] if job.settings.lora_rank else [0.0, 1.0])
    splits = megatron_layouts.layouts(job.replace(strategy="megatron"), trainers, cap_tokens(job))
    # verl's default is on, and it turns it off itself without tensor parallelism.
    splits = [split | {"tp_sequence_parallel": True} for split in splits]
    offered = axes.unpinned(job, (fixed | s | c for s in splits or [{}] for c in on_cpu))
    leanest = offloads(job)[-1]

    budget = max(_USUAL_PASS_TOKENS, cap_tokens(job))
    filled = job.replace(use_dynamic_bsz=True, ppo_max_token_len_per_gpu=budget)
    offered.sort(key=lambda layout: _update_seconds(filled.replace(**layout), hardware))
    sizes_mib: list[float] = []
    for layout in offered:
        sizes_mib.append(least_mib(layout | leanest))
        if sizes_mib[-1] < _ROOM_SHARES[-1] * hardware.limit_mib:
            break
    bounds_mib = (max(share * hardware.limit_mib, min(sizes_mib)) for share in _ROOM_SHARES)
    chosen = {next(i for i, mib in enumerate(sizes_mib) if mib <= most) for most in bounds_mib}
    return [offered[index] for index in sorted(chosen)]


def offloads(job: Job) -> list[Tuning]:
    """From nothing to everything. The weights' offload takes the gradients' buffer along."""
    reference = ["ref_parameter_offload"] * has_reference_model(job.settings)
    names = ["optimizer_offload", *reference, "parameter_offload"]
    steps = (names[:0], names[:-1], names)
    return axes.unpinned(job, ({name: name in step for name in names} for step in steps))


def _update_seconds(job: Job, hardware: Hardware) -> float:
    settings, lengths = job.settings, tokens.step_lengths(job, hardware.gpu_count)
    trainers = placement.of_trainer(settings, hardware)
    actor = timing.trained_model(job.shape, settings, trainers, behaviour(job))
    return nominal_seconds(timing.update(settings, lengths, actor))
