"""verl's keys and defaults, beyond the table in `settings`."""

from typing import Any

from vramplan.frameworks.verl import settings
from vramplan.frameworks.verl.settings import (
    ACTOR,
    FSDP,
    LOAD_FORMAT,
    MEGATRON,
    MODEL,
    ROLLOUT,
    VLLM_ARGUMENTS,
)

MODEL_PATH = f"{MODEL}.path"
ENGINE = f"{ROLLOUT}.name"
ENGINE_SEQUENCE_PARALLEL = f"{FSDP}.ulysses_sequence_parallel_size"
GPUS_PER_NODE = "trainer.n_gpus_per_node"
NODES = "trainer.nnodes"
CRITIC_TOKENS = "critic.ppo_infer_max_token_len_per_gpu"
"""verl never hands the critic its micro-batch: it fills each pass to this budget, by default
32,768 tokens. The key is only in the dataclass, so an override of it needs `++`."""

DEFAULTS: dict[str, Any] = {
    **{
        key.names[0]: key.default
        for key in settings.keys("ppo").values()
        if key.default is not None
    },
    ENGINE_SEQUENCE_PARALLEL: 1,
    LOAD_FORMAT: "dummy",
    GPUS_PER_NODE: 8,
    NODES: 1,
}

UNMODELLED: dict[str, Any] = {
    f"{MODEL}.use_liger": False,
    f"{MODEL}.tiled_mlp.enabled": False,
    f"{MODEL}.lora.merge": False,
    f"{MODEL}.lora_adapter_path": None,
    f"{MODEL}.exclude_modules": None,
    f"{MODEL}.mtp.enable": False,
    f"{ACTOR}.optim.optimizer": "AdamW",
    f"{FSDP}.reshard_after_forward": True,
    f"{FSDP}.forward_prefetch": False,
    f"{FSDP}.wrap_policy.min_num_params": 0,
    f"{FSDP}.dtype": "bfloat16",
    f"{ACTOR}.entropy_checkpointing": False,
    f"{ACTOR}.calculate_entropy": False,
    f"{ACTOR}.calculate_sum_pi_squared": False,
    f"{ACTOR}.use_prefix_grouper": False,
    f"{ACTOR}.pad_to_length": False,
    f"{ROLLOUT}.dtype": "bfloat16",
    f"{ROLLOUT}.expert_parallel_size": 1,
    f"{ROLLOUT}.enable_chunked_prefill": True,
    f"{ROLLOUT}.cudagraph_capture_sizes": None,
    f"{ROLLOUT}.checkpoint_engine.backend": "naive",
    f"{ROLLOUT}.quantization": None,
    f"{ROLLOUT}.enable_sleep_mode": True,
}
"""Keys that move memory and that the prediction ignores, with the value that it assumes."""

UNMODELLED_CRITIC: dict[str, Any] = {
    "critic.model.lora_rank": 0,
    "critic.model.use_remove_padding": True,
    "critic.fsdp.model_dtype": "fp32",
    "critic.fsdp.fsdp_size": -1,
}
UNMODELLED_GROUPS = (VLLM_ARGUMENTS, f"{MODEL}.override_config")

_OTHER_TRAINERS = "training engines other than FSDP and Megatron"
REQUIRED_VALUES: dict[str, tuple[tuple[Any, ...], str]] = {
    "model_engine": (("dp", "megatron"), _OTHER_TRAINERS),
    f"{ACTOR}.strategy": (("fsdp", "fsdp2", "megatron"), _OTHER_TRAINERS),
    "critic.strategy": (("fsdp", "fsdp2", "megatron"), _OTHER_TRAINERS),
    ENGINE: (("vllm", "sglang"), "rollout engines other than vLLM and SGLang"),
    f"{ROLLOUT}.disaggregation.enabled": ((False,), "separate prefill and decode engines"),
    "trainer.v1.trainer_mode": (("sync", "colocate_async", "separate_async"), "other trainers"),
    **{
        f"{engine}.qat.enable": ((False,), "quantisation-aware training and its 4-bit rollouts")
        for engine in (FSDP, MEGATRON)
    },
    "trainer.device": (("cuda",), "devices other than GPUs"),
}
"""Any other value of these keys puts a job outside the model; the text names what is outside."""
