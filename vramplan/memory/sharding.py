"""Weights, gradients and optimizer state on one device, under DDP, FSDP and ZeRO.

DDP and FSDP follow transformers 5.27 and accelerate 1.16; ZeRO follows DeepSpeed's documented
layout and default bucket sizes.
"""

from dataclasses import dataclass, field, replace

from vramplan.core import ModelShape, Settings, Terms
from vramplan.core.settings.trainer import OPTIMIZERS
from vramplan.core.versions import installed, release
from vramplan.memory.layers import Adapter
from vramplan.memory.weights import BF16, FP32, element_bytes, in_projections

# TRL's and accelerate's configs name no sizes, so DeepSpeed's defaults hold, not "auto".
_ZERO_BUCKET_ELEMENTS = 500_000_000
_ZERO3_LIVE_PARAMETERS = 1_000_000_000
_ZERO3_STEP_GROUP_PARAMETERS = 1_000_000_000
# The layer in use and the one prefetched. FSDP2 gathers into a buffer, and copies out of that.
_LAYERS_GATHERED = {"fsdp": 2, "fsdp2": 3}
# FSDP2 likewise copies a unit's gradients into the buffer that it reduces.
_GRADIENT_COPIES = {"fsdp": 1, "fsdp2": 2}
_ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}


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
    largest_trained_unit: int
    """Of the groups whose gradients are reduced together: a layer, or the output head."""

    @classmethod
    def of(
        cls,
        shape: ModelShape,
        adapter: Adapter | None,
        *,
        stored_bytes: int,
        compute_bytes: int,
        quantization: str = "none",
        double_quant: bool = False,
        dropped: int = 0,
    ) -> "Weights":
        """A model's weights. An adapter freezes all else; the head's `dropped` are not built."""
        parameters, projections = shape.parameters - dropped, in_projections(shape)
        projection_bytes = projections * element_bytes(quantization, stored_bytes, double_quant)
        base_bytes = projection_bytes + (parameters - projections) * stored_bytes
        largest = shape.largest_tensor_parameters
        widest = max(shape.largest_layer_parameters, largest)
        return cls(
            frozen_bytes=base_bytes if adapter else 0,
            trained=adapter.parameters if adapter else parameters,
            trained_element_bytes=adapter.element_bytes if adapter else stored_bytes,
            compute_element_bytes=compute_bytes,
            parameters=parameters,
            layer_parameters=shape.largest_layer_parameters,
            embedding_parameters=shape.embedding_parameters - dropped,
            largest_trained_tensor=adapter.rank * shape.intermediate_size if adapter else largest,
            largest_trained_unit=adapter.parameters // shape.layers if adapter else widest,
        )

    @property
    def trained_bytes(self) -> int:
        return self.trained * self.trained_element_bytes

    @property
    def total_bytes(self) -> float:
        return self.frozen_bytes + self.trained_bytes

    @property
    def is_plain_base(self) -> bool:
        """Whether there are frozen weights, and they are not quantised."""
        return self.frozen_bytes >= self.parameters * BF16

    @property
    def gathered_bytes(self) -> int:
        return self.parameters * self.compute_element_bytes


@dataclass(frozen=True, kw_only=True)
class TrainingState:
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
) -> TrainingState:
    """The state as transformers' trainer sets it up."""
    if settings.strategy in _ZERO_STAGES:
        state = _zero(weights, settings, devices)
    elif settings.strategy.startswith("fsdp"):
        state = _accelerate_fsdp(weights, settings, devices, accumulates)
    else:
        state = _replicated(weights, settings, devices, on_cpu)
    if on_cpu or not settings.optim.startswith("paged_"):
        return state
    # bitsandbytes keeps it in unified memory, which the driver moves to the host under pressure.
    paged = {"optimizer_state": 0, "paged_optimizer_state": state.resident["optimizer_state"]}
    return replace(state, resident=state.resident | paged)


def _accelerate_fsdp(
    weights: Weights, settings: Settings, devices: int, accumulates: bool
) -> TrainingState:
    """Under mixed precision accelerate converts the trained shards to fp32.

    For FSDP1 it has done so since 0.30. For FSDP2 it converted the frozen weights too until 1.12,
    and 1.13 dropped the converted copies.
    """
    accelerate = release(settings.accelerate_version or installed("accelerate") or "1.16")[:2]
    is_mixed = bool(settings.fp16) or settings.bf16 is not False
    is_second = settings.strategy == "fsdp2"
    upcasts = is_mixed and (accelerate != (1, 13) if is_second else accelerate >= (0, 30))
    if upcasts and is_second and accelerate < (1, 13) and weights.is_plain_base:
        weights = replace(weights, frozen_bytes=weights.parameters * FP32)
    state = fsdp_state(
        weights,
        devices,
        strategy=settings.strategy,
        master_bytes=FP32 if upcasts else weights.trained_element_bytes,
        optim=settings.optim,
        defers_reduction=accumulates and not settings.sync_each_batch,
        offloads=settings.parameter_offload,
    )
    # A unit's whole gradient is freed as its shard is made, so the two are never held together.
    beyond_shards = max(0, state.resident["unreduced_gradients"] - state.gradients)
    return replace(state, resident=state.resident | {"unreduced_gradients": beyond_shards})


def _optimizer_bytes(weights: Weights, optim: str, master_bytes: int) -> int:
    tensors, own_element_bytes = OPTIMIZERS[optim]
    return weights.trained * tensors * (own_element_bytes or master_bytes)


def _replicated(weights: Weights, settings: Settings, devices: int, on_cpu: bool) -> TrainingState:
    master_bytes = weights.trained_element_bytes
    # Unfused, torch updates all tensors at once on a GPU and one by one on the CPU.
    unfused = 2 * weights.largest_trained_tensor if on_cpu else weights.trained
    scratch = {"adamw_torch": unfused, "adafactor": 3 * weights.largest_trained_tensor}
    return TrainingState(
        resident={
            "weights": weights.total_bytes,
            "optimizer_state": _optimizer_bytes(weights, settings.optim, master_bytes),
            "ddp_buckets": weights.trained_bytes if devices > 1 else 0,
        },
        gradients=weights.trained_bytes,
        step_scratch=scratch.get(settings.optim, 0) * master_bytes,
        host=0 if on_cpu or devices == 1 else weights.total_bytes,
        reference={"reference_weights": weights.total_bytes},
    )


def fsdp_state(
    weights: Weights,
    devices: int,
    *,
    strategy: str,
    master_bytes: int,
    optim: str,
    defers_reduction: bool,
    offloads: bool = False,
) -> TrainingState:
    """Full sharding. `master_bytes` is an element of the trained shards and of their optimizer.

    With `defers_reduction`, gradients add up whole between the micro-batches.
    """
    compute_bytes = weights.compute_element_bytes
    trained_shard = weights.trained * master_bytes / devices
    weight_shard = weights.frozen_bytes / devices + trained_shard
    optimizer_shard = _optimizer_bytes(weights, optim, master_bytes) / devices
    reference_shard = weights.total_bytes / devices
    on_device = 0 if offloads else 1

    # The embeddings stay gathered through a whole pass.
    unit = _LAYERS_GATHERED[strategy] * weights.layer_parameters + weights.embedding_parameters
    gathered = min(unit, 2 * weights.parameters) * compute_bytes
    unreduced = weights.trained if defers_reduction else 0
    # TRL wraps a reference as a single FSDP2 unit: one buffer to gather in, one copy to use.
    one_unit = 2 * weights.gathered_bytes
    shards = weight_shard + optimizer_shard + trained_shard
    return TrainingState(
        resident={
            "weights": on_device * weight_shard,
            "optimizer_state": on_device * optimizer_shard,
            "unreduced_gradients": unreduced * compute_bytes,
        },
        gradients=on_device * trained_shard,
        gathered=gathered,
        reducing=_GRADIENT_COPIES[strategy] * weights.largest_trained_unit * compute_bytes,
        # Unfused, AdamW holds a square root of every second moment at once.
        step_scratch=on_device * trained_shard if optim == "adamw_torch" else 0,
        host=max(weights.total_bytes, (1 - on_device) * shards),
        reference={"reference_weights": on_device * reference_shard},
        reference_gathered=one_unit if strategy == "fsdp2" else gathered,
        host_reference=weights.total_bytes,
    )


def _zero(weights: Weights, settings: Settings, devices: int) -> TrainingState:
    """DeepSpeed holds the model in the compute type, and fp32 master weights with the optimizer."""
    stage, compute_bytes = _ZERO_STAGES[settings.strategy], weights.compute_element_bytes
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
    return TrainingState(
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
