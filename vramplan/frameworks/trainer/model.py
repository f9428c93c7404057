"""A job's model as a trainer built on transformers holds it."""

import msgspec

from vramplan.core import DTYPE_BYTES, CannotJudgeError, Hardware, Job
from vramplan.core.shape import Linear, ModelShape
from vramplan.frameworks.trainer import recipe
from vramplan.frameworks.trainer.batch import accumulation_steps
from vramplan.frameworks.trainer.habits import TODAYS, Habits
from vramplan.memory.layers import Adapter, Layer
from vramplan.memory.passes import Trainer, in_experts
from vramplan.memory.sharding import training_state
from vramplan.memory.state import Weights
from vramplan.memory.weights import FP32, stored_dtype


def build_trainer(job: Job, hardware: Hardware, habits: Habits = TODAYS) -> Trainer:
    settings = job.settings
    if settings.sequence_parallel_size > 1:
        raise CannotJudgeError(f"Sequence parallelism is not modelled for {job.framework}.")
    is_prequantised = recipe.quantization(job) == job.shape.quantization != "none"
    shape = (
        _with_linear_experts(job.shape) if habits.linear_experts or is_prequantised else job.shape
    )
    stored_bytes = DTYPE_BYTES[stored_dtype(job)]
    is_mixed = recipe.mixed_precision(job, hardware) is not None
    if settings.strategy == "zero3" and not is_mixed:
        stored_bytes = FP32  # DeepSpeed builds the model in its own type.
    compute_bytes = 2 if is_mixed else stored_bytes
    is_whole, is_quantised = settings.strategy == "ddp", recipe.quantization(job) != "none"
    if habits.upcasts_unquantised and is_whole and recipe.quantization(job) in ("nf4", "int8"):
        stored_bytes = FP32
    # FSDP and DeepSpeed cast the weights themselves; under DDP only autocast's operations are.
    stream_bytes = stored_bytes if is_whole else compute_bytes
    adapter_bytes = FP32 if (is_whole or not is_mixed) and habits.fp32_adapter else compute_bytes
    adapter = _adapter(job, shape, adapter_bytes, habits.adapts_experts)
    # A reward model has a one-column head in place of the vocabulary's.
    drops_head = job.kind == "rm" and not (shape.tied_embeddings or habits.value_head)
    weights = Weights.of(
        shape,
        adapter,
        stored_bytes=stored_bytes,
        compute_bytes=compute_bytes,
        quantization=recipe.quantization(job),
        double_quant=settings.double_quant,
        dropped=shape.vocab_size * shape.hidden_size if drops_head else 0,
    )
    accumulates = accumulation_steps(job, hardware) > 1
    attention = settings.attn_implementation
    widest_linear = max((each.in_features * each.out_features for each in shape.linears), default=0)
    expanded_bytes = stored_bytes + (compute_bytes if compute_bytes != stored_bytes else 0)
    if hardware.is_cpu and recipe.quantization(job) == "int8":
        # The CPU's kernel widens the weights, and scales them out of place.
        expanded_bytes = 2 * FP32 + (compute_bytes if compute_bytes < FP32 else 0)
    has_trained_head = adapter is None and job.kind != "rm"
    is_own_reference = job.kind == "dpo" and adapter is not None and recipe.needs_reference(job)
    state = training_state(
        weights,
        settings,
        hardware.gpu_count,
        accumulates,
        hardware.is_cpu,
        forwards_twice=is_own_reference,
    )
    is_frozen_under_fsdp1 = adapter is not None and settings.strategy == "fsdp"
    if is_frozen_under_fsdp1 and habits.flat_adapter and state.resident["unreduced_gradients"]:
        state.resident["unreduced_gradients"] = weights.gathered_bytes
    rows = settings.actor_micro_batch if settings.packing and habits.flattens_packed else 1
    checkpointing = settings.gradient_checkpointing
    return Trainer(
        layer=Layer(
            shape=shape,
            length=rows * recipe.sequence_tokens(job),
            stream_bytes=stream_bytes,
            compute_bytes=compute_bytes,
            attention=attention if attention in ("sdpa", "eager") else "flash",
            adapter=adapter,
            on_cpu=hardware.is_cpu,
            fused_kernels=habits.fused_kernels and not hardware.is_cpu,
        ),
        weights=weights,
        state=state,
        checkpointing=checkpointing,
        accumulates=accumulates,
        offloads_activations=settings.activation_offload,
        head_parameters=shape.vocab_size * shape.hidden_size if has_trained_head else 0,
        dequantised_bytes=widest_linear * expanded_bytes if is_quantised else 0,
        # FSDP1 learns when to reshard a frozen layer from a hook on its input, and keeps the hook.
        keeps_layer_inputs=is_frozen_under_fsdp1 and checkpointing and habits.reentrant,
        keeps_logits=habits.keeps_logits,
    )


def _adapter(job: Job, shape: ModelShape, element_bytes: int, on_experts: bool) -> Adapter | None:
    rank = job.settings.lora_rank
    if not rank:
        return None
    # TRL's DPO and reward trainers switch every dropout off.
    dropout = job.settings.lora_dropout > 0 and job.kind in ("sft", "grpo") and not on_experts
    expert_widths = 0
    if on_experts:
        inner = shape.intermediate_size // shape.experts_per_token
        # Gate and up are one tensor, whose adapter has twice the rank.
        each = 2 * (shape.hidden_size + 2 * inner) + inner + shape.hidden_size
        expert_widths = shape.layers * shape.experts * each
    targets = shape.lora_targets(job.settings.lora_target_modules)
    return Adapter(rank, targets, element_bytes, dropout, expert_widths)


def _with_linear_experts(shape: ModelShape) -> ModelShape:
    if not shape.experts:
        return shape
    hidden, inner = shape.hidden_size, shape.intermediate_size // shape.experts_per_token
    count = in_experts(shape) // (3 * hidden * inner)
    experts = (
        Linear("gate_proj", hidden, inner, count),
        Linear("up_proj", hidden, inner, count),
        Linear("down_proj", inner, hidden, count),
    )
    return msgspec.structs.replace(shape, linears=shape.linears + experts)
