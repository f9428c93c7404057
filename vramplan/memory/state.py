"""What every way of sharding starts from, and what it gives: a model, and one device's share."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from vramplan.core import ModelShape, Settings, Terms
from vramplan.core.settings.trainer import OPTIMIZERS
from vramplan.memory.layers import Adapter
from vramplan.memory.weights import BF16, FP32, element_bytes, in_layers, in_projections

Place = Literal["head", "top_layer", "bottom_layer", "embedding"]

BITSANDBYTES_8_BIT = {"adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "lion_8bit"}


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
    vocabulary_parameters: int
    """Of the input embedding alone."""
    layers: int
    stored_element_bytes: int
    layer_bytes: float
    """The largest layer with its adapter, gathered for use. Quantised weights stay packed."""
    scale_bytes: float
    """The part of `frozen_bytes` that is scales of 4-bit weights, which nothing shards."""
    projection_parameters: int
    """Of the largest matrix in a layer."""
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
        packed = projections * element_bytes(quantization, compute_bytes, double_quant)
        scales = packed - projections / 2 if quantization == "nf4" else 0
        layers_bytes = packed - scales + (in_layers(shape) - projections) * compute_bytes
        adapter_bytes = adapter.parameters * compute_bytes / shape.layers if adapter else 0
        layer_share = shape.largest_layer_parameters / in_layers(shape)
        return cls(
            frozen_bytes=base_bytes if adapter else 0,
            trained=adapter.parameters if adapter else parameters,
            trained_element_bytes=adapter.element_bytes if adapter else stored_bytes,
            compute_element_bytes=compute_bytes,
            parameters=parameters,
            layer_parameters=shape.largest_layer_parameters,
            embedding_parameters=shape.embedding_parameters - dropped,
            vocabulary_parameters=shape.vocab_size * shape.hidden_size,
            layers=shape.layers,
            stored_element_bytes=stored_bytes,
            layer_bytes=layer_share * layers_bytes + adapter_bytes,
            scale_bytes=scales,
            projection_parameters=shape.hidden_size * shape.intermediate_size,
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
    def is_tied(self) -> bool:
        """Whether one tensor is all of the embeddings, as it also is without an output head."""
        return self.embedding_parameters <= self.vocabulary_parameters

    @property
    def trained_embedding(self) -> int:
        return 0 if self.frozen_bytes else self.vocabulary_parameters

    @property
    def trained_projection(self) -> int:
        return min(self.projection_parameters, self.largest_trained_tensor)

    @property
    def trained_in_layer(self) -> int:
        return self.trained // self.layers if self.frozen_bytes else self.layer_parameters

    @property
    def is_plain_base(self) -> bool:
        """Whether there are frozen weights, and they are not quantised."""
        return self.frozen_bytes >= self.parameters * BF16

    @property
    def gathered_bytes(self) -> int:
        return self.parameters * self.compute_element_bytes


class Moment(NamedTuple):
    """A moment of the backward pass, and the terms that sharding makes different in it."""

    place: Place
    terms: Terms


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """Bytes on one device."""

    resident: Terms
    """From the first optimizer step on."""
    gradients: float
    """Once a backward pass has made them all."""
    gathered: float = 0
    """Whole copies of sharded weights, in a forward pass."""
    reducing: float = 0
    """Gradients on their way to other devices, in a backward pass."""
    backward: tuple[Moment, ...] = tuple(Moment(place, {}) for place in get_args(Place))
    step_scratch: float = 0
    step: Terms = field(default_factory=dict)
    """The terms that are different in the optimizer's step."""
    host: float = 0
    """Host RAM of this device's process: what it offloads, or the model while it loads."""
    reference: Terms = field(default_factory=dict)
    """What a separate reference model would add to `resident`."""
    reference_gathered: float = 0
    """In the place of `gathered`, during that model's pass."""
    host_reference: float = 0


def optimizer_bytes(weights: Weights, optim: str, master_bytes: int) -> int:
    """Of the whole model. transformers has bitsandbytes keep the embedding's state in fp32."""
    tensors, own_bytes = OPTIMIZERS[optim]
    in_fp32 = weights.trained_embedding if optim in BITSANDBYTES_8_BIT else 0
    return tensors * ((weights.trained - in_fp32) * (own_bytes or master_bytes) + in_fp32 * FP32)


def is_mixed_precision(settings: Settings) -> bool:
    return bool(settings.fp16) or settings.bf16 is not False
