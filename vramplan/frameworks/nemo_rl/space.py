"""NeMo RL's search: the back end and its layout, checkpointing, the micro-batch and the engine."""

import math

from vramplan.core import MIB, Hardware, Job, Tuning
from vramplan.core.settings.declare import RL
from vramplan.frameworks import axes
from vramplan.frameworks.nemo_rl import generation, layout, memory, timing
from vramplan.frameworks.nemo_rl.worker import partner_role, policy_role
from vramplan.frameworks.trainer.recipe import example_rows
from vramplan.memory import megatron_layouts
from vramplan.memory.lengths import mean_tokens
from vramplan.memory.passes import highest
from vramplan.memory.timing.terms import nominal_seconds

# Chosen: NeMo RL's own guide advises Megatron for large models and for mixtures of experts.
_LARGE_MODEL_PARAMETERS = 20e9
_LONG_EXAMPLE_TOKENS = 8192
_LOGPROB_CHUNK_TOKENS = 1024
# Of Megatron's layouts, the fastest few whose tensors take at most each of these shares of a GPU.
_FASTEST_LAYOUTS, _TENSOR_SHARES = 2, (0.8, 0.65, 0.5)
_PARTNER_SHARE, _MOST_PARTNER_STAGES = 0.5, 8


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    is_megatron = _strategy(job, hardware) == "megatron"
    layouts = _megatron_layouts(job, hardware) if is_megatron else _dtensor_layouts(job, hardware)
    engines = _engines(job, hardware)
    return [
        [rung | each | engine for rung in rungs]
        for own in layouts
        for each in [own | _partner_layout(job.replace(**own), hardware)]
        for rungs in [_rungs(job.replace(**each), hardware)]
        for engine in engines
    ]


def side_ladders(job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
    return []


def handicap(job: Job) -> float:
    return axes.utilization_handicap(job)


def why(job: Job, hardware: Hardware) -> str:
    settings, passes = job.settings, layout.micro_batches(job, hardware)
    reasons = [
        f"a micro-batch of {settings.actor_micro_batch} takes {passes} pass{'es' * (passes != 1)} "
        "a step on each GPU"
    ]
    if settings.gradient_checkpointing:
        reasons.append("checkpointing costs a second forward pass but frees the room for that")
    else:
        reasons.append("there is room to keep activations, so nothing is computed twice")
    if settings.strategy == "megatron":
        reasons.append(f"Megatron with {megatron_layouts.described(settings)} gathers no weights")
    elif hardware.gpu_count > 1:
        reasons.append("the state is sharded")
    return "; ".join(reasons)


def _strategy(job: Job, hardware: Hardware) -> str:
    """The job's own, or its config's, or the one that its pinned settings or its model call for."""
    settings = job.settings
    if "strategy" in job.given or job.kind == "rm":
        return settings.strategy
    if settings.configured_sharding:
        return "megatron" if "megatron" in settings.configured_sharding else settings.strategy
    if settings.parameter_offload or settings.fsdp_replicas > 1:
        return settings.strategy
    is_large = job.shape.experts or job.shape.parameters > _LARGE_MODEL_PARAMETERS
    is_called_for = settings.train_pp_size > 1 or settings.optimizer_cpu_fraction
    is_called_for = is_called_for or settings.rollout_engine == "megatron"
    is_16_bits = settings.bf16 is not False or settings.fp16
    if is_called_for or (is_large and is_16_bits and hardware.gpu_count > 1):
        return "megatron"
    return settings.strategy


def _dtensor_layouts(job: Job, hardware: Hardware) -> list[Tuning]:
    """Tensor parallelism is tried where one sequence is more than a pass usually holds."""
    pool, shape = layout.training_pool(job, hardware), job.shape
    options: dict[str, list[object]] = {"gradient_checkpointing": [False, True]}
    if pool.gpu_count > 1:
        options["parameter_offload"] = [False, True]
    is_long = layout.pass_tokens(job, 1) >= _LONG_EXAMPLE_TOKENS
    if is_long and not (shape.experts or job.settings.lora_rank):
        heads = math.gcd(shape.attention_heads, shape.kv_heads)
        options["train_tp_size"] = list(axes.divisors(math.gcd(heads, pool.gpus_per_node), heads))
    if shape.experts:
        groups = pool.gpu_count // job.settings.train_cp_size // job.settings.fsdp_replicas
        spread = {math.gcd(shape.experts, groups, most) for most in (pool.gpus_per_node, groups)}
        options["train_ep_size"] = [*sorted(spread)]
    if job.kind in RL and job.settings.train_cp_size > 1:
        options["token_batching"] = ["none"]
    # A reward model's head takes the whole stream. The rules have the other two.
    may_split_stream = not (
        job.kind == "rm" or job.settings.train_cp_size > 1 or job.settings.distills
    )
    return axes.unpinned(
        job,
        (
            each | {"tp_sequence_parallel": may_split_stream and each["train_tp_size"] > 1}
            if "train_tp_size" in each
            else each
            for each in axes.grid(job, **options)
        ),
    )


def _megatron_layouts(job: Job, hardware: Hardware) -> list[Tuning]:
    """Too many are valid to predict each under every engine, so most are ruled out here."""
    pool = layout.training_pool(job, hardware)
    fixed = {"strategy": "megatron", "defer_fp32_logits": True}
    fixed |= {"logprob_chunk_size": _LOGPROB_CHUNK_TOKENS} if _may_chunk(job) else {}
    savings = [
        {"gradient_checkpointing": False, "optimizer_cpu_fraction": 0},
        {"gradient_checkpointing": True, "optimizer_cpu_fraction": 0},
        {"gradient_checkpointing": True, "optimizer_cpu_fraction": 1},
    ]
    can_pack = job.kind != "dpo" and job.given.get("token_batching", "packing") == "packing"
    splits = megatron_layouts.layouts(job, pool, layout.row_tokens(job) * can_pack) or [{}]
    sized = []
    for saving in axes.unpinned(job, savings):
        for split in splits:
            is_split = split.get("train_cp_size", job.settings.train_cp_size) > 1
            packs = {"token_batching": "packing"} if is_split else {}
            (tuning,) = axes.unpinned(job, [fixed | split | saving | packs])
            least = job.replace(**tuning).unless_given({"actor_micro_batch": 1})
            if layout.step_examples(job) % layout.parallel_layout(least, hardware).data == 0:
                seconds = nominal_seconds(timing.training_phases(least, hardware))
                sized.append((seconds, _share(least, hardware), tuning))
    sized.sort(key=lambda each: each[0])
    kept = [min(sized, key=lambda each: each[1])[2]] if sized else [fixed]
    for most in _TENSOR_SHARES:
        kept += [tuning for _, share, tuning in sized if share <= most][:_FASTEST_LAYOUTS]
    return axes.unpinned(job, reversed(kept))


def _partner_layout(job: Job, hardware: Hardware) -> Tuning:
    """The least split at which the critic's or the teacher's tensors leave room on a GPU."""
    if not (role := partner_role(job, hardware)):
        return {}
    shape, per_node = role.shape, role.pool.gpus_per_node
    heads = math.gcd(shape.attention_heads, shape.kv_heads)
    is_megatron = job.settings.strategy == "megatron"
    sizes = {"partner_tp_size": axes.divisors(math.gcd(per_node, heads), heads)}
    if shape.experts:
        sizes["partner_ep_size"] = [math.gcd(shape.experts, role.pool.gpu_count)]
    elif is_megatron:
        stages = axes.divisors(math.gcd(shape.layers, role.pool.nodes), _MOST_PARTNER_STAGES)
        sizes = {"partner_pp_size": stages} | sizes
    for tuning in axes.grid(job, **sizes):
        least = job.replace(**tuning).unless_given({"actor_micro_batch": 1})
        role = partner_role(least, hardware) or role
        tensors = highest(*memory.partner_tensors(role, memory.worker_for(role)).values())
        if sum(tensors.values()) / MIB <= _PARTNER_SHARE * hardware.limit_mib:
            break
    checkpoints = {"critic_gradient_checkpointing": job.settings.gradient_checkpointing}
    return axes.unpinned(job, [tuning | checkpoints])[0]


def _may_chunk(job: Job) -> bool:
    return job.given.get("defer_fp32_logits", True) and not job.settings.distills


def _share(job: Job, hardware: Hardware) -> float:
    """Of a GPU, what training's tensors take."""
    tensors = memory.worker_for(policy_role(job, hardware)).training(
        layout.training_tokens(job, hardware)
    )
    return sum(tensors.values()) / MIB / hardware.limit_mib


def _engines(job: Job, hardware: Hardware) -> list[Tuning]:
    if job.kind not in RL or job.settings.rollout_engine == "megatron":
        return [{}]
    return axes.colocated_engines(generation.served_job(job), layout.generation_pool(job, hardware))


def _rungs(job: Job, hardware: Hardware) -> list[Tuning]:
    """Rising micro-batches that divide a data-parallel group's share of every batch."""
    sizes = [job.settings.actor_micro_batch]
    if "actor_micro_batch" not in job.given:
        examples, generated = layout.step_examples(job), layout.generated_completions(job)
        sizes_of = layout.parallel_layout(job, hardware)
        share = max(1, math.gcd(examples, generated) // sizes_of.data // sizes_of.pipeline)
        sizes = axes.batch_sizes(share, axes.largest_micro_batch(_item_tokens(job)))
    names = ("actor_micro_batch", "rollout_logprob_micro_batch", "critic_micro_batch")
    return axes.unpinned(job, [dict.fromkeys(names, size) for size in sizes])


def _item_tokens(job: Job) -> float:
    return mean_tokens(job) * example_rows(job)
