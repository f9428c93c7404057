"""TRL 1.20's field names and defaults."""

from vramplan.core.settings import Value

COMMANDS = {"dpo": "dpo", "rm": "reward", "sft": "sft", "grpo": "grpo"}

_KEYS = {
    "actor_micro_batch": ("per_device_train_batch_size",),
    "gradient_checkpointing": ("activation_checkpointing", "gradient_checkpointing"),
    "activation_offload": ("activation_offloading",),
    "lora_rank": ("lora_r",),
    "total_training_steps": ("max_steps",),
}
_GRPO_KEYS = {
    "rollout_n": ("num_generations",),
    "max_response_length": ("max_completion_length",),
    "rollout_tp_size": ("vllm_tensor_parallel_size",),
    "max_model_len": ("vllm_max_model_length",),
    "free_cache_engine": ("vllm_enable_sleep_mode",),
}


def keys(kind: str) -> dict[str, tuple[str, ...]]:
    return {**_KEYS, **(_GRPO_KEYS if kind == "grpo" else {})}


def defaults(kind: str) -> dict[str, Value]:
    return {
        "dtype": "float32",
        "strategy": "ddp",
        "actor_micro_batch": 8,
        # TRL has no such key: see `vramplan.core.trainer_batch`.
        "train_batch_size": None,
        "lora_target_modules": ("q_proj", "v_proj"),
        "rollout_n": 8,
        "use_kl_reference": False,
        "free_cache_engine": False,
        "vllm_gpu_memory_utilization": 0.3,
        "max_num_batched_tokens": 4096,
    }
