"""NeMo RL's config keys, and the defaults of its example configs.

A setting has one key for each back end or engine that knows it. `active_key` picks the one that
NeMo RL reads.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from vramplan.core import Job
from vramplan.core.settings import Key, Value
from vramplan.core.settings.declare import RL

DTENSOR, MEGATRON = "policy.dtensor_cfg", "policy.megatron_cfg"
LORA, PEFT = f"{DTENSOR}.lora_cfg", f"{MEGATRON}.peft"
OPTIMIZER, TORCH_OPTIMIZER = f"{MEGATRON}.optimizer", "policy.optimizer"
FUSED_LOSS = f"{MEGATRON}.use_linear_ce_fusion_loss", f"{MEGATRON}.use_fused_linear_logprobs"
"""To 0.7.0, and after it."""
GENERATION = "policy.generation"
VLLM, VLLM_ARGUMENTS = f"{GENERATION}.vllm_cfg", f"{GENERATION}.vllm_kwargs"
SGLANG, MCORE = f"{GENERATION}.sglang_cfg", f"{GENERATION}.mcore_generation_config"
COLOCATED = f"{GENERATION}.colocated"
BATCHERS = {"packing": "policy.sequence_packing", "dynamic": "policy.dynamic_batching"}
KL_PENALTY = "loss_fn.reference_policy_kl_penalty"
LENGTH = "policy.max_total_sequence_length"
PADDING = "policy.make_sequence_length_divisible_by"
SKIP_BATCH_CHECK = "NRL_IGNORE_TP_ACCURACY_CHECK"
OVERRIDES = "policy.hf_config_overrides"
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

_ENGINE_SECTIONS = {"vllm": (VLLM, VLLM_ARGUMENTS), "sglang": (SGLANG,), "megatron": (MCORE,)}
_always = partial(Key, written="always")
_by_code = partial(Key, written="by_code")
_precision = Key(followers=("policy.precision",), fills_in=True)


class Parts(NamedTuple):
    """The choices that decide which sections of a config count."""

    algorithm: str
    """Its section: the kind of job, or `distillation`."""
    is_megatron: bool
    engine: str

    @classmethod
    def of(cls, job: Job) -> "Parts":
        settings = job.settings
        algorithm = "distillation" if settings.distills else job.kind
        return cls(algorithm, settings.strategy == "megatron", settings.rollout_engine)

    @property
    def backend(self) -> str:
        return MEGATRON if self.is_megatron else DTENSOR

    @property
    def partner(self) -> str | None:
        return {"ppo": "value", "distillation": "teacher"}.get(self.algorithm)

    @property
    def generates(self) -> bool:
        return self.algorithm in (*RL, "distillation")

    def active_key(self, key: Key) -> str | None:
        return next(iter(self.active_keys(key)), None)

    def active_keys(self, key: Key) -> list[str]:
        names = filter(self.uses, key.names)
        return [re.sub(r"^grpo\.", f"{self.algorithm}.", name) for name in names]

    def uses(self, key: str) -> bool:
        """Whether NeMo RL reads the section that the key is in."""
        idle = [".dtensor_cfg.", f"{TORCH_OPTIMIZER}."] if self.is_megatron else [".megatron_cfg."]
        idle += [f"{role}." for role in ("value", "teacher") if role != self.partner]
        idle += [
            f"{section}."
            for engine, sections in _ENGINE_SECTIONS.items()
            for section in sections
            if engine != self.engine
        ]
        idle += [] if self.generates else [f"{GENERATION}."]
        return not any(part in key for part in idle)


def _both(dtensor: str, megatron: str | None = None, *roles: str) -> list[str]:
    """A key of both back ends, of the policy or of those roles."""
    return [
        f"{role}.{backend}_cfg.{name}"
        for role in roles or ["policy"]
        for backend, name in (("dtensor", dtensor), ("megatron", megatron or dtensor))
        if name
    ]


_SIZES = {
    "tp": ("tensor_parallel_size", "tensor_model_parallel_size"),
    "cp": ("context_parallel_size", "context_parallel_size"),
    "ep": ("expert_parallel_size", "expert_model_parallel_size"),
    "pp": ("", "pipeline_model_parallel_size"),
}
LAYOUT_KEYS = {
    **{
        f"train_{size}_size": Key(*_both(*names), followers=(PADDING,))
        for size, names in _SIZES.items()
    },
    "tp_sequence_parallel": Key(*_both("sequence_parallel"), followers=(PADDING,)),
    "train_etp_size": Key(f"{MEGATRON}.expert_tensor_parallel_size"),
    "first_stage_layers": Key(f"{MEGATRON}.num_layers_in_first_pipeline_stage"),
    "last_stage_layers": Key(f"{MEGATRON}.num_layers_in_last_pipeline_stage"),
    "fsdp_replicas": Key(f"{DTENSOR}.dp_replicate_size", followers=(f"{DTENSOR}._v2",)),
}
PARTNER_KEYS = {
    f"partner_{size}_size": Key(*_both(*names, "value", "teacher"))
    for size, names in _SIZES.items()
}
_MEGATRON_KEYS = {
    "distributed_optimizer": Key(f"{OPTIMIZER}.use_distributed_optimizer"),
    "precision_aware_optimizer": Key(f"{OPTIMIZER}.use_precision_aware_optimizer"),
    "fp32_gradients": Key(f"{MEGATRON}.distributed_data_parallel_config.grad_reduce_in_fp32"),
    "optimizer_cpu_fraction": _by_code(
        f"{OPTIMIZER}.optimizer_offload_fraction", followers=(f"{OPTIMIZER}.optimizer_cpu_offload",)
    ),
    "recompute_modules": _by_code(
        f"{MEGATRON}.recompute_modules", followers=(f"{MEGATRON}.recompute_granularity",)
    ),
    "defer_fp32_logits": Key(f"{MEGATRON}.defer_fp32_logits"),
    "fp8_training": Key(f"{MEGATRON}.fp8_cfg.enabled"),
    "loss_head": Key(
        *FUSED_LOSS, default=False, values={"full_logits": False, "fused_linear": True}
    ),
}


def _budget(name: str) -> Key:
    return _by_code(*(f"{section}.{name}" for section in BATCHERS.values()))


_KEYS = {
    "actor_micro_batch": _always("policy.train_micro_batch_size"),
    "strategy": Key(followers=(f"{DTENSOR}.enabled", f"{MEGATRON}.enabled")),
    "configured_sharding": Key(),
    "gradient_checkpointing": _always(*_both("activation_checkpointing"), default=False),
    "parameter_offload": _always(f"{DTENSOR}.cpu_offload", default=False),
    "lora_rank": _by_code(
        f"{LORA}.dim",
        f"{PEFT}.dim",
        followers=(f"{LORA}.enabled", f"{PEFT}.enabled", f"{DTENSOR}._v2", *LORA_OF_EXAMPLES),
    ),
    "lora_dropout": _by_code(f"{LORA}.dropout", f"{PEFT}.dropout"),
    "lora_target_modules": Key(followers=(f"{LORA}.target_modules", f"{LORA}.match_all_linear")),
    "foreach_optimizer": Key(f"{TORCH_OPTIMIZER}.kwargs.foreach", default=True),
    "dataloader_num_workers": Key("data.num_workers"),
    "bf16": _precision,
    "fp16": _precision,
    "sequence_parallel_size": Key(),
    "max_length": _always(LENGTH),
    "token_batching": Key(followers=tuple(f"{each}.enabled" for each in BATCHERS.values())),
    "train_mb_tokens": _budget("train_mb_tokens"),
    "logprob_chunk_size": Key("policy.logprob_chunk_size"),
    **LAYOUT_KEYS,
}
_RL_KEYS = {
    "train_batch_size": _always("grpo.num_prompts_per_step"),
    "rollout_n": _always("grpo.num_generations_per_prompt"),
    "completions_per_step": _always("policy.train_global_batch_size"),
    "rollout_logprob_micro_batch": _always("policy.logprob_batch_size"),
    "logprob_mb_tokens": _budget("logprob_mb_tokens"),
    "max_model_len": _always(LENGTH),
    "max_prompt_length": Key(followers=(LENGTH,)),
    "max_response_length": _always(f"{GENERATION}.max_new_tokens"),
    "max_positions": Key(f"{OVERRIDES}.max_position_embeddings"),
    "use_kl_reference": Key(followers=(KL_PENALTY,)),
    "rollout_engine": Key(f"{GENERATION}.backend"),
    "rollout_gpus": Key(
        followers=tuple(
            f"{COLOCATED}.{name}"
            for name in ("enabled", "resources.gpus_per_node", "resources.num_nodes")
        )
    ),
    "vllm_gpu_memory_utilization": _always(
        f"{VLLM}.gpu_memory_utilization", f"{SGLANG}.mem_fraction_static"
    ),
    "rollout_tp_size": _always(
        f"{VLLM}.tensor_parallel_size", f"{SGLANG}.tp_size", f"{MCORE}.tensor_model_parallel_size"
    ),
    "rollout_ep_size": Key(
        f"{VLLM}.expert_parallel_size", f"{SGLANG}.ep_size", f"{MCORE}.expert_model_parallel_size"
    ),
    "rollout_fp8": _by_code(f"{VLLM}.precision"),
    "kv_cache_dtype": Key(f"{VLLM}.kv_cache_dtype"),
    "kv_pool_gib": _by_code(f"{VLLM_ARGUMENTS}.kv_cache_memory_bytes", f"{MCORE}.buffer_size_gb"),
    "enforce_eager": Key(f"{VLLM}.enforce_eager", f"{SGLANG}.disable_cuda_graph"),
    "max_num_seqs": _always(f"{VLLM_ARGUMENTS}.max_num_seqs", f"{SGLANG}.max_running_requests"),
    "max_num_batched_tokens": _always(
        f"{VLLM_ARGUMENTS}.max_num_batched_tokens",
        f"{SGLANG}.chunked_prefill_size",
        f"{MCORE}.max_tokens",
    ),
    "distills": Key(),
    "allows_batch_variance": Key(),
    "teacher_model": _by_code("teacher.model_name"),
    "ref_logprob_micro_batch": _always("teacher.logprob_batch_size"),
    "critic_model": _by_code("value.model_name"),
    "critic_micro_batch": _always("value.train_micro_batch_size"),
    "critic_gradient_checkpointing": _always(*_both("activation_checkpointing", None, "value")),
    **PARTNER_KEYS,
}


def keys(kind: str) -> dict[str, Key]:
    """There is none for `dtype`: DTensor always loads in fp32, and Megatron in 16 bits."""
    steps = {"total_training_steps": Key(f"{kind}.max_num_steps")}
    common = _KEYS | ({} if kind == "rm" else _MEGATRON_KEYS) | steps
    if kind in RL:
        own = {name: _RL_KEYS[name] for name in ("train_batch_size", "rollout_n")}
        for name, key in own.items():
            own[name] = _always(key.names[0].replace("grpo", kind))
        # First, so that `tensor_parallel_size` alone is the engine's.
        return _RL_KEYS | own | common
    # The examples' validation batch must split over the GPUs as well.
    batch = _always("policy.train_global_batch_size", followers=(f"{kind}.val_global_batch_size",))
    validation = Key(f"{kind}.val_micro_batch_size")
    return common | {"train_batch_size": batch, "per_device_eval_batch_size": validation}


def defaults(kind: str) -> dict[str, Value]:
    return {
        "dtype": "float32",
        "strategy": "fsdp2",
        "gradient_checkpointing": False,
        "actor_micro_batch": 4 if kind in RL else 2 if kind == "dpo" else 1,
        "train_batch_size": 32 if kind in RL else 128,
        "max_length": 8192 if kind == "rm" else 1024,
        "lora_dropout": 0.0,
        "rollout_n": 16,
        "vllm_gpu_memory_utilization": 0.6,
        "token_batching": "packing" if kind in RL else "none",
        "foreach_optimizer": kind == "grpo",
        "train_etp_size": 1,
        "precision_aware_optimizer": True,
        "fp32_gradients": False,
    }


def implied(given: Mapping[str, Value]) -> dict[str, Value]:
    has_budget = given.keys() & {"train_mb_tokens", "logprob_mb_tokens"}
    return {"token_batching": "packing"} if has_budget and "token_batching" not in given else {}
