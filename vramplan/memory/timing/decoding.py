"""The time of generation: prefill, then steps that each add a token to every sequence in flight."""

import math
from functools import lru_cache
from typing import NamedTuple

from vramplan.core import MIB, Hardware, Job, ModelShape, Terms
from vramplan.core.step import Phase
from vramplan.memory.timing.model_work import AdapterWork, adapter_work, model_work
from vramplan.memory.timing.passes import LAYER_LAUNCH_SECONDS, longest_of
from vramplan.memory.timing.rates import Rates, add, rates_of
from vramplan.memory.weights import BF16, FP32, engine_weights_mib

# Of a budget, what is neither weights nor KV pool: roughly, since the search asks very often.
_ENGINE_OVERHEAD_MIB = 1536
# Chosen: the share of samples that never stop. Under 1% did in RLVRAMBench's GSM8K runs.
_RUNAWAY_SHARE = 0.001
# Long responses stay in flight the longest, so those in flight are past half of the mean.
_READ_SHARE, _HELD_SHARE = 0.6, 0.8

# Nominal seconds of one step of decoding, for each layer or adapted module.
_KERNEL_SECONDS = 6e-5
_COLLECTIVE_SECONDS = 2e-5
_ADAPTER_KERNEL_SECONDS = 1.5e-5
_EAGER_LAUNCH_SECONDS = 5e-4
_EAGER_ADAPTER_SECONDS = 8e-5
# And of the engine's own Python, for the step and for each sequence in it.
_STEP_SECONDS, _SEQUENCE_SECONDS = 2e-3, 2e-5
_SAMPLER_BYTES = 6 * FP32
_PARKED_BYTES_PER_SECOND = 4e9
_WAKE_UP_SECONDS = 1.0
_SENT_BYTES_PER_SECOND, _SENT_LAYER_SECONDS = 10e9, 0.03


class Engine(NamedTuple):
    """One copy of a model that generates or only reads."""

    shape: ModelShape
    rates: Rates
    weight_bytes: float
    """Over all of its GPUs."""
    most_sequences: float
    most_tokens: int
    """In one pass over prompts."""
    tensor: int = 1
    pool_bytes: float = math.inf
    """The KV pool of one GPU."""
    kv_bytes: int = BF16
    adapter: AdapterWork = AdapterWork()
    is_eager: bool = False
    runs_transformers: bool = False
    """Whether its layers are transformers' own, unfused and launched from Python."""


class Requests(NamedTuple):
    """One engine's share of the work."""

    sequences: float
    prompts: float
    """Those that it prefills: samples of one prompt share that."""
    prompt_tokens: float
    response_tokens: float
    longest_tokens: float
    """Of the response that all wait for. 0 where more requests always follow."""


def serving_engine(job: Job, hardware: Hardware) -> Engine:
    """vLLM or its like, as the job's settings describe it."""
    settings, tensor = job.settings, job.settings.rollout_tp_size
    weights_mib = engine_weights_mib(job, tensor)
    budget_mib = settings.vllm_gpu_memory_utilization * hardware.card.usable_mib
    pool_mib = 1024 * (settings.kv_pool_gib or 0) or budget_mib - weights_mib - _ENGINE_OVERHEAD_MIB
    return Engine(
        shape=job.shape,
        rates=rates_of(hardware),
        weight_bytes=weights_mib * tensor * MIB,
        most_sequences=settings.max_num_seqs,
        most_tokens=settings.max_num_batched_tokens,
        tensor=tensor,
        pool_bytes=pool_mib * MIB,
        kv_bytes=1 if settings.kv_cache_dtype == "fp8" else BF16,
        is_eager=settings.enforce_eager,
    )


def with_adapter(engine: Engine, job: Job) -> Engine:
    """An engine that applies the job's adapter itself, where others are sent merged weights."""
    rank, targets = job.settings.lora_rank, job.settings.lora_target_modules
    return engine._replace(adapter=adapter_work(job.shape, rank, targets))


def round_of(
    job: Job, sequences: float, engines: float, prompt_tokens: float, response_tokens: float
) -> Requests:
    """An engine's share of an RL step, which ends with the longest response of any engine."""
    cap_tokens, engines = job.settings.max_response_length, min(engines, sequences)
    longest = longest_of(sequences, response_tokens, cap_tokens)
    longest += (cap_tokens - longest) * (1 - (1 - _RUNAWAY_SHARE) ** sequences)
    shared_by = max(1, job.settings.rollout_n / engines)
    own = sequences / engines
    return Requests(own, own / shared_by, prompt_tokens, response_tokens, longest)


@lru_cache(maxsize=1024)
def generation(stage: str, engine: Engine, requests: Requests) -> tuple[Phase, ...]:
    """Full batches while sequences wait for a place; then one that drains.

    A pool that holds all sequences gains nothing from growing, as the measured runs show.
    """
    sequences, prompts, prompt, response, longest = requests
    held_bytes = _kv_bytes(engine, prompt + _HELD_SHARE * response)
    in_flight = min(engine.most_sequences, max(1, engine.pool_bytes / max(1, held_bytes)))
    in_flight = min(in_flight, sequences) if longest else in_flight
    context = prompt + _READ_SHARE * response
    waiting = sequences - in_flight if longest else sequences
    phases = [prefill(stage, engine, prompts * prompt, prompt)] if prompts else []
    if waiting:
        terms = decode_terms(engine, in_flight, context)
        phases.append(Phase(stage, waiting * response / in_flight, terms))
    if longest:
        terms = decode_terms(engine, in_flight * response / longest, context)
        phases.append(Phase(stage, longest, terms))
    return tuple(phases)


def prefill(stage: str, engine: Engine, tokens: float, row_tokens: float) -> Phase:
    """Reading so many tokens, in passes that are full."""
    shape, size = engine.shape, engine.most_tokens
    terms = _pass_terms(engine._replace(is_eager=True), size, logits=size / max(1, row_tokens))
    keys = model_work(shape).keys_read(row_tokens / 2)
    flops = 4 * shape.attention_heads * shape.head_dim * keys * size / engine.tensor
    return Phase(stage, tokens / size, terms | {"attention": flops / engine.rates.attention_flops})


def decode_terms(engine: Engine, sequences: float, context_tokens: float) -> Terms:
    """One step, for sequences that each read so many tokens of their own."""
    terms = _pass_terms(engine, sequences, logits=sequences)
    terms["kv_reads"] = sequences * _kv_bytes(engine, context_tokens) / engine.rates.memory_bytes
    terms["scheduler"] = _STEP_SECONDS + _SEQUENCE_SECONDS * sequences
    return terms


def sleep_terms(engine: Engine, *, keeps_weights: bool) -> Terms:
    """Giving its memory to the trainer and taking it back. Kept weights wait in host RAM."""
    parked_bytes = keeps_weights * engine.weight_bytes / engine.tensor
    return {"wake_up": _WAKE_UP_SECONDS, "parking": parked_bytes / _PARKED_BYTES_PER_SECOND}


def refit_terms(engine: Engine, sent_bytes: float) -> Terms:
    """Handing it new weights, tensor by tensor. Each of its GPUs is given all of them."""
    seconds = engine.shape.layers * _SENT_LAYER_SECONDS + sent_bytes / _SENT_BYTES_PER_SECOND
    return {"weight_transfer": seconds}


def _kv_bytes(engine: Engine, context_tokens: float) -> float:
    """Of one sequence on one GPU, with any recurrent state."""
    shape, state = engine.shape, engine.shape.state
    elements = sum(
        cache.layers * cache.elements(engine.tensor) * min(context_tokens, cache.window or math.inf)
        for cache in shape.caches
    )
    state_bytes = BF16 * state.layers * state.recurrent_elements / engine.tensor if state else 0
    return elements * engine.kv_bytes + state_bytes


def _pass_terms(engine: Engine, tokens: float, logits: float) -> Terms:
    """Products are bound by reading the weights until the batch is large."""
    shape, rates, tensor = engine.shape, engine.rates, engine.tensor
    work, adapter = model_work(shape), engine.adapter
    read_seconds = engine.weight_bytes * work.read_share(tokens) / tensor / rates.memory_bytes
    flops = (work.layer_flops + 2 * adapter.parameters) * tokens + work.head_flops * logits
    moved_bytes = work.plain_bytes if engine.runs_transformers else work.fused_bytes
    terms = {
        "weight_reads": read_seconds,
        "matmul": math.hypot(read_seconds, flops / tensor / rates.flops) - read_seconds,
        "elementwise": tokens * moved_bytes / tensor / rates.memory_bytes,
        "logits": logits * shape.vocab_size * _SAMPLER_BYTES / rates.memory_bytes,
        "kernel_latency": work.layers * (_KERNEL_SECONDS + (tensor > 1) * 2 * _COLLECTIVE_SECONDS),
    }
    if work.experts:
        terms["expert_routing"] = tokens * work.routing_bytes / rates.memory_bytes
        terms["kernel_latency"] += work.layers * _KERNEL_SECONDS
    if adapter.modules:
        terms["adapter_latency"] = adapter.modules * _ADAPTER_KERNEL_SECONDS
        terms["decode_adapter_launches"] = (
            engine.is_eager * adapter.modules * _EAGER_ADAPTER_SECONDS
        )
    if engine.runs_transformers:
        terms["layer_launches"] = work.layers * LAYER_LAUNCH_SECONDS
    elif engine.is_eager:
        terms["decode_launches"] = work.layers * _EAGER_LAUNCH_SECONDS
    add(terms, rates.exchange(4 * work.layers * shape.hidden_size * BF16 * tokens, tensor))
    return terms
