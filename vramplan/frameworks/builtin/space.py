"""What the planner may choose for the built-in engines, and a roofline to rank the choices."""

import math
from collections.abc import Sequence

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks.axes import grid, unpinned
from vramplan.frameworks.builtin import layout, with_vllm
from vramplan.frameworks.builtin.engines import uses_vllm
from vramplan.frameworks.builtin.memory import dtype_bytes, weight_bytes
from vramplan.memory.inference import splits_heads

# A CPU's matmuls are at full rate from a few hundred rows, and larger passes leave its cache.
_CPU_SEQUENCES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_GPU_SEQUENCES = (*_CPU_SEQUENCES, 192, 256, 384, 512, 768, 1024)
_CPU_TOKENS = (128, 256, 512, 1024)
_GPU_TOKENS = (512, 1024, 2048, 4096, 8192, 16384)

_GPU_SHARE_OF_PEAK = 0.5
# Python and kernel launches, whatever the batch.
_LAYER_SECONDS = 0.0007


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    """One for each count of devices that a replica can be split over, the fewest first."""
    # A process sees one MIG instance, whatever it is given.
    is_single = hardware.is_cpu or " MIG " in hardware.card.name
    most = 1 if is_single else min(hardware.gpus_per_node, job.shape.layers)
    counts = [n for n in range(1, most + 1) if not uses_vllm(job) or splits_heads(job.shape, n)]
    return [
        unpinned(job, (spread | rung for rung in _batches(job.replace(**spread), hardware)))
        for spread in grid(job, devices_per_replica=counts)
    ]


def side_ladders(job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
    return []


def cost(job: Job, hardware: Hardware) -> float:
    """Seconds for each row of a long input, on all of the hardware."""
    settings = job.settings
    if job.kind != "generate":
        seconds = _prefill_seconds(job, hardware, layout.row_tokens(job))
    elif uses_vllm(job) and not hardware.is_cpu:
        prefill = _prefill_seconds(job, hardware, layout.own_prompt_tokens(settings))
        seconds = prefill + with_vllm.row_seconds(job, hardware)
    else:
        tokens = settings.mean_response_length or settings.max_response_length
        steps = settings.rollout_n * tokens / settings.max_num_seqs
        prefill = _prefill_seconds(job, hardware, layout.own_prompt_tokens(settings))
        seconds = prefill + steps * _decode_seconds(job, hardware, tokens)
    return seconds / _replicas(job, hardware)


def why(job: Job, hardware: Hardware) -> str:
    settings, replicas = job.settings, _replicas(job, hardware)
    batch = (
        f"{settings.max_num_seqs:,} sequences in flight"
        if job.kind == "generate"
        else f"{settings.max_num_batched_tokens:,} tokens in a pass"
    )
    spread = f" on each of {replicas} replicas" if replicas > 1 else ""
    devices = settings.devices_per_replica
    split = f", split over {devices} GPUs" if devices > 1 else ""
    batch += " in vLLM" * uses_vllm(job)
    return f"{batch}{spread}{split}; the larger the batch, the less often the weights are read"


def _batches(job: Job, hardware: Hardware) -> list[Tuning]:
    settings, is_cpu, replicas = job.settings, hardware.is_cpu, _replicas(job, hardware)
    rows = math.inf if settings.input_rows is None else math.ceil(settings.input_rows / replicas)
    if uses_vllm(job):
        return with_vllm.batches(job, hardware, rows * settings.rollout_n)
    budgets: Sequence[int] = _CPU_TOKENS if is_cpu else _GPU_TOKENS
    if job.kind != "generate":
        all_tokens = settings.shared_prefix_length + rows * layout.row_tokens(job)
        budgets = _up_to(budgets, all_tokens)
    if job.kind != "generate" or "max_num_seqs" in job.given:
        return [{"max_num_batched_tokens": tokens} for tokens in budgets]
    sequences = _up_to(_CPU_SEQUENCES if is_cpu else _GPU_SEQUENCES, rows * settings.rollout_n)
    tokens_each = 8 if is_cpu else 16
    return [
        {"max_num_seqs": count, "max_num_batched_tokens": _up_to(budgets, tokens_each * count)[-1]}
        for count in sequences
    ]


def _up_to(rungs: Sequence[int], enough: float) -> Sequence[int]:
    return rungs[: 1 + sum(rung < enough for rung in rungs)]


def _replicas(job: Job, hardware: Hardware) -> int:
    return max(1, hardware.gpus_per_node // job.settings.devices_per_replica) * hardware.nodes


def _prefill_seconds(job: Job, hardware: Hardware, tokens: float) -> float:
    size = job.settings.max_num_batched_tokens
    return tokens / size * _pass_seconds(job, hardware, size, kv_tokens=0)


def _decode_seconds(job: Job, hardware: Hardware, response_tokens: float) -> float:
    settings, sequences = job.settings, job.settings.max_num_seqs
    prompt = layout.own_prompt_tokens(settings) / min(settings.rollout_n, sequences)
    kv_tokens = settings.shared_prefix_length + sequences * (prompt + response_tokens / 2)
    return _pass_seconds(job, hardware, sequences, kv_tokens)


def _pass_seconds(job: Job, hardware: Hardware, tokens: int, kv_tokens: float) -> float:
    shape, card = job.shape, hardware.card
    flops = (1 if hardware.is_cpu else _GPU_SHARE_OF_PEAK) * card.tflops * 1e12
    bytes_per_second = card.bandwidth_gb_s * 1e9
    kv_bytes = kv_tokens * shape.kv_elements_per_token() * dtype_bytes(job, hardware)
    read_bytes = kv_bytes + weight_bytes(job, hardware) * job.settings.devices_per_replica
    compute_seconds = 2 * shape.active_parameters * tokens / flops
    return compute_seconds + read_bytes / bytes_per_second + shape.layers * _LAYER_SECONDS
