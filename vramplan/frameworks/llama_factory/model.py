"""A job's model as LLaMA-Factory loads it, and casts what it trains to fp32."""

from dataclasses import replace

import msgspec

from vramplan.core import Hardware, Job
from vramplan.core.versions import release
from vramplan.frameworks.llama_factory import history
from vramplan.frameworks.trainer import recipe
from vramplan.frameworks.trainer.habits import Habits
from vramplan.frameworks.trainer.model import build_trainer
from vramplan.memory.passes import Trainer
from vramplan.memory.sharding import training_state
from vramplan.memory.state import TrainingState, Weights
from vramplan.memory.weights import FP32, in_layers

_KEEPS_CHECKPOINTS_TYPE_SINCE = (0, 9, 4)
_FSDP_LOADS_FP32_UNTIL = (0, 9, 2)
_LIGER_MODELS = {
    *("gemma", "gemma2", "gemma3", "gemma3_text", "glm", "glm4", "glm4v", "granite", "llama"),
    *("llava", "mistral", "mixtral", "mllama", "olmo2", "paligemma", "phi3", "qwen2", "qwen2_vl"),
    *("qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "gpt_oss"),
}
_HEADS = {"lm_head", "output_layer", "output"}


def uses_liger(job: Job) -> bool:
    """For other models it only warns."""
    return job.settings.use_liger_kernel and job.shape.model_type in _LIGER_MODELS


def as_stored(job: Job, hardware: Hardware) -> Job:
    """The job with the type that most of its weights have in training."""
    settings = job.settings
    offloads = settings.activation_offload and settings.gradient_checkpointing
    is_cast = not (settings.freeze_trainable_layers or settings.lora_rank or settings.pure_bf16)
    dtype = "float32" if is_cast else _loaded_dtype(job, hardware)
    return job.replace(dtype=dtype, activation_offload=offloads)


def habits(job: Job) -> Habits:
    settings = job.settings
    return Habits(
        linear_experts=release(settings.transformers_version or "5.0") < (5, 0),
        fused_kernels=uses_liger(job),
        reentrant=settings.strategy != "fsdp2",
        value_head=True,
    )


def policy(job: Job, hardware: Hardware) -> Trainer:
    settings, job = job.settings, as_stored(job, hardware)
    if settings.freeze_trainable_layers:
        return _with_some_layers(job, hardware)
    trainer = _build(job, hardware)
    if settings.lora_rank:
        return _with_saved_modules(job, hardware, trainer)
    return trainer if job.shape.tied_embeddings else _with_idle_head(job, hardware, trainer)


def reference(job: Job, hardware: Hardware) -> Trainer | None:
    """DPO's second model, which stays as loaded. With an adapter, only `ref_model` makes one."""
    settings = job.settings
    if not recipe.needs_reference(job) or (settings.lora_rank and not settings.ref_model):
        return None
    plain = job.without(["lora_rank"] + ["quantization"] * bool(settings.ref_model))
    # accelerate converts whatever it wraps for FSDP2, and the v1 trainer copies its policy.
    is_fp32 = settings.strategy == "fsdp2" or settings.v1_trainer
    dtype = "float32" if is_fp32 else _loaded_dtype(job, hardware)
    return _build(plain.replace(dtype=dtype), hardware)


def cast_bytes(job: Job, hardware: Hardware, trainer: Trainer) -> int:
    """Autocast's copies of fp32 layers, or of an fp32 head, within a 16-bit model."""
    settings, layer = job.settings, trainer.layer
    is_mixed = settings.strategy == "ddp" and recipe.mixed_precision(job, hardware)
    if layer.adapter is None or layer.autocast or settings.pure_bf16 or not is_mixed:
        return 0
    cast = trainer.weights.trained if settings.freeze_trainable_layers else trainer.head_parameters
    return cast * layer.compute_bytes


def _loaded_dtype(job: Job, hardware: Hardware) -> str:
    settings = job.settings
    if settings.v1_trainer and settings.strategy == "fsdp2" and settings.bf16 is False:
        return "float32"  # The type that its FSDP2 then gathers the weights in.
    if (
        settings.freeze_trainable_layers
        and settings.strategy == "fsdp2"
        and not settings.v1_trainer
    ):
        return "float32"  # Its accelerate converts the frozen layers too.
    at, is_plain = history.release_of(job), recipe.quantization(job) == "none"
    if at >= _KEEPS_CHECKPOINTS_TYPE_SINCE:
        return job.shape.dtype
    is_fsdp = job.settings.strategy.startswith("fsdp")
    if at <= _FSDP_LOADS_FP32_UNTIL and is_fsdp and is_plain:
        return "float32"
    has_16_bits = job.settings.pure_bf16 or recipe.mixed_precision(job, hardware)
    return "bfloat16" if has_16_bits or not hardware.is_cpu else "float32"


def _build(job: Job, hardware: Hardware) -> Trainer:
    settings = job.settings
    trainer = build_trainer(job, hardware, habits(job))
    if job.kind != "rm" or not settings.strategy.startswith("fsdp"):
        return trainer
    # The value head's wrapper names no layers to wrap, so the whole model is one unit.
    whole = trainer.weights.gathered_bytes
    gradients = trainer.weights.trained * trainer.weights.compute_element_bytes
    state = replace(
        trainer.state, gathered=whole, reducing=2 * gradients, backward=TrainingState.backward
    )
    return replace(trainer, state=state)


def _with_some_layers(job: Job, hardware: Hardware) -> Trainer:
    """The `freeze` method. Its layers save what they would for an adapter on every projection."""
    shape, asked = job.shape, job.settings.freeze_trainable_layers or 0
    trainer = _build(job.without(["lora_target_modules"]).replace(lora_rank=1), hardware)
    count, weights = min(abs(asked), shape.layers), trainer.weights
    trained = (in_layers(shape) - shape.tower_parameters) * count // shape.layers
    weights = replace(
        weights,
        frozen_bytes=(weights.parameters - trained) * weights.stored_element_bytes,
        trained=trained,
        trained_element_bytes=weights.stored_element_bytes if job.settings.pure_bf16 else FP32,
        largest_trained_tensor=weights.projection_parameters,
        largest_trained_unit=weights.layer_parameters,
    )
    # Below the lowest trained layer, nothing is kept for a backward pass.
    with_graph = msgspec.structs.replace(shape, layers=count) if asked > 0 else shape
    layer = replace(trainer.layer, shape=with_graph)
    return _training(job, hardware, replace(trainer, layer=layer), weights)


def _with_saved_modules(job: Job, hardware: Hardware, trainer: Trainer) -> Trainer:
    """PEFT trains a copy of the embedding or the head, beside the frozen original."""
    settings, weights = job.settings, trainer.weights
    names = {name.rpartition(".")[2] for name in settings.lora_modules_to_save or ()}
    has_head = not names.isdisjoint(_HEADS)
    has_embedding = any("embed" in name or name == "wte" for name in names)
    table = weights.vocabulary_parameters
    if not (tables := has_head + has_embedding):
        return trainer
    weights = replace(
        weights,
        trained=weights.trained + tables * table,
        largest_trained_tensor=table,
        largest_trained_unit=table,
    )
    layer = trainer.layer
    if has_embedding and settings.strategy == "ddp" and recipe.mixed_precision(job, hardware):
        layer = replace(layer, stream_bytes=FP32)  # The residual stream has the embedding's type.
    trainer = replace(trainer, layer=layer, head_parameters=has_head * table)
    trainer = _training(job, hardware, trainer, weights)
    return _with_idle_head(job, hardware, trainer) if has_head else trainer


def _with_idle_head(job: Job, hardware: Hardware, trainer: Trainer) -> Trainer:
    """No gradient reaches a reward model's language head. Sharding sets up its state anyway."""
    if job.kind != "rm" or job.settings.strategy != "ddp":
        return trainer
    weights, table = trainer.weights, trainer.weights.vocabulary_parameters
    frozen_bytes = weights.frozen_bytes + table * weights.trained_element_bytes
    weights = replace(weights, trained=weights.trained - table, frozen_bytes=frozen_bytes)
    idle = _training(job, hardware, replace(trainer, head_parameters=0), weights)
    idle.state.resident["ddp_buckets"] = trainer.state.resident["ddp_buckets"]
    return idle


def _training(job: Job, hardware: Hardware, trainer: Trainer, weights: Weights) -> Trainer:
    devices = hardware.gpu_count
    state = training_state(weights, job.settings, devices, trainer.accumulates, hardware.is_cpu)
    return replace(trainer, weights=weights, state=state)
