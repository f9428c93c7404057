"""NeMo RL's config keys (v0.7.0)."""

from vramplan.core.settings import Value

_KEYS = {
    "actor_micro_batch": "policy.train_micro_batch_size",
    "gradient_checkpointing": "policy.dtensor_cfg.activation_checkpointing",
    "parameter_offload": "policy.dtensor_cfg.cpu_offload",
    "lora_rank": "policy.dtensor_cfg.lora_cfg.dim",
    "dataloader_num_workers": "data.num_workers",
}
_OFFLINE_KEYS = {
    "train_batch_size": "policy.train_global_batch_size",
    "max_length": "policy.max_total_sequence_length",
}
_GRPO_KEYS = {
    "train_batch_size": "grpo.num_prompts_per_step",
    "rollout_n": "grpo.num_generations_per_prompt",
    "rollout_logprob_micro_batch": "policy.logprob_batch_size",
    "max_model_len": "policy.max_total_sequence_length",
    "vllm_gpu_memory_utilization": "policy.generation.vllm_cfg.gpu_memory_utilization",
    "rollout_tp_size": "policy.generation.vllm_cfg.tensor_parallel_size",
}


def keys(kind: str) -> dict[str, tuple[str, ...]]:
    own = _KEYS | (_GRPO_KEYS if kind == "grpo" else _OFFLINE_KEYS)
    return {name: (key,) for name, key in own.items()}


def defaults(kind: str) -> dict[str, Value]:
    return {
        "dtype": "float32",
        "strategy": "fsdp2",
        "gradient_checkpointing": False,
        "train_batch_size": 32 if kind == "grpo" else 128,
        "rollout_n": 16,
        "vllm_gpu_memory_utilization": 0.6,
    }
