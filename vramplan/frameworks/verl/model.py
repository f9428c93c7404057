"""One model that verl's FSDP engine trains: its state on a GPU, and what a pass through it needs.

Follows verl's `workers/engine/fsdp/transformer_impl.py`; `behaviour` has what differs by release.
Compute is bf16.
"""

from functools import lru_cache
from typing import NamedTuple

from vramplan.core import DTYPE_BYTES, MIB, ModelShape, Settings, Terms
from vramplan.frameworks.verl.behaviour import Behaviour
from vramplan.memory.allocator import Overhead, Units, overhead
from vramplan.memory.fsdp import fsdp_state
from vramplan.memory.layers import Adapter, Layer, logits_bytes
from vramplan.memory.state import Weights
from vramplan.memory.weights import BF16

# The chunk sizes of `FusedLinearForPPO` and of `entropy_from_logits_with_chunking`.
_FUSED_HEAD_CHUNK_TOKENS = 512
_ENTROPY_CHUNK_TOKENS = 2048
# In bf16's size. Autocast makes three in fp32: the softmax, and two inside `logsumexp`.
_EAGER_ENTROPY_COPIES = 6
_LAYERS_KEPT_BY_ACTIVATION_OFFLOAD = 2  # the one in use, and the one on its way
LOGITS_DIVIDED_IN_PLACE = 4
"""At once, in autograd's `CopySlices`: the gradient, two copies of it, and the quotient."""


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
    overhead: Overhead
    unreplayed_mib: float
    """Of `shard_mib`, what `overhead` leaves out: adapters, encoders, uneven layers."""
    doubtful_mib: float
    """The shard, where the replay's one kind of layer is a guess and up to that can be stranded."""
    hosted_shard_mib: float = 0
    """The weights' shard, where it lives on the host. It is on the GPU only while it loads."""
    hosted_mib: float = 0
    """That, with its gradients and moments."""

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
    on_host: bool = False,
) -> ShardedModel:
    """The model under torch's plain AdamW. With LoRA the frozen base is stored in `dtype` too.

    `on_host` is FSDP2's `CPUOffloadPolicy`, under which the optimizer steps on the CPU.
    """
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
    units = _units(shape, element_bytes)
    replayed_bytes = units.layers * sum(units.layer) + sum(units.root)
    # Only the first rank loads an untied model; the others, which strand more, start on meta.
    from_meta = strategy != "fsdp2" and gpu_count > 1 and not shape.tied_embeddings
    is_doubtful = from_meta and shape.attention_layers < shape.layers
    if strategy == "fsdp2":  # It shards tensor by tensor, so no flat buffer is cut up.
        cache = Overhead(shape.largest_tensor_parameters * element_bytes, 0, 0, 0, 0)
    else:
        cache = overhead(units, gpu_count, from_meta=from_meta, on_host=adapter is not None)
    model = ShardedModel(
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
        overhead=cache,
        unreplayed_mib=(state.resident["weights"] - replayed_bytes / gpu_count) / MIB,
        doubtful_mib=is_doubtful * state.resident["weights"] / MIB,
    )
    if not on_host:
        return model
    return model._replace(
        shard_mib=0,
        moments_mib=0,
        gradients={"gradients": 0},
        step_mib=0,
        hosted_shard_mib=model.shard_mib,
        hosted_mib=model.shard_mib + model.moments_mib + model.gradients["gradients"],
    )


def _units(shape: ModelShape, element_bytes: int) -> Units:
    layer = [
        linear.in_features * linear.out_features
        for linear in shape.linears
        for _ in range(round(linear.count / shape.layers))
    ]
    if shape.experts:
        # Experts are two fused tensors: gate with up, and down.
        third = max(0, shape.largest_layer_parameters - sum(layer)) // 3
        layer += [2 * third, third]
    # The norms are tiny, but they make the broadcast copy the tensor that shares their bucket.
    norm, embedding = shape.hidden_size, shape.vocab_size * shape.hidden_size
    root = [embedding, norm] if shape.tied_embeddings else [embedding, norm, embedding]
    layer_bytes = tuple(elements * element_bytes for elements in (*layer, norm, norm))
    return Units(layer_bytes, shape.layers, tuple(elements * element_bytes for elements in root))


def scoring(
    model: ShardedModel, settings: Settings, does: Behaviour, tokens: float, *, entropy: bool
) -> Terms:
    """A pass without gradients: logits, any scaled copy, and the softmax behind the entropy."""
    entropy_tokens = min(tokens, _ENTROPY_CHUNK_TOKENS) if settings.entropy_chunking else tokens
    entropy_mib = entropy * _logits_mib(model.shape, settings, entropy_tokens)
    is_eager = _is_entropy_eager(settings, does)
    return {
        "scoring_logits": _plain_copies(settings, does)
        * _logits_mib(model.shape, settings, tokens),
        "entropy_softmax": 0 if is_eager else entropy_mib,
        "eager_entropy": _EAGER_ENTROPY_COPIES * entropy_mib if is_eager else 0,
        "scoring_activations": tokens * model.layer.inference_peak / MIB,
    }


def offloaded_pass(shape: ModelShape, tokens: float) -> Terms:
    """A model that FSDP keeps on the host, reading that many tokens into one score each."""
    layer = Layer(shape=shape, stream_bytes=BF16, compute_bytes=BF16)
    gathered = 2 * shape.largest_layer_parameters + shape.embedding_parameters
    return {
        "gathered_weights": gathered * BF16 / MIB,
        "scoring_activations": tokens * layer.inference_peak / MIB,
    }


def training_logits(shape: ModelShape, settings: Settings, does: Behaviour, tokens: float) -> Terms:
    """The logits, which flash-attn's loss overwrites with their gradient, and what copies them.

    An entropy bonus or a soft cap adds two of that size. The bonus's are gone before the backward
    pass of an in-place division makes its three.
    """
    one_mib = _logits_mib(shape, settings, tokens)
    in_place = does.divides_in_place
    copies = LOGITS_DIVIDED_IN_PLACE if in_place else _plain_copies(settings, does)
    saved_pairs = (settings.entropy_coeff > 0 and not in_place) + shape.logit_softcap
    is_eager = settings.entropy_coeff > 0 and _is_entropy_eager(settings, does)
    return {
        "logits": copies * one_mib,
        "saved_logits": 2 * saved_pairs * one_mib,
        "eager_entropy": is_eager * (_EAGER_ENTROPY_COPIES - 2 * (not in_place)) * one_mib,
    }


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


def backward_pass(
    model: ShardedModel, does: Behaviour, logits: Terms, activations: Terms, spare_share: float
) -> Terms:
    """What the pass adds to the shards and their gradients, less the room that is used twice.

    The first pass of a mini-batch makes the gradients as it unwinds. So they fit in the
    `spare_share` of it by which any later pass is smaller.
    """
    saved_mib = sum(activations.values())
    spare_mib = spare_share * (saved_mib + sum(logits.values()))
    kept_share = max(0, 1 - min(model.gradients["gradients"], spare_mib) / saved_mib)
    # The head's gradient comes after the copies of an in-place division, and takes their blocks.
    copies_mib = does.divides_in_place * logits["logits"] * (1 - 1 / LOGITS_DIVIDED_IN_PLACE)
    return {
        **model.gathered_gradients,
        "gathered_gradients": max(0, model.gathered_gradients["gathered_gradients"] - copies_mib),
        **logits,
        **{name: kept_share * mib for name, mib in activations.items()},
    }


def _is_entropy_eager(settings: Settings, does: Behaviour) -> bool:
    """A fused head has an entropy of its own."""
    return not does.compiles_entropy and not settings.use_fused_kernels


def _plain_copies(settings: Settings, does: Behaviour) -> int:
    """The logits, and their scaled copy where there is one. A fused head scales each chunk."""
    return 1 + (does.copies_logits or settings.use_fused_kernels)


def _logits_mib(shape: ModelShape, settings: Settings, tokens: float) -> float:
    """One copy in bf16. A fused head holds one chunk, in fp32."""
    rows = min(tokens, 2 * _FUSED_HEAD_CHUNK_TOKENS) if settings.use_fused_kernels else tokens
    return logits_bytes(shape, rows, BF16) / MIB
