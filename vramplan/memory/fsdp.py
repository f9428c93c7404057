"""One device's share under FSDP1 and FSDP2 with full sharding.

Follows torch 2.13 and accelerate 1.16, and is checked against them by benchmarks/oracle.
"""

from dataclasses import dataclass, replace

from vramplan.core import Settings
from vramplan.core.versions import installed, release
from vramplan.memory.state import (
    Moment,
    Place,
    TrainingState,
    Weights,
    is_mixed_precision,
    optimizer_bytes,
)
from vramplan.memory.weights import FP32

# The layer in use and the one prefetched. FSDP2 gathers into a buffer, and copies out of that.
_LAYERS_GATHERED = {"fsdp": 2, "fsdp2": 3}
# FSDP2 likewise copies a unit's gradients into the buffer that it reduces.
_GRADIENT_COPIES = {"fsdp": 1, "fsdp2": 2}
# Of a layer's gradients, when its activations and their gradients are at their peak.
_MADE_MIDWAY = 1 / 3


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
    frozen_shard = (weights.frozen_bytes - weights.scale_bytes) / devices
    weight_shard = frozen_shard + trained_shard
    optimizer_shard = optimizer_bytes(weights, optim, master_bytes) / devices
    reference_shard = weights.total_bytes / devices
    on_device = 0 if offloads else 1

    # The embeddings stay gathered through a whole pass.
    unit = _LAYERS_GATHERED[strategy] * weights.layer_parameters + weights.embedding_parameters
    gathered = min(unit, 2 * weights.parameters) * compute_bytes
    unreduced = weights.trained if defers_reduction else 0
    shards = weight_shard + optimizer_shard + trained_shard
    return TrainingState(
        resident={
            "weights": on_device * weight_shard + weights.scale_bytes,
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
        host_reference=weights.total_bytes,
    )


def accelerate_state(
    weights: Weights, settings: Settings, devices: int, accumulates: bool
) -> TrainingState:
    """FSDP as accelerate wraps a model, which under mixed precision converts shards to fp32.

    For FSDP1 it has converted the trained ones since 0.30. For FSDP2 it converted the frozen ones
    too until 1.12, 1.13 dropped the converted copies, and a quantised model is left alone.
    """
    accelerate = release(settings.accelerate_version or installed("accelerate") or "1.16")[:2]
    is_second = settings.strategy == "fsdp2"
    is_quantised = weights.frozen_bytes > 0 and not weights.is_plain_base
    can_convert = accelerate != (1, 13) and not is_quantised if is_second else accelerate >= (0, 30)
    converts = can_convert and is_mixed_precision(settings)
    if converts and is_second and accelerate < (1, 13) and weights.is_plain_base:
        weights = replace(weights, frozen_bytes=weights.parameters * FP32)
    defers = accumulates and not settings.sync_each_batch
    state = fsdp_state(
        weights,
        devices,
        strategy=settings.strategy,
        master_bytes=FP32 if converts else weights.trained_element_bytes,
        optim=settings.optim,
        defers_reduction=defers,
        offloads=settings.parameter_offload,
    )
    # A unit's whole gradient is freed as its shard is made, so the two are never held together.
    beyond_shards = max(0, state.resident["unreduced_gradients"] - state.gradients)
    state = replace(
        state,
        resident=state.resident | {"unreduced_gradients": beyond_shards},
        step={"unreduced_gradients": 0},
    )
    units = _FsdpUnits(weights, state.gradients, accumulates)
    if not is_second:
        return _with_flat_units(state, units)
    has_root = weights.is_tied or accelerate < (1, 14)
    return _with_tensor_units(state, units, has_root=has_root, defers=defers)


@dataclass(frozen=True)
class _FsdpUnits:
    """Bytes of the groups of weights that are gathered and reduced together, whole."""

    weights: Weights
    gradient_shards: float
    accumulates: bool

    @property
    def layer(self) -> float:
        return self.weights.layer_bytes

    @property
    def embedding(self) -> int:
        return self.weights.vocabulary_parameters * self.weights.compute_element_bytes

    @property
    def root(self) -> int:
        """The embedding and the output head."""
        return self.weights.embedding_parameters * self.weights.compute_element_bytes

    @property
    def layer_gradient(self) -> int:
        return self.weights.trained_in_layer * self.weights.compute_element_bytes

    def gradient(self, unit_bytes: int) -> int:
        """Of the embedding, the head or the root."""
        return unit_bytes if self.weights.trained_embedding else 0

    def shards(self, unreduced_bytes: float) -> float:
        """The gradients' shards, while that much of the whole gradient is still to be reduced."""
        whole = self.weights.trained * self.weights.compute_element_bytes
        made_share = 1 if self.accumulates else max(0, 1 - unreduced_bytes / whole)
        return made_share * self.gradient_shards

    def head(self, gathered: float) -> Moment:
        return Moment("head", {"gathered_weights": gathered, "gradients_in_transit": 0})

    def layers(
        self, gathered: float, waiting: float, copies_at_end: float, unreduced_outside: float
    ) -> list[Moment]:
        """Midway through a layer and at its end: the highest, and the lowest that prefetches."""
        moments = []
        layers_left: dict[Place, int] = {"top_layer": self.weights.layers, "bottom_layer": 2}
        for place, left in layers_left.items():
            shards = self.shards(unreduced_outside + left * self.layer_gradient)
            held = {"gathered_weights": gathered, "gradients": shards}
            midway = waiting + min(_MADE_MIDWAY, copies_at_end) * self.layer_gradient
            end = waiting + copies_at_end * self.layer_gradient
            moments += [
                Moment(place, held | {"gradients_in_transit": midway}),
                Moment(place, held | {"gradients_in_transit": end, "layer_in_use": 0}),
            ]
        return moments

    def last(self, gathered: float, gradient: int, copies: int, reducing: float = 0) -> Moment:
        """The embedding's backward pass, in the unit whose whole gradient is `gradient`."""
        return Moment(
            "embedding",
            {
                "gathered_weights": gathered,
                "gradients": self.shards(gradient),
                "gradients_in_transit": reducing,
                "embedding_gradient": copies * gradient,
            },
        )


def _with_flat_units(state: TrainingState, units: _FsdpUnits) -> TrainingState:
    """FSDP1, which prefetches a layer in the backward pass.

    The root stays gathered from a forward pass until the end of the backward pass, so a
    reference's always does. A unit's gradients are joined into a flat copy of them.
    """
    root, layer = units.root, units.layer
    root_gradient = units.gradient(root)
    backward = (
        units.head(root + layer),
        *units.layers(root + 2 * layer, units.gradient(units.embedding), 2, root_gradient),
        units.last(root, root_gradient, copies=2),
    )
    return replace(
        state,
        gathered=root + layer,
        backward=backward,
        reference={"reference_weights": state.reference["reference_weights"] + root},
        reference_gathered=root + layer,
    )


def _with_tensor_units(
    state: TrainingState, units: _FsdpUnits, *, has_root: bool, defers: bool
) -> TrainingState:
    """FSDP2, which gathers into a buffer and copies out, and keeps a buffer until the next is used.

    Without a root, the embedding and the head are units that are resharded like a layer. With
    deferred reduction, new gradients are added into those that are held.
    """
    weights, layer = units.weights, units.layer
    pinned, outer = (units.root, units.root) if has_root else (0, units.embedding)
    head = outer
    if not has_root and weights.frozen_bytes:
        # Under PEFT, TRL gathers the head itself in its stored type, and then casts it.
        stored = weights.vocabulary_parameters * weights.stored_element_bytes
        head = stored + (outer if stored > outer else 0)
    reducing = 0 if defers else units.layer_gradient
    is_head_waiting = weights.is_tied or (has_root and not defers)
    waiting = reducing + is_head_waiting * units.gradient(units.embedding)
    backward = (
        units.head(head + layer),
        *units.layers(pinned + 2 * layer, waiting, not defers, units.gradient(outer)),
        units.last(outer, units.gradient(outer), 2 if has_root else 1, reducing),
    )
    return replace(
        state,
        gathered=max(pinned + 3 * layer, 2 * outer + (1 + has_root) * layer),
        backward=backward,
        # TRL wraps a reference as a single unit.
        reference_gathered=2 * weights.gathered_bytes + outer,
    )
