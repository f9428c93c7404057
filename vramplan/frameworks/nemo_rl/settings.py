"""NeMo RL's config keys (v0.7.0), and the defaults of its example configs."""

from functools import partial

from vramplan.core.settings import Key, Value

LORA = "policy.dtensor_cfg.lora_cfg"
PACKING = "policy.sequence_packing"
VLLM_ARGUMENTS = "policy.generation.vllm_kwargs"
KL_PENALTY = "loss_fn.reference_policy_kl_penalty"
LENGTH = "policy.max_total_sequence_length"
LORA_OF_EXAMPLES = {
    f"{LORA}.target_modules": [],
    f"{LORA}.exclude_modules": [],
    f"{LORA}.match_all_linear": True,
    f"{LORA}.alpha": 32,
    f"{LORA}.dropout": 0.0,
    f"{LORA}.dropout_position": "post",
    f"{LORA}.lora_A_init": "xavier",
}
"""What `LoRAConfig` requires beside the rank. Every example has it, but the reward model's."""

_VLLM = "policy.generation.vllm_cfg"
_always = partial(Key, written="always")
_by_code = partial(Key, written="by_code")
_precision = Key(followers=("policy.precision",), fills_in=True)
_KEYS = {
    "actor_micro_batch": _always("policy.train_micro_batch_size"),
    "gradient_checkpointing": _always("policy.dtensor_cfg.activation_checkpointing", default=False),
    "parameter_offload": _always("policy.dtensor_cfg.cpu_offload", default=False),
    "lora_rank": _by_code(
        f"{LORA}.dim", followers=(f"{LORA}.enabled", "policy.dtensor_cfg._v2", *LORA_OF_EXAMPLES)
    ),
    "lora_dropout": _by_code(f"{LORA}.dropout"),
    "lora_target_modules": Key(followers=(f"{LORA}.target_modules", f"{LORA}.match_all_linear")),
    "dataloader_num_workers": Key("data.num_workers"),
    "bf16": _precision,
    "fp16": _precision,
    "sequence_parallel_size": Key(),
    "max_length": _always(LENGTH),
    "train_mb_tokens": _by_code(f"{PACKING}.train_mb_tokens", followers=(f"{PACKING}.enabled",)),
}
_GRPO_KEYS = {
    "train_batch_size": _always("grpo.num_prompts_per_step"),
    "rollout_n": _always("grpo.num_generations_per_prompt"),
    "completions_per_step": _always("policy.train_global_batch_size"),
    "rollout_logprob_micro_batch": _always("policy.logprob_batch_size"),
    "logprob_mb_tokens": _by_code(
        f"{PACKING}.logprob_mb_tokens", followers=(f"{PACKING}.enabled",)
    ),
    "max_model_len": _always(LENGTH),
    "max_prompt_length": Key(followers=(LENGTH,)),
    "max_response_length": _always("policy.generation.max_new_tokens"),
    "use_kl_reference": Key(followers=(KL_PENALTY,)),
    "vllm_gpu_memory_utilization": _always(f"{_VLLM}.gpu_memory_utilization"),
    "rollout_tp_size": _always(f"{_VLLM}.tensor_parallel_size"),
    "enforce_eager": Key(f"{_VLLM}.enforce_eager"),
    "max_num_seqs": _always(f"{VLLM_ARGUMENTS}.max_num_seqs"),
    "max_num_batched_tokens": _always(f"{VLLM_ARGUMENTS}.max_num_batched_tokens"),
}


def keys(kind: str) -> dict[str, Key]:
    """There is none for `dtype`, as DTensor always loads in fp32, nor for an fp8 KV cache."""
    steps = {"total_training_steps": Key(f"{kind}.max_num_steps")}
    # The examples' validation batch must split over the GPUs as well.
    batch = _always("policy.train_global_batch_size", followers=(f"{kind}.val_global_batch_size",))
    return _KEYS | steps | (_GRPO_KEYS if kind == "grpo" else {"train_batch_size": batch})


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
