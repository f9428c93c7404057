"""verl's keys and defaults, beyond the spellings of our settings in `core.dialects.verl`."""

from functools import cache
from typing import Any

from vramplan.core.paths import DATA_DIR

VERSION = "0.9.1"
ENTRY = "verl.trainer.main_ppo"

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"

MODEL_PATH = f"{MODEL}.path"
ENGINE = f"{ROLLOUT}.name"
LOAD_FORMAT = f"{ROLLOUT}.load_format"
ENGINE_SEQUENCE_PARALLEL = f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size"
GPUS_PER_NODE = "trainer.n_gpus_per_node"
NODES = "trainer.nnodes"
CRITIC_TOKENS = "critic.ppo_infer_max_token_len_per_gpu"
"""verl never hands the critic its micro-batch: it fills each pass to this budget, by default
32,768 tokens. The key is only in the dataclass, so an override of it needs `++`."""

DEFAULTS: dict[str, Any] = {
    "data.train_batch_size": 1024,
    "data.max_prompt_length": 512,
    "data.max_response_length": 512,
    "data.dataloader_num_workers": 8,
    f"{MODEL}.lora_rank": 0,
    f"{MODEL}.enable_gradient_checkpointing": True,
    f"{MODEL}.enable_activation_offload": False,
    f"{MODEL}.use_remove_padding": True,
    f"{MODEL}.use_fused_kernels": False,
    f"{ACTOR}.strategy": "fsdp",
    f"{ACTOR}.fsdp_config.model_dtype": "fp32",
    f"{ACTOR}.ppo_mini_batch_size": 256,
    f"{ACTOR}.use_dynamic_bsz": False,
    f"{ACTOR}.ppo_max_token_len_per_gpu": 16384,
    f"{ACTOR}.ulysses_sequence_parallel_size": 1,
    ENGINE_SEQUENCE_PARALLEL: 1,
    f"{ACTOR}.fsdp_config.param_offload": False,
    f"{ACTOR}.fsdp_config.optimizer_offload": False,
    f"{ACTOR}.use_kl_loss": False,
    f"{ACTOR}.entropy_coeff": 0,
    f"{ACTOR}.entropy_from_logits_with_chunking": False,
    f"{ROLLOUT}.n": 1,
    f"{ROLLOUT}.gpu_memory_utilization": 0.5,
    f"{ROLLOUT}.tensor_model_parallel_size": 2,
    f"{ROLLOUT}.free_cache_engine": True,
    f"{ROLLOUT}.enforce_eager": False,
    f"{ROLLOUT}.max_num_seqs": 256,
    f"{ROLLOUT}.max_num_batched_tokens": 8192,
    f"{ROLLOUT}.layered_summon": False,
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 2048,
    LOAD_FORMAT: "dummy",
    "algorithm.adv_estimator": "gae",
    "algorithm.use_kl_in_reward": False,
    "critic.fsdp.param_offload": False,
    "critic.fsdp.optimizer_offload": False,
    GPUS_PER_NODE: 8,
    NODES: 1,
}

UNMODELLED: dict[str, Any] = {
    f"{MODEL}.use_liger": False,
    f"{MODEL}.tiled_mlp.enabled": False,
    f"{MODEL}.lora.merge": False,
    f"{MODEL}.lora.rank": 0,
    f"{MODEL}.lora_adapter_path": None,
    f"{MODEL}.exclude_modules": None,
    f"{MODEL}.mtp.enable": False,
    f"{ACTOR}.optim.optimizer": "AdamW",
    f"{ACTOR}.fsdp_config.fsdp_size": -1,
    f"{ACTOR}.fsdp_config.offload_policy": False,
    f"{ACTOR}.fsdp_config.reshard_after_forward": True,
    f"{ACTOR}.fsdp_config.forward_prefetch": False,
    f"{ACTOR}.fsdp_config.wrap_policy.min_num_params": 0,
    f"{ACTOR}.fsdp_config.dtype": "bfloat16",
    f"{ACTOR}.fsdp_config.qat.enable": False,
    f"{ACTOR}.entropy_checkpointing": False,
    f"{ACTOR}.calculate_entropy": False,
    f"{ACTOR}.calculate_sum_pi_squared": False,
    f"{ACTOR}.use_prefix_grouper": False,
    f"{ACTOR}.pad_to_length": False,
    f"{ROLLOUT}.dtype": "bfloat16",
    f"{ROLLOUT}.data_parallel_size": 1,
    f"{ROLLOUT}.expert_parallel_size": 1,
    f"{ROLLOUT}.enable_chunked_prefill": True,
    f"{ROLLOUT}.cudagraph_capture_sizes": None,
    f"{ROLLOUT}.checkpoint_engine.backend": "naive",
    f"{ROLLOUT}.quantization": None,
    f"{ROLLOUT}.enable_sleep_mode": True,
    "algorithm.rollout_correction.bypass_mode": False,
    "reward.reward_model.enable": False,
    "reward_model.enable": False,
    "distillation.enabled": False,
}
"""Keys that move memory and that the prediction ignores, with the value that it assumes."""

UNMODELLED_CRITIC: dict[str, Any] = {
    "critic.model.lora_rank": 0,
    "critic.model.enable_gradient_checkpointing": True,
    "critic.model.enable_activation_offload": False,
    "critic.model.use_remove_padding": True,
    "critic.fsdp.model_dtype": "fp32",
    "critic.fsdp.fsdp_size": -1,
}
UNMODELLED_GROUPS = (f"{ROLLOUT}.engine_kwargs.vllm", f"{MODEL}.override_config")

REQUIRED_VALUES: dict[str, tuple[tuple[Any, ...], str]] = {
    "model_engine": (("dp",), "training engines other than FSDP"),
    f"{ACTOR}.strategy": (("fsdp", "fsdp2"), "training engines other than FSDP"),
    "critic.strategy": (("fsdp", "fsdp2"), "training engines other than FSDP"),
    ENGINE: (("vllm",), "rollout engines other than vLLM"),
    f"{ROLLOUT}.multi_turn.enable": ((False,), "multi-turn rollouts"),
    f"{ROLLOUT}.agent.default_agent_loop": (("single_turn_agent",), "multi-turn rollouts"),
    f"{ROLLOUT}.disaggregation.enabled": ((False,), "separate prefill and decode engines"),
    f"{ROLLOUT}.nnodes": ((0,), "rollouts on GPUs of their own"),
    "actor_rollout_ref.hybrid_engine": ((True,), "rollouts on GPUs of their own"),
    "trainer.v1.trainer_mode": (("sync",), "asynchronous trainers"),
    "trainer.device": (("cuda",), "devices other than GPUs"),
}
"""Any other value of these keys puts a job outside the model; the text names what is outside."""


@cache
def known_keys() -> dict[str, bool]:
    """Every key of verl's config, groups included, and whether it has a value by default."""
    lines = (DATA_DIR / "verl_keys.txt").read_text(encoding="utf-8").splitlines()
    leaves = {line.split()[0]: not line.endswith(" null") for line in lines if line[0] != "#"}
    groups = {key.rsplit(".", cut)[0] for key in leaves for cut in range(1, key.count(".") + 1)}
    return dict.fromkeys(groups, True) | leaves
