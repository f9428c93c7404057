"""What the planner may choose for the built-in engines."""

import math
from collections.abc import Sequence

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks.axes import grid, unpinned
from vramplan.frameworks.builtin import layout, timing, with_vllm
from vramplan.frameworks.builtin.engines import uses_vllm
from vramplan.memory.inference import splits_heads

# A CPU's matmuls are at full rate from a few hundred rows, and larger passes leave its cache.
_CPU_SEQUENCES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_GPU_SEQUENCES = (*_CPU_SEQUENCES, 192, 256, 384, 512, 768, 1024)
_CPU_TOKENS = (128, 256, 512, 1024)
_GPU_TOKENS = (512, 1024, 2048, 4096, 8192, 16384)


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


def handicap(job: Job) -> float:
    return 0


def why(job: Job, hardware: Hardware) -> str:
    settings, replicas = job.settings, timing.replicas(job, hardware)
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
    settings, is_cpu, replicas = job.settings, hardware.is_cpu, timing.replicas(job, hardware)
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
