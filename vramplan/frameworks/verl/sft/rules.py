"""What verl's SFT trainers refuse, whatever the memory."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.core.versions import release, version_of
from vramplan.frameworks.verl import history, rules
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.frameworks.verl.sft.actor import as_actor
from vramplan.frameworks.verl.tokens import group_gpus, sequence_split
from vramplan.memory.lengths import cap_tokens

OF_NEWER_TRAINER = (
    *("use_dynamic_bsz", "use_fused_kernels", "activation_offload", "offload_policy"),
    *("fsdp_size", "parameter_offload", "optimizer_offload"),
)


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings, actor = job.settings, as_actor(job)
    yield from _trainer_problems(job)
    of_engine = rules.megatron_problems if is_megatron(settings) else rules.fsdp_problems
    yield from of_engine(actor, hardware)
    ranks, left_over = divmod(hardware.gpu_count, group_gpus(settings))
    if left_over:
        return
    share, dropped = divmod(settings.train_batch_size, ranks)
    if not share or (dropped and settings.fsdp_sft_trainer):
        yield (
            f"train_batch_size ({settings.train_batch_size}) does not split over {ranks} "
            "data-parallel GPUs."
        )
    elif not settings.use_dynamic_bsz and share % settings.actor_micro_batch:
        yield (
            f"actor_micro_batch ({settings.actor_micro_batch}) must divide the {share} rows that "
            "each GPU gets."
        )
    budget, longest = settings.ppo_max_token_len_per_gpu, cap_tokens(actor)
    if settings.use_dynamic_bsz and budget * sequence_split(settings) < longest:
        yield f"ppo_max_token_len_per_gpu ({budget}) cannot hold a row of {longest} tokens."


def _trainer_problems(job: Job) -> Iterator[str]:
    settings, version = job.settings, version_of(job, "verl_version")
    if not settings.fsdp_sft_trainer:
        if release(version) < release(first := history.releases_of("sft")[0]):
            yield f"verl has sft_trainer from {first}. For {version}, set fsdp_sft_trainer=true."
        return
    if release(version) > release(last := history.releases_of("old_sft")[-1]):
        yield f"verl {version} has no fsdp_sft_trainer. Set verl_version={last} or older."
    lacking = [name for name in OF_NEWER_TRAINER if getattr(settings, name)]
    if lacking := lacking + ["Megatron"] * is_megatron(settings):
        yield f"fsdp_sft_trainer has no {' or '.join(lacking)}."
