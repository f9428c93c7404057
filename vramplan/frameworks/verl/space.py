"""GRPO and PPO in verl: micro-batches or token budgets, vLLM's share, offload, parallelism."""

import math
from itertools import groupby

from vramplan.core import MIB, Hardware, Job, Tuning
from vramplan.core.units import round_up
from vramplan.frameworks import axes
from vramplan.frameworks.verl import fsdp, megatron_space, memory, placement
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.frameworks.verl.tokens import (
    group_gpus,
    sequence_split,
    sequences_per_step,
    sequences_per_update,
)
from vramplan.memory import megatron_layouts
from vramplan.memory.inference import splits_heads
from vramplan.memory.lengths import cap_tokens, mean_tokens, response_tokens
from vramplan.memory.weights import BF16

# Responses that may grow this long vary too much for a fixed count of sequences.
LONG_RESPONSE_TOKENS = 2048
_SEQUENCE_PARALLEL_FROM_TOKENS = 8192
TOKEN_BUDGETS = [1024 * size for size in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)]
_MICRO_BATCHES = ("actor_micro_batch", "rollout_logprob_micro_batch", "ref_logprob_micro_batch")
_BUDGETS = ("ppo_max_token_len_per_gpu", "log_prob_max_token_len_per_gpu")
_USUAL_MICRO_BATCH = 8
_PASSES_FOR_EACH_STAGE = 4
_SAVERS = ("entropy_chunking", "use_fused_kernels", "activation_offload")
# They are tried where one sequence's logits and checkpoints take the first share of a GPU, and the
# smallest pass with all that it needs takes the second.
_SAVERS_FROM_SHARE, _TIGHT_SHARE = 0.03, 0.6


def with_default_batch(job: Job, hardware: Hardware) -> Job:
    if "train_batch_size" in job.given:
        return job
    hardware = placement.of_trainer(job.settings, hardware)
    multiple = axes.batch_multiple(job, hardware)
    if job.settings.train_batch_size % multiple:  # It must change, so leave room for tuning.
        multiple = math.lcm(multiple, hardware.gpu_count * _USUAL_MICRO_BATCH)
    multiple = job.settings.ppo_mini_batch_size or multiple
    return job.replace(train_batch_size=round_up(job.settings.train_batch_size, multiple))


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    trainers = placement.of_trainer(job.settings, hardware)
    engines = axes.colocated_engines(job, placement.of_rollouts(job.settings, hardware))

    def least_mib(tuning: Tuning) -> float:
        tuned = job.replace(**tuning)
        return memory.passes_mib(tuned.replace(**_rungs(tuned, trainers)[0]), hardware)

    if uses_megatron := megatron_space.is_used(job, hardware):
        layouts = megatron_space.layouts(job, hardware, least_mib)
        offloads = megatron_space.offloads(job)
    else:
        sizes = sequence_parallel_sizes(job, trainers)
        parallel = ({"sequence_parallel_size": size} if size > 1 else {} for size in sizes)
        layouts = axes.unpinned(job, parallel)
        offloads = axes.grid(job, parameter_offload=[False, True], optimizer_offload=[False, True])
    savers, found = _savers(job, hardware, uses_megatron), []
    emptier = [each for each in offloads if each.get("optimizer_offload", True)]
    for layout in layouts:
        rungs = _rungs(job.replace(**layout), trainers)
        is_tight = savers and least_mib(layout | offloads[-1]) > _TIGHT_SHARE * hardware.limit_mib
        lean = [saver | offload for saver in savers for offload in emptier] if is_tight else []
        for choice in (layout | each for each in (*offloads, *lean)):
            # Where no engine can fit, a few are enough to show the nearest miss.
            floor_mib = memory.floor_mib(job.replace(**rungs[0] | choice | engines[-1]), hardware)
            tried = engines if floor_mib < hardware.limit_mib else _few(engines)
            found += [[rung | choice | engine for rung in rungs] for engine in tried]
    return found


def side_ladders(job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
    """Larger log-prob passes: they keep nothing for a backward pass, so often they fit."""
    tuned = job.replace(**tuning)
    settings = tuned.settings
    if settings.use_dynamic_bsz:
        now = settings.log_prob_max_token_len_per_gpu or settings.ppo_max_token_len_per_gpu
        rungs = [{_BUDGETS[1]: budget} for budget in TOKEN_BUDGETS if budget > now]
    else:
        now = settings.rollout_logprob_micro_batch or settings.actor_micro_batch
        sizes = _sizes(tuned, placement.of_trainer(settings, hardware), sequences_per_step(job))
        rungs = [dict.fromkeys(_MICRO_BATCHES[1:], size) for size in sizes if size > now]
    return [axes.unpinned(job, rungs)]


def handicap(job: Job) -> float:
    switches = sum(getattr(job.settings, name) for name in (*_SAVERS, "parameter_offload"))
    return axes.utilization_handicap(job) + axes.SWITCH_HANDICAP * switches


def why(job: Job, hardware: Hardware) -> str:
    settings = job.settings
    if settings.use_dynamic_bsz:
        batch = "a token budget keeps passes full and bounded as responses grow"
    else:
        layers_split = group_gpus(settings) // settings.sequence_parallel_size
        trainers = placement.of_trainer(settings, hardware)
        batch = axes.passes_reason(job, trainers, sequences_per_step(job) * layers_split)
    if settings.parameter_offload:
        offload = "offload costs time in every step, but frees memory that is worth more here"
    elif settings.optimizer_offload:
        offload = "only the optimizer moves to the host, once a step"
    else:
        offload = "nothing is offloaded, which made measured steps faster"
    if fsdp.steps_on_host(settings) or (is_megatron(settings) and settings.optimizer_cpu_fraction):
        offload = "the optimizer steps on the CPU, which is slow but leaves the GPU to the passes"
    if is_megatron(settings):
        batch = f"Megatron with {megatron_layouts.described(settings)} holds the state; {batch}"
    if savers := [name for name in _SAVERS if getattr(settings, name)]:
        batch += f"; {' with '.join(savers)} makes room for long sequences"
    name = "SGLang" if settings.rollout_engine == "sglang" else "vLLM"
    engine = f"one {name} engine on each GPU needs no collectives"
    if settings.rollout_tp_size > 1:
        engine = f"an engine over {settings.rollout_tp_size} GPUs leaves more room for KV"
    return f"{batch}; {offload}; {engine}"


def _savers(job: Job, hardware: Hardware, uses_megatron: bool) -> list[Tuning]:
    """Ways to shrink a pass that has a single sequence already, from the mildest on."""
    shape = job.shape
    token_bytes = (shape.vocab_size + shape.layers * shape.hidden_size) * BF16
    if cap_tokens(job) * token_bytes / MIB < _SAVERS_FROM_SHARE * hardware.capacity_mib:
        return []
    savers: list[Tuning] = [{"entropy_chunking": True}]
    # verl's fused head leaves out a soft cap, which would change the result.
    fused: Tuning = {} if shape.logit_softcap else {"use_fused_kernels": True}
    savers += [fused] if uses_megatron else [fused, fused | {"activation_offload": True}]
    return list(filter(None, axes.unpinned(job, savers)))


def _few(engines: list[Tuning]) -> list[Tuning]:
    """Two low utilizations and the highest, for each tensor-parallel size."""
    groups = (list(group) for _, group in groupby(engines, lambda e: e.get("rollout_tp_size")))
    return [engine for *lower, highest in groups for engine in (*lower[:3:2], highest)]


def _is_dynamic(job: Job) -> bool:
    if "use_dynamic_bsz" in job.given:
        return job.settings.use_dynamic_bsz
    if job.given.keys() & _MICRO_BATCHES:
        return False
    is_long = response_tokens(job) >= LONG_RESPONSE_TOKENS
    return is_long or bool(job.given.keys() & _BUDGETS)


def sequence_parallel_sizes(job: Job, hardware: Hardware) -> list[int]:
    if "sequence_parallel_size" in job.given or cap_tokens(job) < _SEQUENCE_PARALLEL_FROM_TOKENS:
        return [job.settings.sequence_parallel_size]
    sizes = (size for size in (1, 2, 4, 8) if hardware.gpu_count % size == 0)
    return [size for size in sizes if splits_heads(job.shape, size)]


def _rungs(job: Job, hardware: Hardware) -> list[Tuning]:
    """Of a job that has its layout, on the trainer's GPUs."""
    rungs: list[Tuning]
    if _is_dynamic(job):
        least = round_up(cap_tokens(job) / sequence_split(job.settings), 256)
        budgets = [least, *(budget for budget in TOKEN_BUDGETS if budget > least)]
        rungs = [{"use_dynamic_bsz": True} | dict.fromkeys(_BUDGETS, size) for size in budgets]
    else:
        step_sizes = _sizes(job, hardware, sequences_per_step(job))
        rungs = [
            dict.fromkeys(_MICRO_BATCHES, max(fit for fit in step_sizes if fit <= size))
            | {"actor_micro_batch": size, "critic_micro_batch": size}
            for size in _sizes(job, hardware, sequences_per_update(job))
        ]
    return axes.unpinned(job, rungs)


def _sizes(job: Job, hardware: Hardware, sequences: int) -> list[int]:
    """A pipeline needs several passes for each of its stages, or they wait for each other."""
    settings = job.settings
    share = max(1, sequences * group_gpus(settings) // hardware.gpu_count)
    largest = axes.largest_micro_batch(mean_tokens(job) / sequence_split(settings))
    if is_megatron(settings) and settings.train_pp_size > 1:
        largest = min(largest, share // (_PASSES_FOR_EACH_STAGE * settings.train_pp_size))
    return axes.batch_sizes(share, largest)
