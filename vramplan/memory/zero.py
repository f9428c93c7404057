"""One device's share under DeepSpeed's ZeRO stages 1 to 3.

Follows DeepSpeed 0.20, and is checked against it by benchmarks/oracle. The model is held in the
compute type, and fp32 master weights with the optimizer.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vramplan.core import Settings, Terms
from vramplan.memory.state import (
    Moment,
    TrainingState,
    Weights,
    is_mixed_precision,
    optimizer_bytes,
)
from vramplan.memory.weights import FP32

STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}
_FP64 = 8


class Sizes(NamedTuple):
    """Elements, under DeepSpeed's names."""

    reduce_bucket_size: int
    prefetch_bucket_size: int
    max_reuse_distance: int
    sub_group_size: int


# TRL's and accelerate's configs name no sizes, so DeepSpeed's defaults hold, and not "auto".
DEFAULT_SIZES = Sizes(500_000_000, 50_000_000, 1_000_000_000, 1_000_000_000)


def zero_state(
    weights: Weights, settings: Settings, devices: int, accumulates: bool, forwards_twice: bool
) -> TrainingState:
    zero = _Zero(weights, settings, devices, accumulates)
    return zero.sharded_model(forwards_twice) if zero.stage == 3 else zero.whole_model()


@dataclass(frozen=True)
class _Zero:
    weights: Weights
    settings: Settings
    devices: int
    accumulates: bool

    @property
    def stage(self) -> int:
        return STAGES[self.settings.strategy]

    @property
    def shard(self) -> float:
        """Trained elements on each device."""
        return self.weights.trained / self.devices

    @property
    def gradient_bytes(self) -> int:
        """Without mixed precision, even a 16-bit model's gradients are gathered in fp32."""
        return self.weights.compute_element_bytes if is_mixed_precision(self.settings) else FP32

    @property
    def bucket(self) -> int:
        """Allocated in full, however little is trained."""
        return DEFAULT_SIZES.reduce_bucket_size * self.gradient_bytes

    @property
    def optimizer_here(self) -> bool:
        return not self.settings.optimizer_offload

    @property
    def embedding_gradient(self) -> int:
        return self.weights.trained_embedding * self.weights.compute_element_bytes

    @property
    def in_layer_transit(self) -> float:
        """A tied head's waiting gradient, the newest gradient, and a bucket's reordered copy."""
        copy = min(self.bucket, self.weights.trained * self.gradient_bytes)
        newest = self.weights.trained_projection * self.weights.compute_element_bytes
        return self.weights.is_tied * self.embedding_gradient + newest + copy

    @property
    def reused_elements(self) -> float:
        """Of the last layers: those whose next use, beyond the head and back, is near enough."""
        room = DEFAULT_SIZES.max_reuse_distance - self.weights.vocabulary_parameters
        # Tensors are kept and prefetched whole.
        prefetched = DEFAULT_SIZES.prefetch_bucket_size + 1.5 * self.weights.projection_parameters
        return room / 2 + prefetched if room > 0 else 0

    def step_scratch(self, group: float, largest_gradient: float) -> float:
        """A group's gradients are joined and widened, after their norms were taken in fp64."""
        joined = self.gradient_bytes + (FP32 if self.gradient_bytes < FP32 else 0)
        # Unfused, AdamW holds a square root of every second moment beside the fp32 gradients.
        updating = 2 * FP32 if self.settings.optim == "adamw_torch" and self.stage == 3 else 0
        scratch = max(group * max(joined, updating), largest_gradient * _FP64)
        return self.optimizer_here * scratch

    def placed(self) -> TrainingState:
        """The weights and the optimizer's state, on the device or on the host."""
        weights, settings = self.weights, self.settings
        compute_bytes, parts = weights.compute_element_bytes, self.devices if self.stage == 3 else 1
        frozen = min(weights.frozen_bytes, weights.gathered_bytes) - weights.scale_bytes
        model = (frozen + weights.trained * compute_bytes) / parts
        is_own_master = self.stage == 3 and compute_bytes == FP32
        master = 0 if is_own_master else self.shard * FP32
        optimizer = master + optimizer_bytes(weights, settings.optim, FP32) / self.devices
        model_here = 0 if settings.parameter_offload else model
        offloaded = (
            model - model_here + (0 if self.optimizer_here else optimizer + self.shard * FP32)
        )
        return TrainingState(
            resident={
                "weights": model_here + weights.scale_bytes,
                "optimizer_state": self.optimizer_here * optimizer,
            },
            gradients=0,
            reducing=self.bucket,
            host=max(weights.total_bytes if self.stage < 3 else 0, offloaded),
            reference={"reference_weights": model_here},
            host_reference=model - model_here,
        )

    def whole_model(self) -> TrainingState:
        """Stages 1 and 2. A device keeps the whole gradient of each tensor that its part touches.

        Stage 1 reduces once all gradients are made. Stage 2 reduces as it goes, into a buffer that
        is new in each micro-batch and is then added to the first one's.
        """
        weights, shard = self.weights, self.shard
        touched = (weights.trained_embedding // shard + 1) * shard + weights.trained_projection
        owned = self.optimizer_here * min(touched, weights.trained) * self.gradient_bytes
        tied_copies = 1 + weights.is_tied
        backward: tuple[Moment, ...]
        last: Terms = {"embedding_gradient": tied_copies * self.embedding_gradient}
        if self.stage == 1:
            gradients: float = weights.trained * self.gradient_bytes
            is_added = self.accumulates or self.gradient_bytes > weights.compute_element_bytes
            last["embedding_gradient"] -= 0 if is_added else self.embedding_gradient
            backward = (
                Moment("head", {"gradients_in_transit": self.accumulates * self.bucket}),
                Moment("top_layer", {}),
                Moment("bottom_layer", {}),
                Moment("embedding", last),
                Moment(
                    "embedding",
                    {"gradients_in_transit": self.bucket + owned, "embedding_gradient": 0},
                ),
            )
        else:
            gradients = owned
            held = {"gradients": (1 + self.accumulates) * owned}
            in_layer = held | {"gradients_in_transit": self.bucket + self.in_layer_transit}
            backward = (
                Moment("head", {"gradients_in_transit": 0}),
                Moment("top_layer", in_layer),
                Moment("embedding", held | last),
            )
        largest = min(weights.largest_trained_tensor, shard)
        state = self.placed()
        # Offloaded gradients are added up on the device, one tensor at a time.
        staging = 0 if self.optimizer_here else weights.largest_trained_tensor * self.gradient_bytes
        return replace(
            state,
            resident=state.resident | {"gradient_buffers": staging},
            gradients=gradients,
            backward=backward,
            step={"gradients": owned},
            step_scratch=self.step_scratch(shard, largest),
        )

    def sharded_model(self, forwards_twice: bool) -> TrainingState:
        """Stage 3. The gradients' shards and the bucket are never freed.

        The weights that a forward pass uses last stay gathered for the backward pass, each beside
        the copy of its shard that was sent. The head stays until the end.

        A second forward pass releases those. It also resets the counts by which the backward pass
        releases each module, so that it releases none, unless it recomputes them.
        """
        weights, state = self.weights, self.placed()
        compute_bytes = weights.compute_element_bytes
        head = weights.vocabulary_parameters * compute_bytes
        root = weights.embedding_parameters * compute_bytes
        all_layers = weights.layers * weights.layer_bytes
        copies = 1 + 1 / self.devices
        kept = min(all_layers, copies * self.reused_elements * compute_bytes)
        in_use = min(
            weights.layer_bytes, copies * 2 * weights.projection_parameters * compute_bytes
        )
        at_head, gathered = head + kept, max(head + max(kept, in_use), root)
        in_layer: Terms = {
            "gathered_weights": head + max(kept, in_use),
            "gradients": 0,
            "gradients_in_transit": self.in_layer_transit,
        }
        lowest = in_layer
        if forwards_twice:
            at_head = head
            if not self.settings.gradient_checkpointing:
                lowest = in_layer | {"gathered_weights": head + all_layers}
        last: Terms = {
            "gathered_weights": root,
            "gradients_in_transit": 0,
            "embedding_gradient": (1 + weights.is_tied) * self.embedding_gradient,
        }
        largest = weights.largest_trained_tensor / self.devices
        group = min(self.shard, DEFAULT_SIZES.sub_group_size + largest / 2)
        buffers = self.optimizer_here * self.shard * self.gradient_bytes + self.bucket
        return replace(
            state,
            resident=state.resident | {"gradient_buffers": buffers},
            gathered=gathered,
            reducing=0,
            backward=(
                Moment("head", {"gathered_weights": at_head, "gradients_in_transit": 0}),
                Moment("top_layer", in_layer),
                Moment("bottom_layer", lowest),
                Moment("embedding", last),
            ),
            step_scratch=self.step_scratch(group, largest),
            reference_gathered=at_head + gathered,
        )
