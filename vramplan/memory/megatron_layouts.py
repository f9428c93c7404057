"""The layouts that megatron-core 0.16 refuses, and those worth searching."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from vramplan.core import Hardware, Job, ModelShape, Settings, Tuning
from vramplan.memory.parallel import ParallelLayout

_RECOMPUTABLE = (
    *("core_attn", "moe_act", "layernorm", "mla_up_proj"),
    *("mlp", "moe", "shared_experts"),
)
_POWERS = (1, 2, 4, 8, 16, 32, 64)
_MOST_STAGES = 16
_FEWEST_CONTEXT_TOKENS = 4096


def problems(shape: ModelShape, settings: Settings, gpus: int) -> Iterator[str]:
    yield from _layout_problems(shape, ParallelLayout.of(settings, gpus))
    if settings.precision_aware_optimizer and not settings.distributed_optimizer:
        yield "Megatron's precision-aware optimizer needs the distributed optimizer. Turn that on."
    unknown = [name for name in settings.recompute_modules or () if name not in _RECOMPUTABLE]
    if unknown and settings.gradient_checkpointing:
        yield f"Megatron cannot recompute {', '.join(unknown)}. Use {', '.join(_RECOMPUTABLE)}."


def _layout_problems(shape: ModelShape, layout: ParallelLayout) -> Iterator[str]:
    tensor, stages, gpus = layout.tensor, layout.pipeline, layout.gpus
    if gpus % layout.model_gpus:
        yield (
            f"Tensor {tensor} x context {layout.context} x pipeline {stages} parallelism does not "
            f"divide the {gpus} GPUs. Change a size, or the GPU count."
        )
    if gpus % (layout.expert * layout.expert_tensor * stages):
        yield (
            f"Expert {layout.expert} x expert-tensor {layout.expert_tensor} x pipeline {stages} "
            f"parallelism does not divide the {gpus} GPUs. Change a size, or the GPU count."
        )
    if shape.attention_heads % tensor or (shape.kv_heads % tensor and tensor % shape.kv_heads):
        yield (
            f"Tensor parallelism of {tensor} does not split the model's {shape.attention_heads} "
            f"attention heads and {shape.kv_heads} KV heads. Choose a size that does."
        )
    if layout.expert > 1 and (not shape.experts or shape.experts % layout.expert):
        yield (
            f"Expert parallelism of {layout.expert} does not divide the model's {shape.experts} "
            "experts. Choose a size that does, or 1."
        )
    if shape.experts and tensor > 1 and not layout.sequence_parallel:
        yield "Megatron trains experts under tensor parallelism only with sequence parallelism on."
    is_uneven = layout.first_layers or layout.last_layers
    if is_uneven and (layout.counts_embedding or layout.counts_loss):
        yield "Give the first and last stage's layers, or count the embedding and loss: not both."
    elif not layout.stage_layers(shape.layers):
        chunks = f" of {layout.chunks} chunks" if layout.chunks > 1 else ""
        yield (
            f"The model's {shape.layers} layers do not split over {stages} pipeline stages"
            f"{chunks}. Change that, or the layers of the first and the last stage."
        )


def layouts(job: Job, hardware: Hardware, sequence_tokens: int) -> list[Tuning]:
    """The valid layouts worth trying, without what the job pins or has no setting for.

    Tensor parallelism stays inside a node, and experts are spread over one node or over all.
    """
    shape, gpus, per_node = job.shape, hardware.gpu_count, hardware.gpus_per_node

    def sizes(name: str, most: float) -> list[int]:
        is_free = job.applies(name) and name not in job.given
        usable = [size for size in (*_POWERS, 3, 6) if size <= most and gpus % size == 0]
        return sorted(usable) or [1] if is_free else [getattr(job.settings, name)]

    found: list[Tuning] = []
    for tensor, context, stages in product(
        sizes("train_tp_size", per_node),
        sizes("train_cp_size", sequence_tokens / _FEWEST_CONTEXT_TOKENS),
        sizes("train_pp_size", min(_MOST_STAGES, shape.layers / 2)),
    ):
        experts = sizes("train_ep_size", min(shape.experts, gpus // stages))
        experts = [size for size in experts if shape.experts % size == 0] or experts
        in_node = [size for size in experts if size <= per_node]
        for expert in sorted({*in_node[-1:], experts[-1]}):
            tuning: Tuning = {"train_tp_size": tensor, "tp_sequence_parallel": tensor > 1}
            tuning |= {"train_cp_size": context, "train_pp_size": stages}
            tuning |= {"train_ep_size": expert, "train_etp_size": 1} if shape.experts else {}
            tuning |= _uneven_ends(shape.layers, stages)
            free = {k: v for k, v in tuning.items() if job.applies(k) and k not in job.given}
            if not any(problems(shape, replace(job.settings, **free), gpus)):
                found.append(free)
    return found


def _uneven_ends(layers: int, stages: int) -> Tuning:
    """The ends get the fewer layers: they have the embedding and the head."""
    if layers % stages == 0:
        return {}
    each = -(-layers // stages)
    if layers - each * (stages - 2) < 2:
        each -= 1
    ends = layers - each * (stages - 2)
    return {"first_stage_layers": ends - ends // 2, "last_stage_layers": ends // 2}


def described(settings: Settings) -> str:
    """`tensor 2 x pipeline 4 parallelism`, of the sizes above 1."""
    sizes = {
        "tensor": settings.train_tp_size,
        "context": settings.train_cp_size,
        "pipeline": settings.train_pp_size,
        "expert": settings.train_ep_size,
    }
    named = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
    return f"{named or 'data'} parallelism"


def traits(settings: Settings) -> dict[str, bool]:
    """The switches of a split model, for a framework's `traits`."""
    return {
        "Megatron": settings.strategy == "megatron",
        "tensor parallelism in training": settings.train_tp_size > 1,
        "context parallelism": settings.train_cp_size > 1,
        "pipeline parallelism": settings.train_pp_size > 1,
        "expert parallelism": settings.train_ep_size > 1,
        "replicated shards": settings.fsdp_replicas > 1,
        "an optimizer on the CPU": settings.optimizer_cpu_fraction > 0,
    }
