"""The time of a model's passes on one GPU of its trainer, and of the optimizer's step."""

import math
from functools import lru_cache
from typing import NamedTuple

from vramplan.core import Terms
from vramplan.core.step import Phase
from vramplan.memory.timing import exchanges
from vramplan.memory.timing.model_work import model_work
from vramplan.memory.timing.rates import add
from vramplan.memory.timing.trained_model import Sweeps, TrainedModel
from vramplan.memory.weights import BF16, FP32

# The longest of N rows exceeds the mean by this share of it for each factor e in N.
LENGTH_TAIL = 0.35
# Attention is quadratic, so rows of varying length cost as equal ones that are this much longer.
_SPREAD_OF_LENGTHS = 1.2

# Nominal seconds of Python and kernel launches in one sweep, for each of these.
LAYER_LAUNCH_SECONDS = 1e-3
_ADAPTER_LAUNCH_SECONDS = 8e-5
_QUANTISED_LAUNCH_SECONDS = 1e-4
_EXPERT_LAUNCH_SECONDS = 2e-4
_UNIT_LAUNCH_SECONDS = 5e-4

# Nominal bytes moved in one sweep, for each element.
_SCORE_BYTES = 24  # Written, scaled, masked, normalised in fp32, and read.
_CAST_BYTES = BF16 + FP32
_LOGIT_BYTES = 10
_DEQUANTISED_BYTES = 2.5
_UNPACKED_BYTES = 16  # GPTQ's and AWQ's, and bitsandbytes' 8 bits, in several operations.
_ADAPTER_COPIES = 2.5  # Of the inputs and outputs of its module: dropped, scaled and added.
_ADAM_TENSORS = 16  # Read and written, with the clipping of gradients.
_HOST_ADAM_PARAMETERS_PER_SECOND = 1.5e9  # Of one node.


class Batch(NamedTuple):
    """What one data-parallel group passes through the model in a step."""

    passes: float
    tokens: float
    """Of one pass, with any padding."""
    row_tokens: float
    """The length that attention works at."""
    updates: float = 1
    """The optimizer's steps."""


def batch_of(
    rows: float, size: float, mean_tokens: float, longest_tokens: float, padded_over: float = 1
) -> Batch:
    """So many rows, `size` at a time, each padded to the longest of `padded_over`."""
    passes = max(1, math.ceil(rows / size - 1e-9))
    tokens = longest_of(padded_over, mean_tokens, longest_tokens)
    return Batch(passes, rows / passes * tokens, min(longest_tokens, _SPREAD_OF_LENGTHS * tokens))


def packed_batch(rows: float, budget: float, mean_tokens: float, longest_tokens: float) -> Batch:
    """So many rows without padding, in passes of at most `budget` tokens or one row."""
    passes = math.ceil(min(rows, rows * mean_tokens / budget))
    return batch_of(rows, rows / passes, mean_tokens, longest_tokens)


def longest_of(rows: float, mean_tokens: float, cap_tokens: float) -> float:
    return min(cap_tokens, mean_tokens * (1 + LENGTH_TAIL * math.log(max(1, rows))))


@lru_cache(maxsize=1024)
def scoring(stage: str, model: TrainedModel, batch: Batch) -> tuple[Phase, ...]:
    """Passes without gradients."""
    repeats = batch.passes + (model.layout.pipeline - 1) / model.layout.chunks
    return (Phase(stage, repeats, _pass_terms(model, batch, Sweeps(1, 0))),)


@lru_cache(maxsize=1024)
def training(stage: str, model: TrainedModel, batch: Batch) -> tuple[Phase, ...]:
    """The passes and the optimizer's steps. For each step a pipeline fills and drains."""
    layout = model.layout
    repeats = batch.passes + batch.updates * (layout.pipeline - 1) / layout.chunks
    return (
        Phase(stage, repeats, _pass_terms(model, batch, Sweeps(1 + model.recomputed_share, 1))),
        Phase(stage, batch.updates, _optimizer_terms(model)),
        Phase(stage, batch.updates, exchanges.of_update(model)),
    )


def _pass_terms(model: TrainedModel, batch: Batch, sweeps: Sweeps) -> Terms:
    """One micro-batch, on a GPU that has its share of the tokens, the matrices and the layers."""
    layout = model.layout
    own_tokens = batch.tokens / layout.model_gpus
    of_token = _token_terms(model, batch.row_tokens, sweeps)
    terms = {name: own_tokens * seconds for name, seconds in of_token.items()}
    add(terms, _weight_terms(model, batch.tokens, sweeps))
    add(terms, exchanges.of_pass(model, batch.tokens, sweeps))
    terms |= _launch_terms(model, sweeps)
    return {name: seconds for name, seconds in terms.items() if seconds}


def _token_terms(model: TrainedModel, row_tokens: float, sweeps: Sweeps) -> Terms:
    """A backward pass multiplies once for the inputs, and once more for trained weights."""
    shape, rates, adapter = model.shape, model.rates, model.adapter
    work = model_work(shape)
    products = sweeps.forward + sweeps.backward * (1 + model.trained_share)
    head_products = 1 + sweeps.backward * (1 + model.trained_share + model.recomputes_head)
    layer_flops = work.layer_flops * products + 2 * adapter.parameters * sweeps.all
    # A pipeline goes at the pace of its last stage, which has the whole head.
    heads = model.has_head * model.layout.pipeline
    head_flops = heads * work.head_flops * head_products
    # Quantised weights are expanded to 16 bits, whatever the stream's type.
    fp32_flops = model.is_fp32 * (head_flops + (model.quantization == "none") * layer_flops)
    moves = sweeps.all / rates.memory_bytes
    stream_bytes = work.fused_bytes if model.fused_layers else work.plain_bytes
    logit_bytes = heads * shape.vocab_size * _LOGIT_BYTES * (1 + 2 * sweeps.backward)
    terms = {
        "matmul": (layer_flops + head_flops - fp32_flops) / rates.flops,
        "fp32_matmul": fp32_flops / rates.fp32_flops,
        "elementwise": stream_bytes * model.compute_bytes / BF16 * moves,
        "adapters": _ADAPTER_COPIES * model.adapter_bytes * adapter.widths * moves,
        "expert_loop" if model.loops_experts else "expert_routing": work.routing_bytes * moves,
        "logits": logit_bytes / rates.memory_bytes,
        "casts": model.casts_activations * _CAST_BYTES * work.linear_widths * moves,
    }
    add(terms, _attention_terms(model, row_tokens, sweeps))
    return terms


def _attention_terms(model: TrainedModel, row_tokens: float, sweeps: Sweeps) -> Terms:
    """Two products with each key, and five in the backward pass. Eager attention skips no key."""
    shape, rates = model.shape, model.rates
    products = sweeps.forward + 2.5 * sweeps.backward
    flops_per_key = 4 * shape.attention_heads * shape.head_dim * products
    is_eager, terms = model.attention == "eager", {}
    keys = model_work(shape).keys_read(row_tokens / 2)
    if is_eager:
        keys = shape.attention_layers * row_tokens
        score_bytes = _SCORE_BYTES * shape.attention_heads * keys * sweeps.all
        terms["attention_scores"] = score_bytes / rates.memory_bytes
    if model.is_fp32:
        return terms | {"fp32_matmul": keys * flops_per_key / rates.fp32_flops}
    is_older = model.attention.endswith("2")
    flops_per_second = rates.older_attention_flops if is_older else rates.attention_flops
    return terms | {"attention": keys * flops_per_key / flops_per_second}


def _weight_terms(model: TrainedModel, tokens: float, sweeps: Sweeps) -> Terms:
    """What a pass does with the weights, however few its tokens."""
    work, layout = model_work(model.shape), model.layout
    parameters = work.dense_parameters / layout.tensor
    parameters += work.routed_parameters / max(layout.tensor, layout.expert)
    each_byte = parameters * work.read_share(tokens) / layout.pipeline / model.rates.memory_bytes
    reads = sweeps.forward + sweeps.backward
    # A trained weight's gradient is written, then added to those of earlier passes.
    gradients = 4 * sweeps.backward * model.trained_share
    terms = {"weight_reads": each_byte * model.compute_bytes * (reads + gradients)}
    if model.quantization == "nf4":
        terms["dequantising"] = each_byte * _DEQUANTISED_BYTES * reads
    elif model.quantization != "none":
        terms["unpacking"] = each_byte * _UNPACKED_BYTES * reads
    elif model.stored_bytes > model.compute_bytes:
        terms["weight_reads"] += each_byte * _CAST_BYTES * reads / model.weight_shards
    return terms


def _launch_terms(model: TrainedModel, sweeps: Sweeps) -> Terms:
    work, layout = model_work(model.shape), model.layout
    count = sweeps.all / layout.pipeline
    is_quantised = model.quantization != "none"
    looped_experts = model.loops_experts * work.experts / layout.expert
    return {
        "layer_launches": count * work.layers * LAYER_LAUNCH_SECONDS,
        "adapter_launches": count * model.adapter.modules * _ADAPTER_LAUNCH_SECONDS,
        "quantised_launches": count * is_quantised * work.linears * _QUANTISED_LAUNCH_SECONDS,
        "expert_launches": count * looped_experts * _EXPERT_LAUNCH_SECONDS,
        "shard_launches": count * _sharded_units(model) * _UNIT_LAUNCH_SECONDS,
    }


def _sharded_units(model: TrainedModel) -> int:
    """The modules that have hooks to gather their weights.

    FSDP1 cannot mix frozen and trained weights in a unit, so each half of an adapter is its own.
    """
    shape, halves = model.shape, 2 * model.adapter.modules
    by_strategy = {
        "fsdp": shape.layers + halves,
        "fsdp2": shape.layers,
        "zero3": model_work(shape).linears + halves,
    }
    return by_strategy.get(model.strategy, 0)


def _optimizer_terms(model: TrainedModel) -> Terms:
    rates, on_host = model.rates, model.host_optimizer_share
    own = model.trained_parameters / model.state_shards
    element_bytes = FP32 if model.adapter.modules else model.stored_bytes
    terms = {"optimizer": (1 - on_host) * own * _ADAM_TENSORS * element_bytes / rates.memory_bytes}
    if on_host:  # Gradients go down and weights come up, and all of a node's ranks share its RAM.
        step_seconds = rates.gpus_per_node / _HOST_ADAM_PARAMETERS_PER_SECOND
        terms["host_optimizer"] = on_host * own * (step_seconds + _CAST_BYTES / rates.host_bytes)
    return terms
