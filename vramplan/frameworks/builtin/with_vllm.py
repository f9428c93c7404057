"""Generation by vLLM. On a GPU, a worker is planned as the server that it would be."""

import math
import os
from dataclasses import replace

from vramplan.core import DTYPE_BYTES, MIB, Footprint, Hardware, Job, Tuning
from vramplan.frameworks.builtin import layout
from vramplan.memory import weights
from vramplan.memory.inference_release import batch_defaults

_UTILIZATIONS = [percent / 100 for percent in (*range(10, 80, 5), *range(80, 96, 2))]
_USUAL_UTILIZATION = 0.9
_FEWER_SEQUENCES = (256, 64, 16)
_CPU_SEQUENCES = (1, 8, 32, 128)
# The longest prompt is known from a sample, so a request gets this much more room.
_SPARE_SHARE, _SPARE_TOKENS = 0.25, 256
# vLLM's block of KV cache on a CPU. It keeps one for itself.
_CPU_BLOCK_TOKENS = 128
# Measured with vLLM 0.32 on the CPU: the worker, and the process that vLLM starts.
_CPU_RUNTIME_MIB = 1900
_CPU_ERROR = 0.15


def request_tokens(job: Job) -> int:
    """vLLM's `max_model_len`."""
    prompt = (1 + _SPARE_SHARE) * layout.longest_prompt_tokens(job.settings) + _SPARE_TOKENS
    wanted = math.ceil(prompt) + layout.response_tokens(job.settings)
    return min(wanted, job.shape.max_positions or wanted)


def as_server(job: Job) -> Job:
    settings = job.settings
    same = ("dtype", "quantization", "enforce_eager", "max_num_seqs", "max_num_batched_tokens")
    return Job(
        "serve",
        job.model,
        shape=job.shape,
        rollout_tp_size=settings.devices_per_replica,
        vllm_gpu_memory_utilization=settings.vllm_gpu_memory_utilization or _USUAL_UTILIZATION,
        max_model_len=request_tokens(job),
        **{name: getattr(settings, name) for name in same},
    )


def cpu_pool_bytes(job: Job) -> int:
    """Room for the sequences in flight at their mean length, and for the longest request."""
    if space_gib := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):  # vLLM lets it win.
        return int(space_gib) * 1024 * MIB
    settings = job.settings
    each = layout.own_prompt_tokens(settings) + settings.max_response_length + _CPU_BLOCK_TOKENS
    tokens = request_tokens(job) + 2 * _CPU_BLOCK_TOKENS + settings.max_num_seqs * each
    return math.ceil(tokens * job.shape.kv_elements_per_token() * _cpu_element_bytes(job))


def footprint(job: Job, hardware: Hardware) -> Footprint:
    if hardware.is_cpu:
        stored_bytes = weights.stored_bytes(
            job.shape, job.shape.quantization, _cpu_element_bytes(job)
        )
        terms = {"weights": stored_bytes / MIB, "kv cache": cpu_pool_bytes(job) / MIB}
        stages = {"serving": terms | {"runtime": _CPU_RUNTIME_MIB}}
        return Footprint(stages, kv_cache_mib=terms["kv cache"], relative_error=_CPU_ERROR)
    server = as_server(job)
    served = server.tool.memory.footprint(server, hardware)
    if not job.settings.adapter:
        return served
    return replace(served, notes=[*served.notes, "The adapter takes a little of the KV pool."])


def batches(job: Job, hardware: Hardware, sequences: float) -> list[Tuning]:
    """A ladder for a worker with so many sequences to do. Its first rung starts, if any does."""
    if hardware.is_cpu:
        counts = _CPU_SEQUENCES[: 1 + sum(count < sequences for count in _CPU_SEQUENCES)]
        eager = {"max_num_batched_tokens": 2048, "enforce_eager": True}
        return [eager | {"max_num_seqs": count} for count in counts]
    usual = batch_defaults(as_server(job), hardware, is_server=False)
    most = min(usual["max_num_seqs"], max(1, sequences))
    counts = (int(most), *(count for count in _FEWER_SEQUENCES if count < most))
    rungs = [
        [usual | {"vllm_gpu_memory_utilization": share, "max_num_seqs": count} for count in counts]
        for share in _UTILIZATIONS
    ]
    starting = (next((each for each in at if _starts(job, hardware, each)), None) for at in rungs)
    return list(filter(None, starting)) or [rungs[-1][-1]]


def _starts(job: Job, hardware: Hardware, tuning: Tuning) -> bool:
    rules = footprint(job.unless_given(tuning), hardware).admissions
    return all(rule.need_mib + 3 * rule.error_mib <= rule.available_mib for rule in rules)


def _cpu_element_bytes(job: Job) -> int:
    return DTYPE_BYTES.get(job.settings.dtype, weights.FP32)
