"""How far a verl job lies from the runs that a fit has seen."""

import math
from collections.abc import Iterable, Mapping

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.predictor.terms import verl_tokens

Ranges = dict[str, tuple[float, float]]

# Token counts are smooth and only roughly known, so a little past the data is still inside it.
_TOKEN_SLACK = 1.3
_SLACK = {"response length": _TOKEN_SLACK, "micro-batch tokens": _TOKEN_SLACK}
_OFF, _ON = 1, 2


def traits(job: Job, hardware: Hardware) -> dict[str, float]:
    """Positive figures, compared by ratio. A switch counts as a doubling."""
    settings, shape = job.settings, job.shape
    batch = verl_tokens.batch(settings, hardware.gpu_count)
    switches = {
        "PPO": job.kind == "ppo",
        "full fine-tuning": not settings.lora_rank,
        "parameter offload": settings.parameter_offload,
        "optimizer offload": settings.optimizer_offload,
        "activation offload": settings.activation_offload,
        "an engine that never sleeps": not settings.free_cache_engine,
        "the CUDA graph setting": settings.enforce_eager,
        "dynamic batching": settings.use_dynamic_bsz,
        "padded batches": not settings.use_remove_padding,
        "no gradient checkpointing": not settings.gradient_checkpointing,
        "fused or chunked logits": settings.use_fused_kernels or settings.entropy_chunking,
        "an entropy bonus": settings.entropy_coeff > 0,
        "a whole-model summon": bool(settings.lora_rank) and not settings.layered_summon,
        "the sharding strategy": settings.strategy != "fsdp",
        "16-bit master weights": settings.dtype != "float32",
        "quantisation": (settings.quantization or shape.quantization) != "none"
        or settings.kv_cache_dtype != "auto",
        "a mixture of experts": shape.experts > 0,
        "latent or hybrid attention": shape.latent_kv_dim or shape.attention_layers < shape.layers,
    }
    return {
        "model size": shape.parameters,
        "GPU count": hardware.gpu_count,
        "several nodes": min(hardware.nodes, _ON),
        "tensor parallelism": settings.rollout_tp_size,
        "sequence parallelism": settings.sequence_parallel_size,
        # Only more than was measured is a risk for these, so small values count alike.
        "LoRA rank": max(settings.lora_rank, 64),
        "max_num_seqs": max(settings.max_num_seqs, 64),
        "response length": max(batch.response_tokens, 256),
        "micro-batch tokens": max(batch.update_tokens, batch.log_prob_tokens, 4096),
        **{name: _ON if is_on else _OFF for name, is_on in switches.items()},
    }


def ranges_of(seen: Iterable[Mapping[str, float]]) -> Ranges:
    ranges: Ranges = {}
    for figures in seen:
        for name, value in figures.items():
            low, high = ranges.get(name, (value, value))
            ranges[name] = (min(low, value), max(high, value))
    return {name: (math.floor(low), math.ceil(high)) for name, (low, high) in ranges.items()}


def beyond(figures: Mapping[str, float], ranges: Ranges) -> dict[str, float]:
    """The traits outside their range, each with its distance in doublings."""
    distances = {}
    for name, value in figures.items():
        low, high = ranges.get(name, (value, value))
        if not low <= value <= high:
            ratio = max(low / value, value / high) / _SLACK.get(name, 1)
            if ratio > 1:
                distances[name] = math.log2(ratio)
    return distances
