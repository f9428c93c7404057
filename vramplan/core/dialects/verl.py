"""verl 0.9.1's Hydra keys."""

from vramplan.core.settings import Value

_ACTOR = "actor_rollout_ref.actor"
_MODEL = "actor_rollout_ref.model"
_ROLLOUT = "actor_rollout_ref.rollout"
_REF = "actor_rollout_ref.ref"

_KEYS = {
    "train_batch_size": "data.train_batch_size",
    "max_prompt_length": "data.max_prompt_length",
    "max_response_length": "data.max_response_length",
    "dataloader_num_workers": "data.dataloader_num_workers",
    "lora_rank": f"{_MODEL}.lora_rank",
    "lora_target_modules": f"{_MODEL}.target_modules",
    "gradient_checkpointing": f"{_MODEL}.enable_gradient_checkpointing",
    "activation_offload": f"{_MODEL}.enable_activation_offload",
    "use_remove_padding": f"{_MODEL}.use_remove_padding",
    "use_fused_kernels": f"{_MODEL}.use_fused_kernels",
    "strategy": f"{_ACTOR}.strategy",
    "dtype": f"{_ACTOR}.fsdp_config.model_dtype",
    "ppo_mini_batch_size": f"{_ACTOR}.ppo_mini_batch_size",
    "actor_micro_batch": f"{_ACTOR}.ppo_micro_batch_size_per_gpu",
    "use_dynamic_bsz": f"{_ACTOR}.use_dynamic_bsz",
    "ppo_max_token_len_per_gpu": f"{_ACTOR}.ppo_max_token_len_per_gpu",
    "sequence_parallel_size": f"{_ACTOR}.ulysses_sequence_parallel_size",
    "parameter_offload": f"{_ACTOR}.fsdp_config.param_offload",
    "optimizer_offload": f"{_ACTOR}.fsdp_config.optimizer_offload",
    "use_no_sync_for_gradient_accumulation": (
        f"{_ACTOR}.fsdp_config.use_no_sync_for_gradient_accumulation"
    ),
    "use_kl_reference": f"{_ACTOR}.use_kl_loss",
    "entropy_coeff": f"{_ACTOR}.entropy_coeff",
    "entropy_chunking": f"{_ACTOR}.entropy_from_logits_with_chunking",
    "rollout_n": f"{_ROLLOUT}.n",
    "rollout_logprob_micro_batch": f"{_ROLLOUT}.log_prob_micro_batch_size_per_gpu",
    "log_prob_max_token_len_per_gpu": f"{_ROLLOUT}.log_prob_max_token_len_per_gpu",
    "vllm_gpu_memory_utilization": f"{_ROLLOUT}.gpu_memory_utilization",
    "rollout_tp_size": f"{_ROLLOUT}.tensor_model_parallel_size",
    "free_cache_engine": f"{_ROLLOUT}.free_cache_engine",
    "enforce_eager": f"{_ROLLOUT}.enforce_eager",
    "max_model_len": f"{_ROLLOUT}.max_model_len",
    "max_num_seqs": f"{_ROLLOUT}.max_num_seqs",
    "max_num_batched_tokens": f"{_ROLLOUT}.max_num_batched_tokens",
    "layered_summon": f"{_ROLLOUT}.layered_summon",
    "update_weights_bucket_mib": f"{_ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
    "ref_logprob_micro_batch": f"{_REF}.log_prob_micro_batch_size_per_gpu",
    "adv_estimator": "algorithm.adv_estimator",
    "use_kl_in_reward": "algorithm.use_kl_in_reward",
    "total_training_steps": "trainer.total_training_steps",
}
_CRITIC_KEYS = {
    "critic_model": "critic.model.path",
    "critic_micro_batch": "critic.ppo_micro_batch_size_per_gpu",
    "critic_parameter_offload": "critic.fsdp.param_offload",
    "critic_optimizer_offload": "critic.fsdp.optimizer_offload",
}
# The FSDP engine's own copies, which a script may set instead.
_ENGINE_KEYS = {
    "sequence_parallel_size": (f"{_ACTOR}.fsdp_config.ulysses_sequence_parallel_size",),
    "entropy_chunking": (f"{_ACTOR}.fsdp_config.entropy_from_logits_with_chunking",),
}


def keys(kind: str) -> dict[str, tuple[str, ...]]:
    own = _KEYS | _CRITIC_KEYS if kind == "ppo" else _KEYS
    return {name: (key, *_ENGINE_KEYS.get(name, ())) for name, key in own.items()}


def defaults(kind: str) -> dict[str, Value]:
    return {"dtype": "float32", "rollout_n": 1 if kind == "ppo" else 5}
