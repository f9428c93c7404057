"""TRL's and NeMo RL's trainers: micro-batch, checkpointing, sharding and the reference pass."""

import math

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks import axes
from vramplan.frameworks.trainer.batch import generated_completions, step_examples
from vramplan.frameworks.trainer.recipe import colocates_vllm, example_rows
from vramplan.memory.lengths import mean_tokens

_REFERENCE_BATCHES = [2**power for power in range(9)]


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    engines: list[Tuning] = [{}]
    if colocates_vllm(job):
        sleeps = [False, True] if "free_cache_engine" in job.keys else [True]
        engines = axes.colocated_engines(job, hardware, free_cache_engine=sleeps)
    savings = axes.grid(
        job,
        gradient_checkpointing=[False, True],
        precompute_ref_log_probs=[False] if job.settings.ref_logps_given else [False, True],
    )
    return [
        [rung | saving | layout | engine for rung in rungs]
        for saving in savings
        for rungs in [_rungs(job.replace(**saving), hardware)]
        for layout in _layouts(job, hardware)
        for engine in engines
    ]


def side_ladders(job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
    """The reference's larger batches: its pass keeps no activations, unlike training's."""
    if "precompute_ref_batch_size" not in tuning:
        return []
    most = axes.largest_micro_batch(_item_tokens(job))
    sizes = (size for size in _REFERENCE_BATCHES if size > tuning["precompute_ref_batch_size"])
    return [[{"precompute_ref_batch_size": size} for size in sizes if size <= most]]


def handicap(job: Job) -> float:
    """Sharded weights complicate saving and generating. Precomputing has a cache to keep, which
    pays for itself where it does away with a second model."""
    settings = job.settings
    is_needless = settings.precompute_ref_log_probs and settings.lora_rank > 0
    switches = is_needless + _shards_weights(settings.strategy)
    return axes.utilization_handicap(job) + axes.SWITCH_HANDICAP * switches


def why(job: Job, hardware: Hardware) -> str:
    settings = job.settings
    reasons = [axes.passes_reason(job, hardware, step_examples(job, hardware))]
    if settings.gradient_checkpointing:
        reasons.append("checkpointing costs a second forward pass but frees the room for that")
    else:
        reasons.append("there is room to keep activations, so nothing is computed twice")
    if hardware.gpu_count > 1:
        is_whole = settings.strategy == "ddp"
        reasons.append("whole replicas gather no weights" if is_whole else "the state is sharded")
    if job.kind == "dpo" and job.applies("precompute_ref_log_probs"):
        reasons.append(_reference_reason(job))
    return "; ".join(reasons)


def _reference_reason(job: Job) -> str:
    settings = job.settings
    if settings.ref_logps_given:
        return "the reference's log-probs come with the data"
    if settings.precompute_ref_log_probs:
        size = settings.precompute_ref_batch_size or settings.actor_micro_batch
        return f"precompute the reference, {size} pairs at a time for train and eval"
    if settings.lora_rank:
        return "no need to precompute: the reference is the model with its adapter off"
    return "no need to precompute: the reference fits beside the policy"


def _layouts(job: Job, hardware: Hardware) -> list[Tuning]:
    """Ways to shard. DeepSpeed changes the precision and needs an install, so it must be pinned."""
    if hardware.gpu_count == 1 or hardware.is_cpu:
        return [{}]
    strategies = [job.settings.strategy]
    if "strategy" in job.keys and "strategy" not in job.given:
        strategies = ["ddp", "fsdp2"]
    layouts = []
    for strategy in strategies:
        offloads = {"parameter_offload": [False, True] if _shards_weights(strategy) else [False]}
        if strategy.startswith("zero"):
            offloads["optimizer_offload"] = [False, True]
        layouts += axes.grid(job, strategy=[strategy], **offloads)
    return layouts


def _rungs(job: Job, hardware: Hardware) -> list[Tuning]:
    """Rising micro-batches, each with the accumulation that keeps the effective batch."""
    settings = job.settings
    examples = step_examples(job, hardware)
    share = max(1, examples // hardware.gpu_count)
    if "actor_micro_batch" in job.given:
        sizes = [settings.actor_micro_batch]
    elif settings.gradient_accumulation_steps:
        sizes = [max(1, share // settings.gradient_accumulation_steps)]
    else:
        generated = generated_completions(job, hardware) if job.kind == "grpo" else examples
        common_share = max(1, math.gcd(examples, generated) // hardware.gpu_count)
        sizes = axes.batch_sizes(common_share, axes.largest_micro_batch(_item_tokens(job)))
    rungs: list[Tuning] = []
    for size in sizes:
        rung = {"actor_micro_batch": size, "gradient_accumulation_steps": max(1, share // size)}
        if settings.precompute_ref_log_probs:
            rung["precompute_ref_batch_size"] = size
        rungs.append(rung | {"rollout_logprob_micro_batch": size})
    return axes.unpinned(job, rungs)


def _shards_weights(strategy: str) -> bool:
    return strategy in ("fsdp", "fsdp2", "zero3")


def _item_tokens(job: Job) -> float:
    return mean_tokens(job) * example_rows(job)
