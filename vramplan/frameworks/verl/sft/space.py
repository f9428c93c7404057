"""SFT in verl: a token budget or a micro-batch, a layout, and ways to shrink a long row's pass."""

from vramplan.core import Hardware, Job, Tuning
from vramplan.core.units import round_up
from vramplan.frameworks import axes
from vramplan.frameworks.verl import megatron_space, space
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.frameworks.verl.sft import memory
from vramplan.frameworks.verl.sft.actor import as_actor
from vramplan.frameworks.verl.tokens import group_gpus, sequence_split, step_lengths
from vramplan.memory import megatron_layouts
from vramplan.memory.lengths import cap_tokens, mean_tokens


def with_default_batch(job: Job, hardware: Hardware) -> Job:
    if "train_batch_size" in job.given:
        return job
    rows = round_up(job.settings.train_batch_size, axes.batch_multiple(job, hardware))
    return job.replace(train_batch_size=rows)


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    """Offloading what is idle gains nothing, since nothing else takes its place."""
    actor, is_older = as_actor(job), job.settings.fsdp_sft_trainer

    def least_mib(tuning: Tuning) -> float:
        tuned = job.replace(**{name: tuning[name] for name in tuning if job.applies(name)})
        stages = memory.footprint(tuned.replace(**_rungs(tuned, hardware)[0]), hardware).terms
        return max(sum(terms.values()) for terms in stages.values())

    fused: Tuning = {} if job.shape.logit_softcap else {"use_fused_kernels": True}
    if not is_older and megatron_space.is_used(actor, hardware):
        layouts, savers = megatron_space.layouts(actor, hardware, least_mib), [{}, fused]
    else:
        sizes = space.sequence_parallel_sizes(actor, hardware)
        layouts = [{"sequence_parallel_size": size} if size > 1 else {} for size in sizes]
        savers = [{}] if is_older else [{}, fused, fused | {"activation_offload": True}]
    choices = axes.unpinned(job, (layout | saver for layout in layouts for saver in savers))
    return [
        [choice | rung for rung in _rungs(job.replace(**choice), hardware)] for choice in choices
    ]


def why(job: Job, hardware: Hardware) -> str:
    settings = job.settings
    passes = step_lengths(as_actor(job), hardware.gpu_count).micro_batches
    batch = "a token budget" if settings.use_dynamic_bsz else "this micro-batch"
    reason = f"{batch} takes {passes} pass{'es' * (passes != 1)} a step on each GPU"
    if is_megatron(settings):
        reason = f"Megatron with {megatron_layouts.described(settings)} holds the state; {reason}"
    return reason + "; the fused head holds no logits" * settings.use_fused_kernels


def _rungs(job: Job, hardware: Hardware) -> list[Tuning]:
    """A token budget, as is verl's default, unless a micro-batch is asked for."""
    settings, actor = job.settings, as_actor(job)
    is_usual = "actor_micro_batch" not in job.given and not settings.fsdp_sft_trainer
    share = max(1, settings.train_batch_size * group_gpus(settings) // hardware.gpu_count)
    rungs: list[Tuning]
    if job.given.get("use_dynamic_bsz", is_usual):
        least = round_up(cap_tokens(actor) / sequence_split(settings), 256)
        budgets = [least, *(budget for budget in space.TOKEN_BUDGETS if budget > least)]
        rungs = [{"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": each} for each in budgets]
    else:
        largest = axes.largest_micro_batch(mean_tokens(actor) / sequence_split(settings))
        rungs = [{"actor_micro_batch": size} for size in axes.batch_sizes(share, largest)]
    return axes.unpinned(job, rungs)
