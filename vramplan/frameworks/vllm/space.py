"""A vLLM server: memory utilization and tensor parallelism. Spare GPUs hold replicas."""

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks import axes
from vramplan.memory.inference_release import Release, batch_defaults

_UTILIZATIONS = [percent / 100 for percent in (*range(10, 70, 5), *range(70, 96))]
# Each captured batch size and each sampled sequence takes memory outside the KV pool.
_SEQUENCE_LIMITS = (1024, 256, 64)
# A hybrid model must have a block of state for each sequence.
_HYBRID_SEQUENCE_LIMITS = (1024, 512, 256, 128, 64, 32, 16)


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    """One rung each: too low a utilization fails, as too high a one does."""
    vllm = Release.of(job, hardware)
    takes_what_is_free = vllm.is_extensible and not hardware.occupied_mib
    usual_tokens = batch_defaults(job, hardware, is_server=True)["max_num_batched_tokens"]
    tunings = axes.grid(
        job,
        rollout_tp_size=axes.tensor_parallel_sizes(job, hardware),
        max_num_seqs=_HYBRID_SEQUENCE_LIMITS if job.shape.state else _SEQUENCE_LIMITS,
        vllm_gpu_memory_utilization=_UTILIZATIONS + [1.0] * takes_what_is_free,
        max_num_batched_tokens=[usual_tokens],
    )
    return [[tuning] for tuning in tunings]


def side_ladders(job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
    return []


def handicap(job: Job) -> float:
    """A larger pool wins a tie: it holds prefixes and long requests."""
    return -axes.utilization_handicap(job)


def why(job: Job, hardware: Hardware) -> str:
    parallel = job.settings.rollout_tp_size
    replicas = hardware.gpu_count // parallel
    layout = f"{replicas} replica{'s' * (replicas > 1)} of {parallel} GPU{'s' * (parallel > 1)}"
    return f"{layout}, with a KV pool that keeps the most requests in flight"
