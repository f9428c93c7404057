"""One model that verl's FSDP engine trains: its state on a GPU, and what a pass through it needs.

Checked against `workers/engine/fsdp/transformer_impl.py` of verl 0.9.0 and 0.9.1. Compute is bf16.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from vramplan.core.job import Job
from vramplan.core.settings import DTYPE_BYTES, Settings
from vramplan.core.shape import ModelShape
from vramplan.core.units import MIB
from vramplan.core.versions import version_of
from vramplan.memory.allocator import BuildOverhead, build_overhead
from vramplan.memory.inference import layer_pass_mib

Terms = dict[str, float]

BF16 = 2
_FUSED_HEAD_CHUNK_TOKENS = 512
_ENTROPY_CHUNK_TOKENS = 2048
_LAYERS_KEPT_BY_ACTIVATION_OFFLOAD = 2


class ShardedModel(NamedTuple):
    shape: ModelShape
    element_bytes: int
    trained_parameters: int
    whole_mib: float
    shard_mib: float
    gradients_mib: float
    """Of this GPU's shard; each Adam moment is as large."""
    stranded_mib: float
    build_mib: float

    @property
    def is_lora(self) -> bool:
        return self.trained_parameters < self.shape.parameters

    @property
    def moments_mib(self) -> float:
        return 2 * self.gradients_mib

    @property
    def gathered_mib(self) -> float:
        """The embeddings stay gathered through a pass; so do one layer and the next."""
        shape = self.shape
        return (shape.embedding_parameters + 2 * shape.largest_layer_parameters) * BF16 / MIB

    @property
    def largest_unit_mib(self) -> float:
        largest = max(self.shape.embedding_parameters, self.shape.largest_layer_parameters)
        return largest * self.element_bytes / MIB


def sharded_model(
    shape: ModelShape, settings: Settings, gpu_count: int, *, lora_rank: int, dtype: str
) -> ShardedModel:
    """With LoRA the frozen base is stored in `dtype` too: fp32 unless told otherwise."""
    element_bytes = DTYPE_BYTES.get(dtype) or DTYPE_BYTES[shape.dtype]
    adapter = shape.lora_parameters(lora_rank, settings.lora_target_modules)
    trained = adapter or shape.parameters
    whole_mib = (shape.parameters + adapter) * element_bytes / MIB
    if settings.strategy == "fsdp2":
        # It shards tensor by tensor, so no flat buffer is cut up.
        overhead = BuildOverhead(0, shape.largest_tensor_parameters * element_bytes)
    else:
        overhead = _fsdp1_overhead(shape, element_bytes, gpu_count)
    return ShardedModel(
        shape=shape,
        element_bytes=element_bytes,
        trained_parameters=trained,
        whole_mib=whole_mib,
        shard_mib=whole_mib / gpu_count,
        gradients_mib=trained * element_bytes / gpu_count / MIB,
        stranded_mib=overhead.stranded_bytes / MIB,
        build_mib=overhead.peak_bytes / MIB,
    )


@lru_cache(maxsize=1024)
def _fsdp1_overhead(shape: ModelShape, element_bytes: int, gpu_count: int) -> BuildOverhead:
    layer = [
        linear.in_features * linear.out_features
        for linear in shape.linears
        for _ in range(round(linear.count / shape.layers))
    ]
    if shape.experts:
        # Experts are two fused tensors: gate with up, and down.
        third = max(0, shape.largest_layer_parameters - sum(layer)) // 3
        layer += [2 * third, third]
    copies = 1 if shape.tied_embeddings else 2
    root = (shape.embedding_parameters // copies * element_bytes,) * copies
    layer_bytes = tuple(elements * element_bytes for elements in layer)
    return build_overhead(layer_bytes, shape.layers, root, gpu_count)


def scoring(shape: ModelShape, settings: Settings, tokens: float, *, entropy: bool) -> Terms:
    """A pass without gradients: logits, their scaled copy, and the softmax behind the entropy."""
    if not entropy:
        entropy_tokens = 0.0
    elif settings.entropy_chunking:
        entropy_tokens = min(tokens, _ENTROPY_CHUNK_TOKENS)
    else:
        entropy_tokens = tokens
    copies = 2 * _head_tokens(settings, tokens) + _head_tokens(settings, entropy_tokens)
    return {
        "scoring_logits": copies * shape.vocab_size * BF16 / MIB,
        "scoring_activations": layer_pass_mib(shape, tokens),
    }


def training_logits(shape: ModelShape, settings: Settings, tokens: float) -> Terms:
    """Logits and their gradient. An entropy bonus or a soft cap saves two more of that size."""
    pair_mib = 2 * _head_tokens(settings, tokens) * shape.vocab_size * BF16 / MIB
    extra_pairs = (settings.entropy_coeff > 0) + shape.logit_softcap
    return {"logits": pair_mib, "saved_logits": extra_pairs * pair_mib}


def training_activations(shape: ModelShape, settings: Settings, tokens: float) -> Terms:
    """What the backward pass finds saved, and the layer that it is working on."""
    layers = shape.layers
    if settings.activation_offload:
        layers = min(layers, _LAYERS_KEPT_BY_ACTIVATION_OFFLOAD)
    terms = {"layer_activations": layer_pass_mib(shape, tokens)}
    if settings.gradient_checkpointing:
        return terms | {"checkpoints": tokens * layers * shape.hidden_size * BF16 / MIB}
    # Two norms in fp32 and their outputs, attention's inputs and output, the MLP's four tensors.
    attention = 2 * (shape.attention_heads + shape.kv_heads) * shape.head_dim
    width = 8 * shape.hidden_size + attention + 4 * shape.intermediate_size
    return terms | {"saved_activations": tokens * layers * width * BF16 / MIB}


def defers_reduction(job: Job) -> bool:
    """Whether gradients stay whole between micro-batches.

    0.9.0 and the measured 0.10.0.dev0 always keep them so; 0.9.1 has a switch, which is off.
    """
    asked, version = (
        job.settings.use_no_sync_for_gradient_accumulation,
        version_of(job, "verl_version"),
    )
    return version in ("0.9.0", "0.9.0.dev0", "0.10.0.dev0") if asked is None else asked


def gradients(model: ShardedModel, defers: bool) -> Terms:
    terms = {"gradients": model.gradients_mib}
    if defers:
        terms["unsharded_gradients"] = model.trained_parameters * BF16 / MIB
    if not model.is_lora:
        # The head's or one layer's, until it is reduced. The embedding's comes after the peak.
        shape = model.shape
        largest = max(shape.vocab_size * shape.hidden_size, shape.largest_layer_parameters)
        terms["gathered_gradients"] = largest * BF16 / MIB
    return terms


def _head_tokens(settings: Settings, tokens: float) -> float:
    """A fused head works on fp32 chunks, each worth two rows of bf16."""
    return min(tokens, 2 * _FUSED_HEAD_CHUNK_TOKENS) if settings.use_fused_kernels else tokens
