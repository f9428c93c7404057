"""A vLLM server: memory utilization and tensor parallelism. Spare GPUs hold replicas."""

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks import axes
from vramplan.memory import roofline
from vramplan.memory.inference_release import Release, batch_defaults

_UTILIZATIONS = [percent / 100 for percent in (*range(10, 70, 5), *range(70, 96))]
# Each captured batch size and each sampled sequence takes memory outside the KV pool.
_SEQUENCE_LIMITS = (1024, 256, 64)
# A hybrid model must have a block of state for each sequence.
_HYBRID_SEQUENCE_LIMITS = (1024, 512, 256, 128, 64, 32, 16)
_USUAL_REQUEST_TOKENS = 2048
_QUEUED_REQUESTS = 10**6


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


def cost(job: Job, hardware: Hardware) -> float:
    """Time for a long queue. A larger pool wins a tie: it holds prefixes and long requests."""
    settings = job.settings
    usual_tokens = (settings.mean_prompt_length or 0) + (settings.mean_response_length or 0)
    tokens = usual_tokens or min(_USUAL_REQUEST_TOKENS, settings.max_model_len or 10**9)
    seconds = roofline.rollout_seconds(job, hardware, _QUEUED_REQUESTS, tokens, 1)
    return seconds * (1 - axes.UTILIZATION_TIE_BREAK * settings.vllm_gpu_memory_utilization)


def why(job: Job, hardware: Hardware) -> str:
    parallel = job.settings.rollout_tp_size
    replicas = hardware.gpu_count // parallel
    layout = f"{replicas} replica{'s' * (replicas > 1)} of {parallel} GPU{'s' * (parallel > 1)}"
    return f"{layout}, with a KV pool that keeps the most requests in flight"
