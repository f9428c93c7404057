"""TRL's fields, their older names, and the defaults of 1.20."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from vramplan.core.settings import Key, Value
from vramplan.core.versions import installed, release
from vramplan.frameworks.trainer.defaults import default_optimizer
from vramplan.frameworks.trl import history

COMMANDS = {"dpo": "dpo", "rm": "reward", "sft": "sft", "grpo": "grpo"}
PEFT_RANK = 16
NEW_FIELDS_TRANSFORMERS = "5.23.0"
"""It renamed `gradient_checkpointing`, and made `fsdp` a switch."""

_always = partial(Key, written="always")
_by_code = partial(Key, written="by_code")
_SAME_NAME = (
    *("optim", "attn_implementation", "trust_remote_code", "per_device_eval_batch_size"),
    *("use_vllm", "beta", "num_iterations"),
)
_ADAPTER = ("use_peft", "lora_task_type", "lora_target_modules", "lora_dropout")
_KEYS = {
    "actor_micro_batch": _always("per_device_train_batch_size", default=8),
    "gradient_accumulation_steps": _always("gradient_accumulation_steps", default=1),
    "gradient_checkpointing": _by_code("activation_checkpointing", "gradient_checkpointing"),
    **{name: Key(name) for name in _SAME_NAME},
    "dtype": Key("dtype", "torch_dtype", followers=("model_init_kwargs",)),
    "max_length": Key("max_length", "max_seq_length"),
    "precompute_ref_batch_size": Key("precompute_ref_batch_size", since="0.13"),
    "vllm_mode": Key("vllm_mode", since="0.18"),
    "double_quant": Key("use_bnb_nested_quant"),
    "use_liger_kernel": Key("use_liger_kernel", "use_liger"),
    "packing": Key("packing"),
    "pad_to_multiple_of": Key("pad_to_multiple_of"),
    "loss_head": Key(in_program=True),
    "bf16": Key("bf16", fills_in=True),
    "fp16": Key("fp16", fills_in=True),
    "total_training_steps": Key("max_steps"),
    "dataloader_num_workers": Key("dataloader_num_workers", default=0),
    "precompute_ref_log_probs": _always("precompute_ref_log_probs", default=False),
    "lora_rank": Key("lora_r", written="by_code", followers=_ADAPTER),
    "use_peft": Key("use_peft", written="by_code", followers=_ADAPTER),
    **{
        name: _by_code(name)
        for name in ("lora_target_modules", "lora_dropout", "load_in_4bit", "load_in_8bit")
    },
    "quantization": Key(
        values={"nf4": "nf4", "int8": "int8"}, followers=("load_in_4bit", "load_in_8bit")
    ),
    # The batch is micro-batch x accumulation x GPUs, and the sharding is a config of its own.
    **dict.fromkeys(("train_batch_size", "completions_per_step", "ref_logps_given"), Key()),
    **dict.fromkeys(("strategy", "parameter_offload", "optimizer_offload"), Key()),
    **dict.fromkeys(("sync_each_batch", "configured_sharding", "sequence_parallel_size"), Key()),
    "rollout_n": Key("num_generations"),
    "max_response_length": Key("max_completion_length"),
    "use_kl_reference": Key(followers=("beta",)),
    "generation_batch_size": Key("generation_batch_size", written="always", fills_in=True),
    "steps_per_generation": Key("steps_per_generation", fills_in=True),
    "vllm_gpu_memory_utilization": _always("vllm_gpu_memory_utilization", default=0.3),
    "free_cache_engine": _always("vllm_enable_sleep_mode", default=False, since="0.23"),
    "rollout_tp_size": _always("vllm_tensor_parallel_size", default=1),
    "max_model_len": _always("vllm_max_model_length", since="0.26"),
}
_OFFLOADS_ACTIVATIONS_SINCE = {"sft": "0.18", "rm": "0.24", "dpo": "0.29"}
BATCHED_TOKENS = 4096
"""The most that TRL lets a colocated vLLM take in one pass."""


def keys(kind: str) -> dict[str, Key]:
    since = _OFFLOADS_ACTIVATIONS_SINCE.get(kind)
    return _KEYS | {"activation_offload": Key("activation_offloading", since=since)}


def defaults(kind: str) -> dict[str, Value]:
    own = ("actor_micro_batch", "free_cache_engine", "vllm_gpu_memory_utilization")
    return {name: _KEYS[name].default for name in own} | {
        "dtype": "float32",
        "strategy": "ddp",
        "train_batch_size": None,
        "lora_target_modules": ("q_proj", "v_proj"),
        "rollout_n": 8,
        "use_kl_reference": False,
        "max_num_batched_tokens": BATCHED_TOKENS,
    }


def implied(given: Mapping[str, Any]) -> dict[str, Value]:
    """Our settings as TRL's own fields of the same meaning have them: those fields win.

    Also the optimizer and the place of vLLM, in the releases that had other defaults.
    """
    follows: dict[str, Value] = {}
    if "use_peft" in given:
        follows["lora_rank"] = (given.get("lora_rank") or PEFT_RANK) if given["use_peft"] else 0
    if given.get("load_in_4bit") or given.get("load_in_8bit"):
        follows["quantization"] = "nf4" if given.get("load_in_4bit") else "int8"
    if "beta" in given:
        follows["use_kl_reference"] = given["beta"] > 0
    if given.get("use_vllm") and "vllm_mode" not in given:
        trl = release(given.get("trl_version") or installed("trl") or history.KNOWN)
        follows |= {"vllm_mode": "server"} if trl < (1, 0) else {}
    return follows | default_optimizer(given)
