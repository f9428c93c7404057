"""NeMo RL's config keys (v0.7.0), and the defaults of its example configs."""

from vramplan.core.settings import Value

_KEYS = {
    "actor_micro_batch": "policy.train_micro_batch_size",
    "gradient_checkpointing": "policy.dtensor_cfg.activation_checkpointing",
    "parameter_offload": "policy.dtensor_cfg.cpu_offload",
    "lora_rank": "policy.dtensor_cfg.lora_cfg.dim",
    "lora_dropout": "policy.dtensor_cfg.lora_cfg.dropout",
    "dataloader_num_workers": "data.num_workers",
}
_OFFLINE_KEYS = {
    "train_batch_size": "policy.train_global_batch_size",
    "max_length": "policy.max_total_sequence_length",
}
_PACKING_KEYS = {"train_mb_tokens": "policy.sequence_packing.train_mb_tokens"}
_GRPO_KEYS = {
    "train_batch_size": "grpo.num_prompts_per_step",
    "rollout_n": "grpo.num_generations_per_prompt",
    "completions_per_step": "policy.train_global_batch_size",
    "rollout_logprob_micro_batch": "policy.logprob_batch_size",
    "logprob_mb_tokens": "policy.sequence_packing.logprob_mb_tokens",
    "max_model_len": "policy.max_total_sequence_length",
    "max_response_length": "policy.generation.max_new_tokens",
    "vllm_gpu_memory_utilization": "policy.generation.vllm_cfg.gpu_memory_utilization",
    "rollout_tp_size": "policy.generation.vllm_cfg.tensor_parallel_size",
    "enforce_eager": "policy.generation.vllm_cfg.enforce_eager",
}
_OWN_KEYS = {
    "dpo": _OFFLINE_KEYS,
    "rm": _OFFLINE_KEYS,
    "sft": _OFFLINE_KEYS | _PACKING_KEYS,
    "grpo": _GRPO_KEYS | _PACKING_KEYS,
}


def keys(kind: str) -> dict[str, tuple[str, ...]]:
    own = _KEYS | _OWN_KEYS[kind] | {"total_training_steps": f"{kind}.max_num_steps"}
    return {name: (key,) for name, key in own.items()}


def defaults(kind: str) -> dict[str, Value]:
    return {
        "dtype": "float32",
        "strategy": "fsdp2",
        "gradient_checkpointing": False,
        "actor_micro_batch": {"dpo": 2, "grpo": 4}.get(kind, 1),
        "train_batch_size": 32 if kind == "grpo" else 128,
        "max_length": 8192 if kind == "rm" else 1024,
        "lora_dropout": 0.0,
        "rollout_n": 16,
        "vllm_gpu_memory_utilization": 0.6,
    }
