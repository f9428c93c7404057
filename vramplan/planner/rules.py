"""The arithmetic that a framework insists on, at launch or only once a step runs."""

from collections.abc import Iterator

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.settings.declare import RL
from vramplan.core.trainer_recipe import trainer_problems
from vramplan.planner.batches import cap_tokens, sequences_per_step, sequences_per_update

MAX_VLLM_LORA_RANK = 512


def problems(job: Job, hardware: Hardware) -> list[str]:
    """Every rule that these settings break, whatever the memory."""
    if job.framework in ("trl", "nemo-rl"):
        return trainer_problems(job, hardware)
    if job.framework == "verl":
        return [*_engine_problems(job, hardware), *_verl_problems(job, hardware)]
    return list(_engine_problems(job, hardware)) if job.framework == "vllm" else []


def splits_heads(job: Job, tensor_parallel: int) -> bool:
    """vLLM splits the attention heads, and splits or replicates the KV heads."""
    heads, kv_heads = job.shape.attention_heads, job.shape.kv_heads
    kv_heads_spread = kv_heads % tensor_parallel == 0 or tensor_parallel % kv_heads == 0
    return heads % tensor_parallel == 0 and kv_heads_spread


def _engine_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings, shape = job.settings, job.shape
    tensor_parallel = settings.rollout_tp_size
    if hardware.gpu_count % tensor_parallel:
        yield (
            f"rollout_tp_size ({tensor_parallel}) must divide the GPU count ({hardware.gpu_count})."
        )
    if not splits_heads(job, tensor_parallel):
        yield (
            f"rollout_tp_size ({tensor_parallel}) must divide the {shape.attention_heads} "
            f"attention heads, and divide or be a multiple of the {shape.kv_heads} KV heads."
        )
    request_tokens = settings.max_model_len or (cap_tokens(job) if job.kind in RL else 0)
    if shape.max_positions and request_tokens > shape.max_positions:
        yield (
            f"max_model_len ({request_tokens}) is above the model's context of "
            f"{shape.max_positions} tokens. Shorten it, or the prompt and response caps."
        )
    if settings.lora_rank > MAX_VLLM_LORA_RANK:
        yield f"lora_rank ({settings.lora_rank}) is above vLLM's limit of {MAX_VLLM_LORA_RANK}."


def _verl_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    batch, parallel = settings.train_batch_size, settings.sequence_parallel_size
    mini_batch = settings.ppo_mini_batch_size or batch
    if settings.strategy not in ("fsdp", "fsdp2"):
        yield f"verl has no strategy {settings.strategy}: use fsdp or fsdp2."
    if mini_batch > batch:
        yield f"ppo_mini_batch_size ({mini_batch}) is above train_batch_size ({batch})."
    if parallel > 1 and not settings.use_remove_padding:
        yield "sequence_parallel_size above 1 needs use_remove_padding."
    if hardware.gpu_count % parallel or not splits_heads(job, parallel):
        yield (
            f"sequence_parallel_size ({parallel}) must divide the GPU count "
            f"({hardware.gpu_count}) and the {job.shape.attention_heads} attention heads."
        )
        return
    ranks = hardware.gpu_count // parallel
    step, update = sequences_per_step(job), sequences_per_update(job)
    totals = {step: f"train_batch_size ({batch})"}
    totals.setdefault(update, f"ppo_mini_batch_size ({mini_batch})")
    uneven = [
        f"{name} x rollout_n ({settings.rollout_n}) = {total} does not split over {ranks} "
        "data-parallel GPUs. Change the batch, rollout_n or the GPU count."
        for total, name in totals.items()
        if total % ranks
    ]
    yield from uneven
    if settings.use_dynamic_bsz:
        yield from _token_budget_problems(job)
    elif not uneven:
        yield from _verl_micro_batch_problems(job, step // ranks, update // ranks)


def _token_budget_problems(job: Job) -> Iterator[str]:
    for name in ("ppo_max_token_len_per_gpu", "log_prob_max_token_len_per_gpu"):
        budget = getattr(job.settings, name)
        if budget and budget * job.settings.sequence_parallel_size < cap_tokens(job):
            yield f"{name} ({budget}) cannot hold one sequence of {cap_tokens(job)} tokens."


def _verl_micro_batch_problems(job: Job, step_share: int, update_share: int) -> Iterator[str]:
    settings = job.settings
    shares = {
        "actor_micro_batch": update_share,
        "critic_micro_batch": update_share,
        "rollout_logprob_micro_batch": step_share,
    }
    if settings.use_kl_reference and not settings.lora_rank:
        shares["ref_logprob_micro_batch"] = step_share
    for name, share in shares.items():
        size = getattr(settings, name)
        if size and share % size:
            yield f"{name} ({size}) must divide the {share} sequences that each GPU gets."
