"""One model that verl's FSDP engine trains: its state on a GPU, and what a pass through it needs.

Checked against `workers/engine/fsdp/transformer_impl.py` of verl 0.9.0 and 0.9.1. Compute is bf16.
"""

from functools import lru_cache
from typing import NamedTuple

from vramplan.core import DTYPE_BYTES, MIB, Job, ModelShape, Settings, Terms
from vramplan.core.versions import version_of
from vramplan.memory.allocator import BuildOverhead, build_overhead
from vramplan.memory.layers import Adapter, Layer, logits_bytes
from vramplan.memory.sharding import Weights, fsdp_state
from vramplan.memory.weights import BF16

# The chunk sizes of `FusedLinearForPPO` and of `entropy_from_logits_with_chunking`.
_FUSED_HEAD_CHUNK_TOKENS = 512
_ENTROPY_CHUNK_TOKENS = 2048
_LAYERS_KEPT_BY_ACTIVATION_OFFLOAD = 2  # the one in use, and the one on its way


class ShardedModel(NamedTuple):
    """Sizes are on one GPU, but for `whole_mib`."""

    layer: Layer
    element_bytes: int
    whole_mib: float
    shard_mib: float
    moments_mib: float
    gathered_mib: float
    gradients: Terms
    """The shard's, which stay until the optimizer's step."""
    gathered_gradients: Terms
    """Whole ones, which the backward pass frees as it ends."""
    step_mib: float
    stranded_mib: float
    build_mib: float

    @property
    def shape(self) -> ModelShape:
        return self.layer.shape

    @property
    def is_lora(self) -> bool:
        return self.layer.adapter is not None

    @property
    def largest_unit_mib(self) -> float:
        largest = max(self.shape.embedding_parameters, self.shape.largest_layer_parameters)
        return largest * self.element_bytes / MIB


@lru_cache(maxsize=1024)
def sharded_model(
    shape: ModelShape,
    gpu_count: int,
    *,
    strategy: str,
    dtype: str,
    defers: bool,
    lora_rank: int = 0,
    lora_targets: tuple[str, ...] | None = None,
) -> ShardedModel:
    """The model under torch's plain AdamW. With LoRA the frozen base is stored in `dtype` too."""
    element_bytes = DTYPE_BYTES.get(dtype) or DTYPE_BYTES[shape.dtype]
    adapter = Adapter(lora_rank, shape.lora_targets(lora_targets), BF16) if lora_rank else None
    weights = Weights.of(shape, adapter, stored_bytes=element_bytes, compute_bytes=BF16)
    state = fsdp_state(
        weights,
        gpu_count,
        strategy="fsdp2" if strategy == "fsdp2" else "fsdp",
        master_bytes=element_bytes,
        optim="adamw_torch",
        defers_reduction=defers and gpu_count > 1,
    )
    if strategy == "fsdp2":  # It shards tensor by tensor, so no flat buffer is cut up.
        overhead = BuildOverhead(0, shape.largest_tensor_parameters * element_bytes)
    else:
        overhead = _flat_build(shape, element_bytes, gpu_count)
    return ShardedModel(
        layer=Layer(shape=shape, stream_bytes=BF16, compute_bytes=BF16, adapter=adapter),
        element_bytes=element_bytes,
        whole_mib=state.resident["weights"] * gpu_count / MIB,
        shard_mib=state.resident["weights"] / MIB,
        moments_mib=state.resident["optimizer_state"] / MIB,
        gathered_mib=state.gathered / MIB,
        gradients={"gradients": state.gradients / MIB},
        gathered_gradients={
            "unsharded_gradients": state.resident["unreduced_gradients"] / MIB,
            "gathered_gradients": state.reducing / MIB,
        },
        step_mib=state.step_scratch / MIB,
        stranded_mib=overhead.stranded_bytes / MIB,
        build_mib=overhead.peak_bytes / MIB,
    )


@lru_cache(maxsize=1024)
def _flat_build(shape: ModelShape, element_bytes: int, gpu_count: int) -> BuildOverhead:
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


def defers_reduction(job: Job) -> bool:
    """Whether gradients stay whole between micro-batches.

    0.9.0 and the measured 0.10.0.dev0 always keep them so; 0.9.1 has a switch, which is off.
    """
    if (asked := job.settings.use_no_sync_for_gradient_accumulation) is not None:
        return asked
    return version_of(job, "verl_version") in ("0.9.0", "0.9.0.dev0", "0.10.0.dev0")


def scoring(model: ShardedModel, settings: Settings, tokens: float, *, entropy: bool) -> Terms:
    """A pass without gradients: logits, their scaled copy, and the softmax behind the entropy."""
    entropy_tokens = min(tokens, _ENTROPY_CHUNK_TOKENS) if settings.entropy_chunking else tokens
    logits = logits_bytes(model.shape, _head_tokens(settings, tokens), BF16, BF16)
    softmax = logits_bytes(model.shape, _head_tokens(settings, entropy_tokens), BF16)
    return {
        "scoring_logits": (logits + (softmax if entropy else 0)) / MIB,
        "scoring_activations": tokens * model.layer.inference_peak / MIB,
    }


def training_logits(shape: ModelShape, settings: Settings, tokens: float) -> Terms:
    """Logits and their gradient. An entropy bonus or a soft cap saves two more of that size."""
    pair_mib = logits_bytes(shape, _head_tokens(settings, tokens), BF16, BF16) / MIB
    saved_pairs = sum([settings.entropy_coeff > 0, shape.logit_softcap])
    return {"logits": pair_mib, "saved_logits": saved_pairs * pair_mib}


def training_activations(
    model: ShardedModel, settings: Settings, tokens: float, logits_mib: float
) -> Terms:
    """What the backward pass finds saved, and the layer that it is working on.

    That layer reuses the blocks which the logits and the forward pass left in torch's cache.
    """
    layer, layers = model.layer, model.shape.layers
    if settings.activation_offload:
        layers = min(layers, _LAYERS_KEPT_BY_ACTIVATION_OFFLOAD)
    forward_mib = tokens * layer.inference_peak / MIB
    if not settings.gradient_checkpointing:
        return {
            "layer_activations": forward_mib,
            "saved_activations": tokens * layers * layer.saved / MIB,
        }
    return {
        "layer_activations": forward_mib,
        "checkpoints": tokens * layers * model.shape.hidden_size * BF16 / MIB,
        "layer_in_use": max(0, tokens * layer.backward_peak / MIB - forward_mib - logits_mib),
    }


def _head_tokens(settings: Settings, tokens: float) -> float:
    """The rows of bf16 logits that exist at once. A fused head's fp32 chunk is worth two each."""
    return min(tokens, 2 * _FUSED_HEAD_CHUNK_TOKENS) if settings.use_fused_kernels else tokens
