"""verl 0.9.1's Hydra keys, with the defaults of `ppo_trainer.yaml`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from vramplan.core.settings import Key, Settings, Value

VERSION = "0.9.1"
ENTRY = "verl.trainer.main_ppo"

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"
FSDP = f"{ACTOR}.fsdp_config"
VLLM_ARGUMENTS = f"{ROLLOUT}.engine_kwargs.vllm"
LOAD_FORMAT = f"{ROLLOUT}.load_format"
MEGATRON = f"{ACTOR}.megatron"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"
OPTIMIZER = f"{ACTOR}.optim.override_optimizer_config"
REWARD = "reward.reward_model"
TEACHER = "distillation.teacher_models.teacher_model"

# A key is written even at its default, so that the prediction also holds after a script's keys.
_key = partial(Key, written="always")
# These add a part to a run, or belong to one training engine, so they are no assumptions.
_optional = partial(Key, fills_in=True)
_by_code = partial(_optional, written="by_code")
_MEGATRON_KEYS = {
    "train_tp_size": Key(f"{MEGATRON}.tensor_model_parallel_size"),
    "train_pp_size": Key(f"{MEGATRON}.pipeline_model_parallel_size"),
    "train_vpp_size": Key(f"{MEGATRON}.virtual_pipeline_model_parallel_size"),
    "train_cp_size": Key(f"{MEGATRON}.context_parallel_size"),
    "train_ep_size": Key(f"{MEGATRON}.expert_model_parallel_size"),
    "train_etp_size": Key(f"{MEGATRON}.expert_tensor_parallel_size"),
    "tp_sequence_parallel": Key(f"{MEGATRON}.sequence_parallel"),
    "distributed_optimizer": Key(f"{MEGATRON}.use_distributed_optimizer"),
    "ref_parameter_offload": Key(f"{REF}.megatron.param_offload"),
    "first_stage_layers": Key(f"{TRANSFORMER}.num_layers_in_first_pipeline_stage"),
    "last_stage_layers": Key(f"{TRANSFORMER}.num_layers_in_last_pipeline_stage"),
    "pipeline_counts_embedding": Key(f"{TRANSFORMER}.account_for_embedding_in_pipeline_split"),
    "pipeline_counts_loss": Key(f"{TRANSFORMER}.account_for_loss_in_pipeline_split"),
    "recompute_modules": _by_code(f"{TRANSFORMER}.recompute_modules"),
    "recompute_layers": _by_code(f"{TRANSFORMER}.recompute_num_layers"),
    "optimizer_cpu_fraction": _by_code(f"{OPTIMIZER}.optimizer_offload_fraction"),
    "precision_aware_optimizer": _optional(
        f"{OPTIMIZER}.use_precision_aware_optimizer", f"{ACTOR}.optim.use_precision_aware_optimizer"
    ),
    "fp32_gradients": _optional(f"{MEGATRON}.override_ddp_config.grad_reduce_in_fp32"),
}
_PLACEMENT_KEYS = {
    "rollout_engine": _key(
        f"{ROLLOUT}.name", values={"vllm": "vllm", "sglang": "sglang"}, fills_in=True
    ),
    "rollout_dp_size": _optional(f"{ROLLOUT}.data_parallel_size"),
    "hybrid_engine": _by_code("actor_rollout_ref.hybrid_engine"),
    **{f"{role}_gpus": _by_code() for role in ("rollout", "reward", "teacher")},
    "reward_model": _optional(f"{REWARD}.model_path"),
    "distills": _optional("distillation.enabled"),
    "teacher_model": _optional(f"{TEACHER}.model_path"),
    **{
        f"{role}_{name}": _optional(f"{group}.{key}")
        for role, group in {
            "reward": f"{REWARD}.rollout",
            "teacher": f"{TEACHER}.inference",
        }.items()
        for name, key in {
            "tp_size": "tensor_model_parallel_size",
            "gpu_memory_utilization": "gpu_memory_utilization",
            "max_model_len": "max_model_len",
        }.items()
    },
}
# Where a setting has a key for each training engine, FSDP's comes first.
_KEYS = {
    "train_batch_size": _key("data.train_batch_size", default=1024),
    "max_prompt_length": _key("data.max_prompt_length", default=512),
    "max_response_length": _key("data.max_response_length", default=512),
    "dataloader_num_workers": _key("data.dataloader_num_workers", default=8),
    "lora_rank": _key(f"{MODEL}.lora_rank", f"{MODEL}.lora.rank", default=0),
    "lora_target_modules": _key(f"{MODEL}.target_modules"),
    "gradient_checkpointing": _key(f"{MODEL}.enable_gradient_checkpointing", default=True),
    "activation_offload": _key(f"{MODEL}.enable_activation_offload", default=False),
    "use_remove_padding": _key(f"{MODEL}.use_remove_padding", default=True),
    "use_fused_kernels": _key(f"{MODEL}.use_fused_kernels", default=False),
    "trust_remote_code": Key(f"{MODEL}.trust_remote_code"),
    "strategy": _key(f"{ACTOR}.strategy", default="fsdp"),
    "dtype": _key(f"{FSDP}.model_dtype", default="fp32"),
    "ppo_mini_batch_size": _key(f"{ACTOR}.ppo_mini_batch_size", default=256),
    "ppo_epochs": Key(f"{ACTOR}.ppo_epochs"),
    "actor_micro_batch": _key(f"{ACTOR}.ppo_micro_batch_size_per_gpu"),
    "use_dynamic_bsz": _key(f"{ACTOR}.use_dynamic_bsz", default=False),
    "ppo_max_token_len_per_gpu": _key(f"{ACTOR}.ppo_max_token_len_per_gpu", default=16384),
    "sequence_parallel_size": _key(
        f"{ACTOR}.ulysses_sequence_parallel_size",
        f"{FSDP}.ulysses_sequence_parallel_size",
        default=1,
    ),
    "parameter_offload": _key(f"{FSDP}.param_offload", f"{MEGATRON}.param_offload", default=False),
    "optimizer_offload": _key(
        f"{FSDP}.optimizer_offload", f"{MEGATRON}.optimizer_offload", default=False
    ),
    "fsdp_size": Key(f"{FSDP}.fsdp_size"),
    "offload_policy": Key(f"{FSDP}.offload_policy"),
    "use_torch_compile": Key(f"{FSDP}.use_torch_compile"),
    "actor_torch_compile": Key(f"{ACTOR}.use_torch_compile"),
    "use_no_sync_for_gradient_accumulation": Key(
        f"{FSDP}.use_no_sync_for_gradient_accumulation",
        followers=("critic.fsdp.use_no_sync_for_gradient_accumulation",),
        since="0.9.1",
    ),
    "use_kl_reference": _key(f"{ACTOR}.use_kl_loss", default=False),
    "entropy_coeff": _key(f"{ACTOR}.entropy_coeff", default=0),
    "entropy_chunking": _key(
        f"{ACTOR}.entropy_from_logits_with_chunking",
        f"{FSDP}.entropy_from_logits_with_chunking",
        f"{MEGATRON}.entropy_from_logits_with_chunking",
        default=False,
    ),
    "rollout_n": _key(f"{ROLLOUT}.n", default=1),
    "rollout_temperature": Key(f"{ROLLOUT}.temperature"),
    "rollout_logprob_micro_batch": _key(f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu"),
    "log_prob_max_token_len_per_gpu": _key(f"{ROLLOUT}.log_prob_max_token_len_per_gpu"),
    "vllm_gpu_memory_utilization": _key(f"{ROLLOUT}.gpu_memory_utilization", default=0.5),
    "rollout_tp_size": _key(f"{ROLLOUT}.tensor_model_parallel_size", default=2),
    "free_cache_engine": _key(f"{ROLLOUT}.free_cache_engine", default=True),
    "enforce_eager": _key(f"{ROLLOUT}.enforce_eager", default=False),
    "max_model_len": _key(f"{ROLLOUT}.max_model_len", fills_in=True),
    "max_positions": Key(
        f"{MODEL}.override_config.max_position_embeddings",
        f"{MODEL}.override_config.model_config.max_position_embeddings",
    ),
    "max_num_seqs": _key(f"{ROLLOUT}.max_num_seqs", default=256),
    "max_num_batched_tokens": _key(f"{ROLLOUT}.max_num_batched_tokens", default=8192),
    "quantization": Key(f"{ROLLOUT}.quantization", values={"fp8": "fp8"}),
    "kv_cache_dtype": Key(f"{VLLM_ARGUMENTS}.kv_cache_dtype"),
    "layered_summon": _key(f"{ROLLOUT}.layered_summon", default=False, fills_in=True),
    "update_weights_bucket_mib": _key(
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes", default=2048, fills_in=True
    ),
    "ref_logprob_micro_batch": _key(f"{REF}.log_prob_micro_batch_size_per_gpu"),
    "adv_estimator": _key(
        "algorithm.adv_estimator", default="gae", followers=("critic.enable",), fills_in=True
    ),
    "use_kl_in_reward": _key("algorithm.use_kl_in_reward", default=False),
    "bypass_mode": Key("algorithm.rollout_correction.bypass_mode"),
    "total_training_steps": Key("trainer.total_training_steps"),
    "use_v1": Key("trainer.use_v1", since="0.9.0"),
    "critic_model": _key("critic.model.path", fills_in=True),
    "critic_micro_batch": _key("critic.ppo_micro_batch_size_per_gpu"),
    "critic_parameter_offload": _key(
        "critic.fsdp.param_offload", "critic.megatron.param_offload", default=False
    ),
    "critic_optimizer_offload": _key(
        "critic.fsdp.optimizer_offload", "critic.megatron.optimizer_offload", default=False
    ),
    "critic_activation_offload": _key("critic.model.enable_activation_offload", default=False),
    "critic_gradient_checkpointing": _key(
        "critic.model.enable_gradient_checkpointing", default=True
    ),
    "critic_strategy": _key("critic.strategy", default="fsdp"),
    **_MEGATRON_KEYS,
    **_PLACEMENT_KEYS,
}
MEGATRON_ONLY = frozenset(_MEGATRON_KEYS)
SPLITS = ("train_tp_size", "train_pp_size", "train_cp_size", "train_ep_size")
_CRITIC_FOLLOWS = (
    "parameter_offload",
    "optimizer_offload",
    "activation_offload",
    "gradient_checkpointing",
    "strategy",
)


def keys(kind: str) -> dict[str, Key]:
    return _KEYS


def of_critic(settings: Settings) -> dict[str, Any]:
    """The critic's values of the settings that it takes from the actor unless it has its own."""
    own = {name: getattr(settings, f"critic_{name}") for name in _CRITIC_FOLLOWS}
    return {name: getattr(settings, name) if own[name] is None else own[name] for name in own}


def defaults(kind: str) -> dict[str, Value]:
    return {
        "dtype": "float32",
        "rollout_n": 1 if kind == "ppo" else 5,
        "tp_sequence_parallel": True,
    }


def implied(given: Mapping[str, Value]) -> dict[str, Value]:
    """Megatron's optimizer on the CPU is a branch of its precision-aware one."""
    follows: dict[str, Value] = {"use_kl_reference": True} if given.get("use_kl_in_reward") else {}
    if "strategy" not in given and not MEGATRON_ONLY.isdisjoint(given):
        follows["strategy"] = "megatron"
    if given.get("optimizer_cpu_fraction") and "precision_aware_optimizer" not in given:
        follows["precision_aware_optimizer"] = True
    return follows


def is_megatron(settings: Settings) -> bool:
    return settings.strategy == "megatron"
