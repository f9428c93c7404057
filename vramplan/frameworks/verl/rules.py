"""The arithmetic that verl insists on, at launch or only once a step runs."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.frameworks.verl import engines, fsdp, placement
from vramplan.frameworks.verl.behaviour import behaviour
from vramplan.frameworks.verl.settings import SPLITS, is_megatron
from vramplan.frameworks.verl.tokens import (
    group_gpus,
    sequence_split,
    sequences_per_step,
    sequences_per_update,
)
from vramplan.frameworks.verl.training import critic_of, has_reference_model
from vramplan.memory import inference, megatron_layouts
from vramplan.memory.inference import MAX_LORA_RANK
from vramplan.memory.lengths import cap_tokens


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    if misplaced := list(placement.problems(settings, hardware)):
        yield from misplaced
        return
    yield from _engine_problems(job, hardware)
    if settings.lora_rank > MAX_LORA_RANK:
        yield f"lora_rank ({settings.lora_rank}) is above vLLM's limit of {MAX_LORA_RANK}."
    if settings.quantization not in (None, "none", "fp8", job.shape.quantization):
        yield f"verl quantises its rollouts to fp8, but not to {settings.quantization}."
    trainers = placement.of_trainer(settings, hardware)
    yield from (megatron_problems if is_megatron(settings) else fsdp_problems)(job, trainers)
    yield from _batch_problems(job, trainers)


def _engine_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    gpus = placement.of_rollouts(settings, hardware)
    yield from inference.problems(job, gpus, settings.max_model_len or cap_tokens(job))
    engine_gpus = settings.rollout_tp_size * settings.rollout_dp_size
    if settings.rollout_dp_size > 1 and gpus.gpu_count % engine_gpus:
        yield f"rollout_tp_size x rollout_dp_size must divide the GPU count ({gpus.gpu_count})."
    for role, served in engines.scorers(job).items():
        if role == "teacher" or behaviour(job).serves_reward_model:
            own = engines.scorer_gpus(job, hardware, role)
            broken = inference.problems(served, own, served.settings.max_model_len or 0)
            yield from (engines.of_scorer(role, problem) for problem in broken)


def megatron_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings, gpus = job.settings, hardware.gpu_count
    yield from megatron_layouts.problems(job.shape, settings, gpus)
    if (critic := critic_of(job)) and critic[0] != job.shape:
        yield from (f"For the critic: {each}" for each in megatron_layouts.problems(*critic, gpus))
    if settings.sequence_parallel_size > 1:
        yield "sequence_parallel_size is FSDP's. Megatron splits sequences by train_cp_size."
    if settings.entropy_chunking and settings.entropy_coeff > 0 and not settings.use_fused_kernels:
        yield (
            "Megatron's chunked entropy changes its logits in place, so autograd refuses an "
            "entropy bonus through it. Turn entropy_chunking off, or use_fused_kernels on."
        )
    is_interleaved = settings.train_pp_size > 1 and (settings.train_vpp_size or 1) > 1
    if is_interleaved and not settings.use_dynamic_bsz:
        passes = (
            sequences_per_update(job) * group_gpus(settings) / gpus / settings.actor_micro_batch
        )
        if passes.is_integer() and passes % settings.train_pp_size:
            yield (
                f"An interleaved pipeline needs a multiple of its {settings.train_pp_size} stages "
                f"in micro-batches, and gets {passes:.0f}. Change actor_micro_batch or the batch."
            )


def fsdp_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    parallel = settings.sequence_parallel_size
    if settings.strategy not in ("fsdp", "fsdp2"):
        yield f"verl has no strategy {settings.strategy}: use fsdp, fsdp2 or megatron."
    if splits := [name for name in SPLITS if getattr(settings, name) > 1]:
        yield f"In verl, {' and '.join(splits)} above 1 needs strategy=megatron."
    if hardware.gpu_count % fsdp.shard_count(settings, hardware.gpu_count):
        yield f"fsdp_size ({settings.fsdp_size}) must divide the {hardware.gpu_count} GPUs."
    if parallel > 1 and not settings.use_remove_padding:
        yield "sequence_parallel_size above 1 needs use_remove_padding."
    if hardware.gpu_count % parallel or not inference.splits_heads(job.shape, parallel):
        yield (
            f"sequence_parallel_size ({parallel}) must divide the GPU count "
            f"({hardware.gpu_count}) and the {job.shape.attention_heads} attention heads."
        )


def _batch_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    batch = settings.train_batch_size
    mini_batch = settings.ppo_mini_batch_size or batch
    if mini_batch > batch and not behaviour(job).takes_any_mini_batch:
        yield f"ppo_mini_batch_size ({mini_batch}) is above train_batch_size ({batch})."
    ranks, left_over = divmod(hardware.gpu_count, group_gpus(settings))
    if left_over:
        return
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
        if is_megatron(settings) and step % (ranks * settings.actor_micro_batch):
            yield (
                f"verl wants train_batch_size ({batch}) x rollout_n ({settings.rollout_n}) to be a "
                f"multiple of actor_micro_batch on each of {ranks} data-parallel groups."
            )
        elif not is_megatron(settings) and step % hardware.gpu_count:
            yield (
                f"verl wants train_batch_size ({batch}) x rollout_n ({settings.rollout_n}) to be a "
                f"multiple of all {hardware.gpu_count} GPUs, even where they share sequences."
            )
        yield from _micro_batch_problems(job, step // ranks, update // ranks)


def _token_budget_problems(job: Job) -> Iterator[str]:
    for name in ("ppo_max_token_len_per_gpu", "log_prob_max_token_len_per_gpu"):
        budget = getattr(job.settings, name)
        if budget and budget * sequence_split(job.settings) < cap_tokens(job):
            yield f"{name} ({budget}) cannot hold one sequence of {cap_tokens(job)} tokens."


def _micro_batch_problems(job: Job, step_share: int, update_share: int) -> Iterator[str]:
    settings = job.settings
    shares = {
        "actor_micro_batch": update_share,
        "critic_micro_batch": update_share,
    }
    if not behaviour(job).takes_ragged_passes:
        shares["rollout_logprob_micro_batch"] = step_share
        if has_reference_model(settings):
            shares["ref_logprob_micro_batch"] = step_share
    for name, share in shares.items():
        size = getattr(settings, name)
        if size and share % size:
            yield f"{name} ({size}) must divide the {share} sequences that each GPU gets."
