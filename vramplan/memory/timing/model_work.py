"""What one token, or one sweep through the layers, asks of a device for one model."""

from functools import lru_cache
from typing import NamedTuple

from vramplan.core import ModelShape
from vramplan.memory.parallel import layer_parameters
from vramplan.memory.weights import in_layers

# Bytes that a layer's forward pass moves for each element of the stream, of its queries and keys,
# and of the MLP's width, in 16 bits. Counted from transformers' Llama layer, which norms in fp32
# and rotates out of place; and with each of those as one kernel.
_PLAIN_BYTES = (100, 24, 16)
_FUSED_BYTES = (30, 8, 12)
# Of each element that goes to an expert: gathered, weighted and added back.
_ROUTING_BYTES = 24


class ModelWork(NamedTuple):
    """Sizes are over all layers, and those of a token are for its forward pass."""

    layers: int
    linears: int
    layer_flops: float
    head_flops: float
    dense_parameters: float
    routed_parameters: float
    routed_share: float
    """Of the experts, those that one token goes to."""
    experts: int
    plain_bytes: float
    fused_bytes: float
    routing_bytes: float
    linear_widths: float
    """The inputs and outputs of all linear modules."""
    attention_layers: tuple[tuple[int, int | None], ...]
    """Layers that attend alike: how many, and their window."""

    def keys_read(self, context_tokens: float) -> float:
        """By a token that has so many before it, over all layers."""
        return sum(
            count * min(context_tokens, window or context_tokens)
            for count, window in self.attention_layers
        )

    def read_share(self, tokens: float) -> float:
        """Of the layers' weights, those that a pass over so many tokens reads."""
        reached: float = self.routed_parameters * (1 - (1 - self.routed_share) ** max(1, tokens))
        return (self.dense_parameters + reached) / (self.dense_parameters + self.routed_parameters)


class AdapterWork(NamedTuple):
    modules: int = 0
    parameters: int = 0
    widths: int = 0
    """The inputs and outputs of the adapted modules."""


@lru_cache(maxsize=64)
def model_work(shape: ModelShape) -> ModelWork:
    parameters = layer_parameters(shape)
    rotated = (shape.attention_heads + shape.kv_heads) * shape.head_dim
    widths = (shape.hidden_size, rotated, shape.intermediate_size)
    plain_bytes, fused_bytes = (
        shape.layers * sum(width * size for width, size in zip(widths, sizes, strict=True))
        for sizes in (_PLAIN_BYTES, _FUSED_BYTES)
    )
    routed_width = parameters.routed_layers * shape.experts_per_token * shape.hidden_size
    return ModelWork(
        layers=shape.layers,
        linears=sum(each.count for each in shape.linears),
        layer_flops=2 * max(1, shape.active_parameters - shape.embedding_parameters),
        head_flops=2 * shape.vocab_size * shape.hidden_size,
        dense_parameters=max(1, in_layers(shape) - shape.tower_parameters - parameters.routed),
        routed_parameters=parameters.routed,
        routed_share=shape.experts_per_token / shape.experts if shape.experts else 0,
        experts=parameters.routed_layers * shape.experts,
        plain_bytes=plain_bytes,
        fused_bytes=fused_bytes,
        routing_bytes=_ROUTING_BYTES * routed_width,
        linear_widths=sum(e.count * (e.in_features + e.out_features) for e in shape.linears),
        attention_layers=tuple((cache.layers, cache.window) for cache in shape.caches),
    )


@lru_cache(maxsize=64)
def adapter_work(shape: ModelShape, rank: int, targets: tuple[str, ...] | None) -> AdapterWork:
    if not rank:
        return AdapterWork()
    parameters = shape.lora_parameters(rank, targets)
    modules = sum(each.count for each in shape.lora_targets(targets))
    return AdapterWork(modules, parameters, parameters // rank)
