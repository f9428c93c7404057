"""What a config may ask for beyond the model: refused outright, or listed with a bound.

The bounds are shares of the peak. They are reasoned from the source, and none was measured.
"""

from collections.abc import Callable, Mapping
from typing import Any

from vramplan.core import CannotJudgeError
from vramplan.core.units import round_up
from vramplan.frameworks.nemo_rl.config import NemoConfig, UnresolvedError
from vramplan.frameworks.nemo_rl.settings import (
    DTENSOR,
    GENERATION,
    MCORE,
    MEGATRON,
    OPTIMIZER,
    OVERRIDES,
    PADDING,
    SGLANG,
    TORCH_OPTIMIZER,
    VLLM,
    VLLM_ARGUMENTS,
    Parts,
)
from vramplan.frameworks.trainer.unmodelled import UNBOUNDED, Unmodelled

_ENGINES = ("vllm", "sglang", "megatron")
_AUTOMODEL = f"{DTENSOR}.automodel_kwargs"
_DDP = f"{MEGATRON}.distributed_data_parallel_config"
# Workspaces and buffers whose size does not follow the model's: up to 2 GiB of an 80 GB card.
_BUFFERS = 0.03
# One more copy of the logits or of a layer's weights, beside the several that are counted.
_ONE_COPY = 0.15
# It sees four patches for each token, and a trained one saves as much as a small language model.
_FROZEN_ENCODER, _TRAINED_ENCODER = 0.1, 0.5
_FULL_CARD_GB = 80

# Each key, the value at which the model holds, and the bound for any other. None: absent or empty.
_GROWTH: dict[str, tuple[Any, float]] = {
    "policy.quant_cfg": (None, _ONE_COPY),
    "policy.draft.enabled": (False, 2 * _ONE_COPY),
    "policy.router_replay.enabled": (False, _BUFFERS),
    f"{DTENSOR}.custom_parallel_plan": (None, UNBOUNDED),
    f"{DTENSOR}.clear_cache_every_n_steps": (None, 0),
    f"{_AUTOMODEL}.use_liger_kernel": (False, 0),
    f"{_AUTOMODEL}.backend.enable_deepep": (False, _BUFFERS),
    f"{_AUTOMODEL}.backend.dispatcher": ("torch", _BUFFERS),
    f"{TORCH_OPTIMIZER}.kwargs.amsgrad": (False, 0.25),
    f"{TORCH_OPTIMIZER}.kwargs.exp_avg_dtype": (None, 0),
    f"{TORCH_OPTIMIZER}.kwargs.exp_avg_sq_dtype": (None, 0),
    f"{MEGATRON}.model_overrides": (None, UNBOUNDED),
    f"{MEGATRON}.cuda_graph_impl": ("none", UNBOUNDED),
    f"{MEGATRON}.empty_unused_memory_level": (1, 0),
    f"{MEGATRON}.fine_grained_activation_offloading": (False, 0),
    f"{MEGATRON}.moe_token_dispatcher_type": ("alltoall", 2 * _BUFFERS),
    f"{MEGATRON}.fp8_cfg.fp8_param": (False, 0),
    f"{OPTIMIZER}.optimizer": ("adam", 0),
    f"{_DDP}.use_custom_fsdp": (False, _ONE_COPY),
    # The log-probs are taken from a filtered copy of the logits, all in fp32 even if chunked.
    f"{GENERATION}.top_p": (1.0, 2 * _ONE_COPY),
    f"{GENERATION}.top_k": (None, 2 * _ONE_COPY),
    # The drafter's weights come out of the budget; its graphs and buffers may not.
    f"{VLLM_ARGUMENTS}.speculative_config.method": (None, _BUFFERS),
    f"{VLLM_ARGUMENTS}.cpu_offload_gb": (0, 0),
    f"{VLLM_ARGUMENTS}.num_gpu_blocks_override": (None, UNBOUNDED),
    f"{VLLM_ARGUMENTS}.compilation_config.cudagraph_capture_sizes": (None, _BUFFERS),
    f"{GENERATION}.refit_transport": (None, 2 * _BUFFERS),
    f"{MCORE}.num_speculative_tokens": (0, _ONE_COPY),
    f"{MCORE}.materialize_only_last_token_logits": (True, _ONE_COPY),
}
_WHOLE_SCORES = {
    f"{_AUTOMODEL}.attn_implementation": "eager",
    f"{MEGATRON}.attention_backend": "unfused",
}
_NO_LARGER_THAN_ADAMW = ("AdamW", "Adam", "FusedAdam", "SGD", "RMSprop", "Adafactor")
_HARMLESS_OVERRIDES = ("max_position_embeddings", "rope_", "router_aux_loss_coef", "use_cache")
_MEDIA = ("clevr-cogent", "geometry3k", "refcoco", "daily-omni", "avqa", "audiomcq", "mmpr-tiny")
_FROZEN_ENCODER_KEYS = (
    f"{_AUTOMODEL}.freeze_config.freeze_vision_tower",
    f"{MEGATRON}.freeze_config.freeze_vision_model",
    f"{MEGATRON}.freeze_vision_model",
)


def refuse(config: NemoConfig, parts: Parts) -> None:
    """Raise where the job is of a kind that has no model."""

    def refuse_unless(key: str, modelled: Any, what: str) -> None:
        if parts.uses(key) and (value := config.get(key, modelled)) != modelled:
            raise CannotJudgeError(f"{what} ({key}={value}) is not modelled for NeMo RL.")

    if config.raw("teachers"):
        raise CannotJudgeError("Distillation across tokenizers (teachers) is not modelled.")
    refuse_unless(f"{DTENSOR}.enabled", True, "A back end other than DTensor and Megatron")
    if not parts.generates:
        return
    if parts.engine not in _ENGINES:
        refuse_unless(f"{GENERATION}.backend", "vllm", "That engine")
    for key in (
        f"{VLLM}.pipeline_parallel_size",
        f"{SGLANG}.pp_size",
        f"{MCORE}.pipeline_model_parallel_size",
    ):
        refuse_unless(key, 1, "Pipeline parallelism in generation")
    refuse_unless(f"{SGLANG}.dp_size", 1, "Data parallelism inside SGLang")
    refuse_unless("on_policy_distillation.enabled", False, "A teacher on GPUs of its own")
    if config.get("data.default.env_name") == "reward_model":
        refuse_unless("data.default.env_name", None, "A reward model on GPUs of its own")
    if (
        parts.partner
        and bool(config.get(f"{parts.partner}.megatron_cfg.enabled")) != parts.is_megatron
    ):
        raise CannotJudgeError(f"A {parts.partner} model on another back end is not modelled.")


def find(
    config: NemoConfig, parts: Parts, settings: Mapping[str, Any], has_media: bool
) -> Unmodelled:
    found = Unmodelled()

    def value_of(key: str) -> Any:
        try:
            return config.get(key) if parts.uses(key) else None
        except UnresolvedError:
            return config.raw(key)

    for key, (usual, growth) in _GROWTH.items():
        if (value := value_of(key)) not in (usual, None, {}, "{}"):
            found.add(key, value, growth)
    for key, kernel in _WHOLE_SCORES.items():
        if value_of(key) == kernel:
            found.add(key, kernel)
    allocator = value_of(key := f"{parts.backend}.env_vars.PYTORCH_CUDA_ALLOC_CONF")
    if "expandable_segments:True" in str(allocator):
        found.add(key, allocator, 0)
    name = value_of(key := f"{TORCH_OPTIMIZER}.name")
    if name and not str(name).endswith(".AdamW"):
        is_small = str(name).rpartition(".")[2] in _NO_LARGER_THAN_ADAMW
        found.add(key, name, 0 if is_small else UNBOUNDED)
    for key in config.leaves(OVERRIDES):
        if not any(word in key for word in _HARMLESS_OVERRIDES):
            found.add(key, value_of(key))
    _add_sized(found, value_of, settings)
    if sign := _media_key(config, has_media):
        is_frozen = settings.get("lora_rank") or any(map(value_of, _FROZEN_ENCODER_KEYS))
        found.add(sign, "images or audio", _FROZEN_ENCODER if is_frozen else _TRAINED_ENCODER)
    return found


def _add_sized(
    found: Unmodelled, value_of: Callable[[str], Any], settings: Mapping[str, Any]
) -> None:
    """Those whose bound follows from their value."""

    def number(key: str) -> float:
        value = value_of(key)
        return value if isinstance(value, int | float) else 0

    # Each is a layer, and has logits of its own.
    if layers := number(key := f"{MEGATRON}.mtp_num_layers"):
        found.add(key, layers, layers * _ONE_COPY)
    # It takes the place of a share of what is free, so it adds only on a card that is nearly full.
    if size_gb := number(key := "policy.refit_buffer_size_gb"):
        found.add(key, size_gb, size_gb / _FULL_CARD_GB)
    length = settings.get("max_length") or settings.get("max_model_len") or 0
    if length and (multiple := int(number(PADDING))) > 1 and length % multiple:
        found.add(PADDING, multiple, round_up(length, multiple) / length - 1)
    if "max_model_len" in settings:
        for key in (f"{VLLM}.max_model_len", f"{SGLANG}.context_length"):
            if number(key) > length:
                found.add(key, number(key), number(key) / length - 1)


def _media_key(config: NemoConfig, has_media: bool) -> str | None:
    """What says that the data is not text alone."""
    if config.raw("policy.is_vlm"):
        return "policy.is_vlm"
    if "vlm" in str(config.raw("data.default.processor")):
        return "data.default.processor"
    return "data" if has_media or config.raw("data.train.dataset_name") in _MEDIA else None
