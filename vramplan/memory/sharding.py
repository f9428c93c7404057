"""Weights, gradients and optimizer state on one device, under DDP, FSDP and ZeRO.

DDP and FSDP follow transformers 5.27 and accelerate 1.16; ZeRO follows DeepSpeed's documented
layout and default bucket sizes.
"""

from dataclasses import dataclass, field

from vramplan.core.settings import Settings
from vramplan.core.settings.trainer import OPTIMIZERS
from vramplan.memory.layers import FP32

Terms = dict[str, float]
"""Bytes by name."""

_ZERO_BUCKET_ELEMENTS = 500_000_000
_ZERO3_LIVE_PARAMETERS = 1_000_000_000
_ZERO3_STEP_GROUP_PARAMETERS = 1_000_000_000
# The layer in use, the one prefetched, and the buffer that the next gather arrives in.
_FSDP_LAYERS_GATHERED = 3


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A whole model, before it is sharded. Counts are elements."""

    frozen_bytes: float
    trained: int
    trained_element_bytes: int
    compute_element_bytes: int
    parameters: int
    layer_parameters: int
    embedding_parameters: int
    largest_trained_tensor: int

    @property
    def trained_bytes(self) -> int:
        return self.trained * self.trained_element_bytes

    @property
    def total_bytes(self) -> float:
        return self.frozen_bytes + self.trained_bytes

    @property
    def gathered_bytes(self) -> int:
        return self.parameters * self.compute_element_bytes


@dataclass(frozen=True, kw_only=True)
class State:
    """Bytes on one device."""

    resident: Terms
    """From the first optimizer step on."""
    gradients: float
    """Once a backward pass has made them all."""
    gathered: float = 0
    """Whole copies of sharded weights, in any pass."""
    reducing: float = 0
    """Gradients on their way to other devices, in a backward pass."""
    step_scratch: float = 0
    host: float = 0
    """Host RAM of this device's process: what it offloads, or the model while it loads."""
    reference: Terms = field(default_factory=dict)
    """What a separate reference model would add to `resident`."""
    reference_gathered: float = 0
    host_reference: float = 0


def training_state(
    weights: Weights, settings: Settings, devices: int, accumulates: bool, on_cpu: bool
) -> State:
    if settings.strategy.startswith("zero"):
        return _zero(weights, settings, devices)
    if settings.strategy.startswith("fsdp"):
        return _fsdp(weights, settings, devices, accumulates)
    return _replicated(weights, settings, devices, on_cpu)


def _optimizer_bytes(weights: Weights, optim: str, element_bytes: int) -> int:
    tensors, own_element_bytes = OPTIMIZERS[optim]
    return weights.trained * tensors * (own_element_bytes or element_bytes)


def _replicated(weights: Weights, settings: Settings, devices: int, on_cpu: bool) -> State:
    element_bytes = weights.trained_element_bytes
    # Unfused, torch updates all tensors at once on a GPU and one by one on the CPU.
    unfused = 2 * weights.largest_trained_tensor if on_cpu else weights.trained
    scratch = {"adamw_torch": unfused, "adafactor": 3 * weights.largest_trained_tensor}
    return State(
        resident={
            "weights": weights.total_bytes,
            "optimizer_state": _optimizer_bytes(weights, settings.optim, element_bytes),
            "ddp_buckets": weights.trained_bytes if devices > 1 else 0,
        },
        gradients=weights.trained_bytes,
        step_scratch=scratch.get(settings.optim, 0) * element_bytes,
        host=0 if on_cpu or devices == 1 else weights.total_bytes,
        reference={"reference_weights": weights.total_bytes},
    )


def _fsdp(weights: Weights, settings: Settings, devices: int, accumulates: bool) -> State:
    """Mixed precision keeps trained shards in fp32, however the model was loaded."""
    compute_bytes = weights.compute_element_bytes
    trained_shard = weights.trained * FP32 / devices
    weight_shard = weights.frozen_bytes / devices + trained_shard
    optimizer_shard = _optimizer_bytes(weights, settings.optim, FP32) / devices
    reference_shard = weights.total_bytes / devices
    on_device = 0 if settings.parameter_offload else 1

    unit = _FSDP_LAYERS_GATHERED * weights.layer_parameters + weights.embedding_parameters
    gathered = min(unit, 2 * weights.parameters) * compute_bytes
    widest_unit = min(
        weights.trained, max(weights.layer_parameters, weights.largest_trained_tensor)
    )
    # Without a reduction after each pass, FSDP accumulates the gradients whole.
    unreduced = weights.trained if accumulates and not settings.sync_each_batch else 0
    # TRL wraps a reference as a single FSDP2 unit: one buffer to gather in, one copy to use.
    one_unit = 2 * weights.gathered_bytes
    shards = weight_shard + optimizer_shard + trained_shard
    return State(
        resident={
            "weights": on_device * weight_shard,
            "optimizer_state": on_device * optimizer_shard,
            "unreduced_gradients": unreduced * compute_bytes,
        },
        gradients=on_device * trained_shard,
        gathered=gathered,
        reducing=2 * widest_unit * compute_bytes,
        step_scratch=on_device * trained_shard if settings.optim == "adamw_torch" else 0,
        host=max(weights.total_bytes, (1 - on_device) * shards),
        reference={"reference_weights": on_device * reference_shard},
        reference_gathered=one_unit if settings.strategy == "fsdp2" else gathered,
        host_reference=weights.total_bytes,
    )


def _zero(weights: Weights, settings: Settings, devices: int) -> State:
    """DeepSpeed holds the model in the compute type, and fp32 master weights with the optimizer."""
    stage, compute_bytes = int(settings.strategy[-1]), weights.compute_element_bytes
    trained_bytes = weights.trained * compute_bytes
    model_bytes = min(weights.frozen_bytes, weights.gathered_bytes) + trained_bytes
    weight_shard = model_bytes / (devices if stage == 3 else 1)
    master_bytes = weights.trained * FP32
    optimizer_shard = (master_bytes + _optimizer_bytes(weights, settings.optim, FP32)) / devices
    gradient_shard = trained_bytes / (devices if stage > 1 else 1)
    step_gradients = master_bytes / devices
    if stage == 3:
        step_gradients = min(step_gradients, _ZERO3_STEP_GROUP_PARAMETERS * FP32)

    live = max(_ZERO3_LIVE_PARAMETERS, weights.embedding_parameters)
    gathered = min(weights.parameters, live) * compute_bytes if stage == 3 else 0
    weights_here = 0 if settings.parameter_offload else 1
    optimizer_here = 0 if settings.optimizer_offload else 1
    offloaded = (1 - weights_here) * weight_shard
    offloaded += (1 - optimizer_here) * (optimizer_shard + master_bytes / devices)
    return State(
        resident={
            "weights": weights_here * weight_shard,
            "optimizer_state": optimizer_here * optimizer_shard,
        },
        gradients=gradient_shard * (optimizer_here if stage > 1 else 1),
        gathered=gathered,
        reducing=_ZERO_BUCKET_ELEMENTS * compute_bytes,
        step_scratch=optimizer_here * step_gradients,
        host=max(weights.total_bytes if stage < 3 else 0, offloaded),
        reference={"reference_weights": weights_here * weight_shard},
        reference_gathered=gathered,
        host_reference=(1 - weights_here) * weight_shard,
    )
