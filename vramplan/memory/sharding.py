"""Weights, gradients and optimizer state on one device, under DDP, FSDP and ZeRO."""

from dataclasses import replace

from vramplan.core import Settings
from vramplan.memory.fsdp import accelerate_state
from vramplan.memory.state import BITSANDBYTES_8_BIT, TrainingState, Weights, optimizer_bytes
from vramplan.memory.weights import FP32
from vramplan.memory.zero import STAGES, zero_state


def training_state(
    weights: Weights,
    settings: Settings,
    devices: int,
    accumulates: bool,
    on_cpu: bool,
    *,
    forwards_twice: bool = False,
) -> TrainingState:
    """The state as transformers' trainer sets it up.

    `forwards_twice`: the same model makes a pass without gradients before each backward pass.
    """
    if settings.strategy in STAGES:
        state = zero_state(weights, settings, devices, accumulates, forwards_twice)
    elif settings.strategy.startswith("fsdp"):
        state = accelerate_state(weights, settings, devices, accumulates)
    else:
        state = _replicated(weights, settings, devices, on_cpu)
    if on_cpu or not settings.optim.startswith("paged_"):
        return state
    # bitsandbytes keeps it in unified memory, which the driver moves to the host under pressure.
    paged = {"optimizer_state": 0, "paged_optimizer_state": state.resident["optimizer_state"]}
    return replace(state, resident=state.resident | paged)


def _replicated(weights: Weights, settings: Settings, devices: int, on_cpu: bool) -> TrainingState:
    master_bytes = weights.trained_element_bytes
    # Unfused, torch updates all tensors at once on a GPU and one by one on the CPU.
    unfused = 2 * weights.largest_trained_tensor if on_cpu else weights.trained
    scratch = {"adamw_torch": unfused, "adafactor": 3 * weights.largest_trained_tensor}
    scratch_bytes = scratch.get(settings.optim, 0) * master_bytes
    if on_cpu and settings.optim in BITSANDBYTES_8_BIT:
        # Without a GPU kernel, a tensor's state is expanded to fp32 and updated out of place.
        in_8_bits = (
            weights.trained_projection if weights.is_tied else weights.largest_trained_tensor
        )
        widened = master_bytes < FP32
        scratch_bytes = FP32 * max(
            (5 + widened) * in_8_bits, (3 + widened) * weights.trained_embedding
        )
    return TrainingState(
        resident={
            "weights": weights.total_bytes,
            "optimizer_state": optimizer_bytes(weights, settings.optim, master_bytes),
            "ddp_buckets": weights.trained_bytes if devices > 1 else 0,
        },
        gradients=weights.trained_bytes,
        step_scratch=scratch_bytes,
        host=0 if on_cpu or devices == 1 else weights.total_bytes,
        reference={"reference_weights": weights.total_bytes},
    )
