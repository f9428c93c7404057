"""Building blocks of the search spaces."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from vramplan.core import Hardware, Job, Tuning
from vramplan.core.settings.declare import RL
from vramplan.memory.inference import splits_heads
from vramplan.memory.weights import engine_weights_mib

# Past this, a GPU is saturated and a larger pass only takes memory.
MAX_TOKENS_PER_PASS = 65_536
MAX_MICRO_BATCH = 256
# Of two utilizations that are equally fast, the lower leaves more room. This breaks that tie.
_UTILIZATION_HANDICAP = 1e-4
# Of a switch that has an upkeep, or an overhead that varies by machine: off, unless it gains this.
SWITCH_HANDICAP = 0.03

_COLOCATED_UTILIZATIONS = [percent / 100 for percent in range(10, 95, 5)]
_MOST_TENSOR_PARALLEL_SIZES = 3


def grid(job: Job, **axes: Sequence[Any]) -> list[Tuning]:
    """Every combination over the axes that the job has and does not pin."""
    free = {name: values for name, values in axes.items() if is_free(job, name)}
    return [dict(zip(free, values, strict=True)) for values in product(*free.values())]


def is_free(job: Job, name: str) -> bool:
    return job.applies(name) and name not in job.given


def unpinned(job: Job, tunings: Iterable[Tuning]) -> list[Tuning]:
    """The tunings without what the job pins or lacks, and without the repeats that leaves."""
    kept: list[Tuning] = []
    for tuning in tunings:
        free = {name: value for name, value in tuning.items() if is_free(job, name)}
        if free not in kept:
            kept.append(free)
    return kept


def tensor_parallel_sizes(job: Job, hardware: Hardware) -> list[int]:
    """The smallest valid sizes whose share of the weights fits a card; else the largest."""
    if "rollout_tp_size" in job.given:
        return [job.settings.rollout_tp_size]
    sizes = divisors(hardware.gpu_count, job.shape.attention_heads)
    valid = [size for size in sizes if splits_heads(job.shape, size)]
    holding = [size for size in valid if engine_weights_mib(job, size) < hardware.limit_mib]
    return holding[:_MOST_TENSOR_PARALLEL_SIZES] or valid[-1:]


def colocated_engines(job: Job, hardware: Hardware, **axes: Sequence[Any]) -> list[Tuning]:
    """Tensor parallelism, utilization and any other axes of a vLLM that shares a trainer's GPUs."""
    engines = []
    for size in tensor_parallel_sizes(job, hardware):
        weights_share = engine_weights_mib(job, size) / hardware.card.usable_mib
        shares = [share for share in _COLOCATED_UTILIZATIONS if share > weights_share]
        shares = shares or _COLOCATED_UTILIZATIONS[-1:]
        engines += grid(job, rollout_tp_size=[size], vllm_gpu_memory_utilization=shares, **axes)
    return engines


def utilization_handicap(job: Job) -> float:
    return _UTILIZATION_HANDICAP * job.settings.vllm_gpu_memory_utilization


def largest_micro_batch(tokens_per_item: float) -> int:
    return max(1, min(MAX_MICRO_BATCH, int(MAX_TOKENS_PER_PASS / tokens_per_item)))


def passes_reason(job: Job, hardware: Hardware, step_items: int) -> str:
    size = job.settings.actor_micro_batch
    passes = step_items * job.settings.sequence_parallel_size // (size * hardware.gpu_count)
    return f"a micro-batch of {size} takes {passes} pass{'es' * (passes != 1)} a step on each GPU"


def divisors(count: int, at_most: int) -> list[int]:
    return [size for size in range(1, min(count, at_most) + 1) if count % size == 0]


def batch_sizes(count: int, at_most: int) -> list[int]:
    """Divisors of `count`: every power of two, and others where they are a real step up."""
    sizes: list[int] = []
    for size in divisors(count, max(1, at_most)):
        is_power_of_two = size.bit_count() == 1
        if is_power_of_two or size >= 1.4 * sizes[-1]:
            sizes.append(size)
    return sizes


def batch_multiple(job: Job, hardware: Hardware) -> int:
    """The smallest `train_batch_size` that splits over the GPUs and any pinned micro-batch."""
    samples = job.settings.rollout_n if job.kind in RL else 1
    one_pass: int = hardware.gpu_count * job.given.get("actor_micro_batch", 1)
    return math.lcm(one_pass, samples) // samples
