"""What a trainer's GPU sends to other GPUs and to the host.

Ranks are numbered as Megatron does it: tensor, then context, then data, then pipeline.
"""

from vramplan.core import Terms
from vramplan.memory.parallel import layer_parameters
from vramplan.memory.timing.model_work import model_work
from vramplan.memory.timing.rates import add
from vramplan.memory.timing.trained_model import Sweeps, TrainedModel

# Nominal: there and back through pageable memory, and the caches that are emptied meanwhile.
_OFFLOAD_BYTES_PER_SECOND = 3e9


def of_pass(model: TrainedModel, tokens: float, sweeps: Sweeps) -> Terms:
    """Of one micro-batch of so many tokens."""
    terms = _of_activations(model, tokens, sweeps)
    rates, layout = model.rates, model.layout
    gathers = 1 + sweeps.backward  # Recomputation uses the backward pass's.
    own_share = model.own_share
    if model.weight_shards > 1:
        sent_bytes = gathers * own_share * model.weight_bytes(model.compute_bytes)
        add(terms, rates.exchange(sent_bytes, model.weight_shards, layout.tensor))
    if sweeps.backward and _reduces_each_pass(model):
        add(terms, _reduction(model))
    host_bytes = 0.0
    if model.streams_weights:
        held_bytes = gathers * model.weight_bytes(model.stored_bytes)
        held_bytes += sweeps.backward * model.trained_parameters * model.gradient_bytes
        host_bytes += own_share * held_bytes / model.weight_shards
    if model.offloads_activations and sweeps.backward:
        shape = model.shape
        kept: float = shape.layers * shape.hidden_size * model.compute_bytes
        kept += (1 - model.recomputed_share) * model_work(shape).fused_bytes / 2
        host_bytes += 2 * kept * tokens / layout.model_gpus
    return terms | {"streaming": host_bytes / rates.host_bytes}


def of_update(model: TrainedModel) -> Terms:
    """Of one step of the optimizer: the gradients that passes left, and whole weights again."""
    terms = {} if _reduces_each_pass(model) else _reduction(model)
    if model.weight_shards == 1:
        element_bytes = model.gradient_bytes if model.strategy == "ddp" else model.compute_bytes
        sent_bytes = model.own_share * model.trained_parameters * element_bytes
        add(terms, model.rates.exchange(sent_bytes, model.shard_gpus, model.layout.tensor))
    return terms


def offload(state_bytes: float) -> Terms:
    """Moving that much of one GPU's state to the host, and back for the next stage."""
    return {"offload": state_bytes / _OFFLOAD_BYTES_PER_SECOND}


def _reduces_each_pass(model: TrainedModel) -> bool:
    return model.reduces_each_pass and (model.weight_shards > 1 or model.strategy == "zero2")


def _reduction(model: TrainedModel) -> Terms:
    """A reduce-scatter among the shards, and an all-reduce of each among its replicas."""
    rates, layout, shards = model.rates, model.layout, model.shard_gpus
    sent_bytes = model.own_share * model.trained_parameters * model.gradient_bytes
    terms = rates.exchange(sent_bytes, shards, layout.tensor)
    replicas = max(1, layout.data * layout.context // shards)
    add(terms, rates.exchange(2 * sent_bytes / shards, replicas, layout.tensor * shards))
    return terms


def _of_activations(model: TrainedModel, tokens: float, sweeps: Sweeps) -> Terms:
    """What a model that is split over GPUs exchanges in each layer, and between its stages."""
    shape, rates, layout = model.shape, model.rates, model.layout
    terms: Terms = {}
    if layout.model_gpus == layout.expert == 1:
        return terms
    crossings = sweeps.forward + sweeps.backward
    # Of one element of each token of one GPU, in one layer.
    unit_bytes = crossings * model.compute_bytes * tokens / layout.model_gpus
    stream_bytes = shape.layers * shape.hidden_size * unit_bytes
    # Two all-reduces of the stream, each a reduce-scatter and a gather.
    add(terms, rates.exchange(4 * stream_bytes * layout.tensor, layout.tensor))
    heads_width = 2 * (shape.attention_heads + shape.kv_heads) * shape.head_dim
    heads_bytes = shape.attention_layers * heads_width * unit_bytes
    add(terms, rates.all_to_all(heads_bytes, layout.context, layout.tensor))
    routed = layer_parameters(shape).routed_layers * shape.experts_per_token * shape.hidden_size
    add(terms, rates.all_to_all(2 * routed * unit_bytes, layout.expert))
    if layout.pipeline > 1:
        handed_bytes = 2 * layout.chunks * layout.pipeline * shape.hidden_size * unit_bytes
        add(terms, rates.all_to_all(handed_bytes, layout.pipeline, layout.gpus // layout.pipeline))
    return terms
