"""A job's model as a trainer built on transformers holds it."""

from vramplan.core import DTYPE_BYTES, CannotJudgeError, Hardware, Job
from vramplan.frameworks.trainer import recipe
from vramplan.frameworks.trainer.batch import accumulation_steps
from vramplan.memory.layers import Adapter, Layer
from vramplan.memory.passes import Trainer
from vramplan.memory.sharding import Weights, training_state
from vramplan.memory.weights import FP32, stored_dtype


def build_trainer(job: Job, hardware: Hardware, *, adapts_experts: bool = False) -> Trainer:
    settings, shape = job.settings, job.shape
    if settings.sequence_parallel_size > 1:
        raise CannotJudgeError(f"Sequence parallelism is not modelled for {job.framework}.")
    stored_bytes = DTYPE_BYTES[stored_dtype(job)]
    compute_bytes = 2 if recipe.mixed_precision(job, hardware) else stored_bytes
    # FSDP and DeepSpeed cast the weights themselves; under DDP only autocast's operations are.
    stream_bytes = stored_bytes if settings.strategy == "ddp" else compute_bytes
    is_quantised = recipe.quantization(job) != "none"
    adapter_bytes = FP32 if settings.strategy == "ddp" and not is_quantised else compute_bytes
    adapter = _adapter(job, adapter_bytes, adapts_experts)
    # A reward model has a one-column head in place of the vocabulary's.
    drops_head = job.kind == "rm" and not shape.tied_embeddings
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
    has_trained_head = adapter is None and job.kind != "rm"
    return Trainer(
        layer=Layer(
            shape=shape,
            length=recipe.sequence_tokens(job),
            stream_bytes=stream_bytes,
            compute_bytes=compute_bytes,
            attention=attention if attention in ("sdpa", "eager") else "flash",
            adapter=adapter,
            on_cpu=hardware.is_cpu,
        ),
        weights=weights,
        state=training_state(weights, settings, hardware.gpu_count, accumulates, hardware.is_cpu),
        checkpointing=settings.gradient_checkpointing,
        accumulates=accumulates,
        offloads_activations=settings.activation_offload,
        head_parameters=shape.vocab_size * shape.hidden_size if has_trained_head else 0,
        dequantised_bytes=widest_linear * (stored_bytes + compute_bytes) if is_quantised else 0,
    )


def _adapter(job: Job, element_bytes: int, on_experts: bool) -> Adapter | None:
    rank = job.settings.lora_rank
    if not rank:
        return None
    shape = job.shape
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
