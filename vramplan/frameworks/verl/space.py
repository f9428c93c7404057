"""GRPO and PPO in verl: micro-batches or token budgets, vLLM's share, offload, parallelism."""

import math

from vramplan.core import DTYPE_BYTES, Hardware, Job, Tuning
from vramplan.core.units import round_up
from vramplan.frameworks import axes
from vramplan.frameworks.verl.tokens import sequences_per_step, sequences_per_update
from vramplan.memory import roofline
from vramplan.memory.inference import splits_heads
from vramplan.memory.lengths import cap_tokens, mean_tokens, response_tokens

# Responses that may grow this long vary too much for a fixed count of sequences.
LONG_RESPONSE_TOKENS = 2048
_SEQUENCE_PARALLEL_FROM_TOKENS = 8192
_TOKEN_BUDGETS = [1024 * size for size in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)]
_MICRO_BATCHES = ("actor_micro_batch", "rollout_logprob_micro_batch", "ref_logprob_micro_batch")
_BUDGETS = ("ppo_max_token_len_per_gpu", "log_prob_max_token_len_per_gpu")
_USUAL_MICRO_BATCH = 8
_ADAM_BYTES_PER_PARAMETER = 8
# Parameter offload slowed five of six measured pairs by a fifth or more, and no measured run gained
# from the memory that it frees. So on the roofline's word alone, it has to win clearly.
_OFFLOAD_MUST_GAIN = 0.2


def with_default_batch(job: Job, hardware: Hardware) -> Job:
    if "train_batch_size" in job.given:
        return job
    multiple = axes.batch_multiple(job, hardware)
    if job.settings.train_batch_size % multiple:  # It must change, so leave room for tuning.
        multiple = math.lcm(multiple, hardware.gpu_count * _USUAL_MICRO_BATCH)
    multiple = job.settings.ppo_mini_batch_size or multiple
    return job.replace(train_batch_size=round_up(job.settings.train_batch_size, multiple))


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    engines = axes.colocated_engines(job, hardware)
    offloads = axes.grid(job, parameter_offload=[False, True], optimizer_offload=[False, True])
    return [
        [rung | engine | offload for rung in rungs]
        for size in _sequence_parallel_sizes(job, hardware)
        for rungs in [_rungs(job, hardware, size)]
        for offload in offloads
        for engine in engines
    ]


def side_ladders(job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
    """Larger log-prob passes: they keep nothing for a backward pass, so often they fit."""
    settings = job.replace(**tuning).settings
    if settings.use_dynamic_bsz:
        now = settings.log_prob_max_token_len_per_gpu or settings.ppo_max_token_len_per_gpu
        rungs = [{_BUDGETS[1]: budget} for budget in _TOKEN_BUDGETS if budget > now]
    else:
        now = settings.rollout_logprob_micro_batch or settings.actor_micro_batch
        sizes = _sizes(job, hardware, sequences_per_step(job), settings.sequence_parallel_size)
        rungs = [dict.fromkeys(_MICRO_BATCHES[1:], size) for size in sizes if size > now]
    return [axes.unpinned(job, rungs)]


def cost(job: Job, hardware: Hardware) -> float:
    settings = job.settings
    lengths = mean_tokens(job), response_tokens(job)
    rollout = roofline.rollout_seconds(job, hardware, sequences_per_step(job), *lengths)
    update_tokens, log_prob_tokens = _tokens_per_pass(job)
    update = _passes_seconds(job, hardware, update_tokens, trains=True)
    log_prob = _passes_seconds(job, hardware, log_prob_tokens, trains=False)
    has_critic = job.kind == "ppo"
    training = (1 + has_critic) * (update + log_prob) + settings.use_kl_reference * log_prob
    seconds = rollout + training + (1 + has_critic) * _offload_seconds(job, hardware)
    seconds *= 1 + settings.parameter_offload * _OFFLOAD_MUST_GAIN
    return seconds * (1 + axes.UTILIZATION_TIE_BREAK * settings.vllm_gpu_memory_utilization)


def why(job: Job, hardware: Hardware) -> str:
    settings = job.settings
    if settings.use_dynamic_bsz:
        batch = "a token budget keeps passes full and bounded as responses grow"
    else:
        batch = axes.passes_reason(job, hardware, sequences_per_step(job))
    if settings.parameter_offload:
        offload = "offload costs time in every step, but frees memory that is worth more here"
    elif settings.optimizer_offload:
        offload = "only the optimizer moves to the host, once a step"
    else:
        offload = "nothing is offloaded, which made measured steps faster"
    engine = "one vLLM engine on each GPU needs no collectives"
    if settings.rollout_tp_size > 1:
        engine = f"an engine over {settings.rollout_tp_size} GPUs leaves more room for KV"
    return f"{batch}; {offload}; {engine}"


def _is_dynamic(job: Job) -> bool:
    if "use_dynamic_bsz" in job.given:
        return job.settings.use_dynamic_bsz
    if job.given.keys() & _MICRO_BATCHES:
        return False
    is_long = response_tokens(job) >= LONG_RESPONSE_TOKENS
    return is_long or bool(job.given.keys() & _BUDGETS)


def _sequence_parallel_sizes(job: Job, hardware: Hardware) -> list[int]:
    if "sequence_parallel_size" in job.given or cap_tokens(job) < _SEQUENCE_PARALLEL_FROM_TOKENS:
        return [job.settings.sequence_parallel_size]
    sizes = (size for size in (1, 2, 4, 8) if hardware.gpu_count % size == 0)
    return [size for size in sizes if splits_heads(job.shape, size)]


def _rungs(job: Job, hardware: Hardware, parallel: int) -> list[Tuning]:
    rungs: list[Tuning]
    if _is_dynamic(job):
        least = round_up(cap_tokens(job) / parallel, 256)
        budgets = [least, *(budget for budget in _TOKEN_BUDGETS if budget > least)]
        rungs = [{"use_dynamic_bsz": True} | dict.fromkeys(_BUDGETS, size) for size in budgets]
    else:
        step_sizes = _sizes(job, hardware, sequences_per_step(job), parallel)
        rungs = [
            dict.fromkeys(_MICRO_BATCHES, max(fit for fit in step_sizes if fit <= size))
            | {"actor_micro_batch": size, "critic_micro_batch": size}
            for size in _sizes(job, hardware, sequences_per_update(job), parallel)
        ]
    layout = {"sequence_parallel_size": parallel} if parallel > 1 else {}
    return axes.unpinned(job, (rung | layout for rung in rungs))


def _sizes(job: Job, hardware: Hardware, sequences: int, parallel: int) -> list[int]:
    share = max(1, sequences * parallel // hardware.gpu_count)
    return axes.batch_sizes(share, axes.largest_micro_batch(mean_tokens(job) / parallel))


def _tokens_per_pass(job: Job) -> tuple[float, float]:
    """One GPU's tokens in a pass of the update, and in a log-prob pass."""
    settings = job.settings
    if settings.use_dynamic_bsz:
        budget = settings.ppo_max_token_len_per_gpu
        return budget, settings.log_prob_max_token_len_per_gpu or budget
    tokens = mean_tokens(job) / settings.sequence_parallel_size
    log_prob_batch = settings.rollout_logprob_micro_batch or settings.actor_micro_batch
    return settings.actor_micro_batch * tokens, log_prob_batch * tokens


def _passes_seconds(job: Job, hardware: Hardware, pass_tokens: float, *, trains: bool) -> float:
    gpu_tokens = sequences_per_step(job) * mean_tokens(job) / hardware.gpu_count
    pass_tokens = min(pass_tokens, gpu_tokens)
    seconds = roofline.pass_seconds(job, hardware, pass_tokens, trains=trains)
    slowdown = roofline.parallel_slowdown(job.settings.sequence_parallel_size)
    return gpu_tokens / pass_tokens * seconds * slowdown


def _offload_seconds(job: Job, hardware: Hardware) -> float:
    settings, shape = job.settings, job.shape
    trained = (
        shape.lora_parameters(settings.lora_rank, settings.lora_target_modules) or shape.parameters
    )
    weight_bytes = shape.parameters * DTYPE_BYTES.get(settings.dtype, 2)
    # Weights travel for each of a step's three passes, the optimizer's state for one.
    optimizer_bytes = trained * _ADAM_BYTES_PER_PARAMETER / 3
    moved_bytes = settings.optimizer_offload * optimizer_bytes
    moved_bytes += settings.parameter_offload * weight_bytes
    return roofline.offload_seconds(moved_bytes / hardware.gpu_count)
