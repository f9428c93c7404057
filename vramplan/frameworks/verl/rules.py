"""The arithmetic that verl insists on, at launch or only once a step runs."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.frameworks.verl.tokens import sequences_per_step, sequences_per_update
from vramplan.memory import inference
from vramplan.memory.inference import MAX_LORA_RANK
from vramplan.memory.lengths import cap_tokens


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    yield from inference.problems(job, hardware, settings.max_model_len or cap_tokens(job))
    if settings.lora_rank > MAX_LORA_RANK:
        yield f"lora_rank ({settings.lora_rank}) is above vLLM's limit of {MAX_LORA_RANK}."
    if settings.quantization not in (None, "none", "fp8", job.shape.quantization):
        yield f"verl quantises its rollouts to fp8, but not to {settings.quantization}."
    yield from _batch_problems(job, hardware)


def _batch_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    batch, parallel = settings.train_batch_size, settings.sequence_parallel_size
    mini_batch = settings.ppo_mini_batch_size or batch
    if settings.strategy not in ("fsdp", "fsdp2"):
        yield f"verl has no strategy {settings.strategy}: use fsdp or fsdp2."
    if mini_batch > batch:
        yield f"ppo_mini_batch_size ({mini_batch}) is above train_batch_size ({batch})."
    if parallel > 1 and not settings.use_remove_padding:
        yield "sequence_parallel_size above 1 needs use_remove_padding."
    if hardware.gpu_count % parallel or not inference.splits_heads(job.shape, parallel):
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
        if step % hardware.gpu_count:
            yield (
                f"verl wants train_batch_size ({batch}) x rollout_n ({settings.rollout_n}) to be a "
                f"multiple of all {hardware.gpu_count} GPUs, even where they share sequences."
            )
        yield from _micro_batch_problems(job, step // ranks, update // ranks)


def _token_budget_problems(job: Job) -> Iterator[str]:
    for name in ("ppo_max_token_len_per_gpu", "log_prob_max_token_len_per_gpu"):
        budget = getattr(job.settings, name)
        if budget and budget * job.settings.sequence_parallel_size < cap_tokens(job):
            yield f"{name} ({budget}) cannot hold one sequence of {cap_tokens(job)} tokens."


def _micro_batch_problems(job: Job, step_share: int, update_share: int) -> Iterator[str]:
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
