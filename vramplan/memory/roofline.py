"""Rough seconds for the parts of a step. They only rank candidates, and are never shown.

Constants marked "measured" are read off the step times in `data/rlvrambench/runs.csv`
(A100-40GB). The others are round figures for data-centre GPUs.
"""

import math

from vramplan.core import GIB, MIB, Hardware, Job
from vramplan.memory.weights import BF16, stored_bytes

_ACHIEVED_SHARE_OF_PEAK_FLOPS = 0.4
_ACHIEVED_SHARE_OF_BANDWIDTH = 0.7
# Measured: a training pass takes this long for each layer, however small its batch.
_PASS_SECONDS_PER_LAYER = 0.012
_LORA_PASS_SECONDS_PER_LAYER = 0.04
# Measured: what parameter offload adds to a step, for each GiB of a GPU's shard.
_OFFLOAD_SECONDS_PER_GIB = 1.6
_DECODE_SECONDS_PER_LAYER = 0.0002
# Each doubling of a tensor- or sequence-parallel group adds collectives to every layer.
_SLOWDOWN_PER_DOUBLING = 0.25
_LINK_BYTES_PER_SECOND = 100e9
_PCIE_BYTES_PER_SECOND = 12e9
_ENGINE_OVERHEAD_MIB = 1536


def pass_seconds(job: Job, hardware: Hardware, tokens: float, *, trains: bool) -> float:
    """One micro-batch on one GPU: bound by launches when small, by arithmetic when large."""
    settings, shape = job.settings, job.shape
    backward = (1 if settings.lora_rank else 2) + settings.gradient_checkpointing
    forwards = 1 + backward if trains else 1
    flops = 2 * shape.active_parameters * tokens * forwards
    per_layer = _LORA_PASS_SECONDS_PER_LAYER if settings.lora_rank else _PASS_SECONDS_PER_LAYER
    launch_seconds = shape.layers * per_layer * forwards / 4
    return math.hypot(launch_seconds, flops / _flops_per_second(hardware))


def gather_seconds(job: Job, *, from_host: bool = False) -> float:
    """Bringing every layer's sharded 16-bit weights to a GPU, for the forward and backward pass."""
    speed = _PCIE_BYTES_PER_SECOND if from_host else _LINK_BYTES_PER_SECOND
    return 2 * 2 * job.shape.parameters / speed


def offload_seconds(state_bytes_per_gpu: float) -> float:
    return _OFFLOAD_SECONDS_PER_GIB * state_bytes_per_gpu / GIB


def parallel_slowdown(group_size: int) -> float:
    return 1 + _SLOWDOWN_PER_DOUBLING * math.log2(group_size)


def engine_weights_mib(job: Job, tensor_parallel: int) -> float:
    quantization = job.settings.quantization or job.shape.quantization
    return stored_bytes(job.shape, quantization, BF16) / tensor_parallel / MIB


def rollout_seconds(
    job: Job, hardware: Hardware, sequences: float, context_tokens: float, new_tokens: float
) -> float:
    """vLLM decoding `sequences` over all GPUs, in as many waves as its KV pool makes it take.

    A pool that holds them all gains nothing from growing, as the measured runs show.
    """
    settings, shape = job.settings, job.shape
    parallel = settings.rollout_tp_size
    weights_mib = engine_weights_mib(job, parallel)
    budget_mib = settings.vllm_gpu_memory_utilization * hardware.card.usable_mib
    sequence_mib = 2 * shape.kv_elements_per_token(parallel) * context_tokens / MIB
    pool_sequences = (budget_mib - weights_mib - _ENGINE_OVERHEAD_MIB) / sequence_mib
    per_engine = sequences * parallel / hardware.gpu_count
    in_flight = max(0.01, min(per_engine, settings.max_num_seqs, pool_sequences))

    read_bytes = (weights_mib + in_flight * sequence_mib / 2) * MIB
    read_seconds = read_bytes / (hardware.card.bandwidth_gb_s * 1e9 * _ACHIEVED_SHARE_OF_BANDWIDTH)
    flop_seconds = 2 * shape.active_parameters * in_flight / parallel / _flops_per_second(hardware)
    step_seconds = shape.layers * _DECODE_SECONDS_PER_LAYER + read_seconds + flop_seconds
    return per_engine / in_flight * new_tokens * step_seconds * parallel_slowdown(parallel)


def _flops_per_second(hardware: Hardware) -> float:
    return hardware.card.tflops * 1e12 * _ACHIEVED_SHARE_OF_PEAK_FLOPS
