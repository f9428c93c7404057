"""LLaMA-Factory's fields, and the defaults of 0.9.5."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from vramplan.core.settings import Key, Value
from vramplan.frameworks.llama_factory import history
from vramplan.frameworks.trainer.defaults import default_optimizer

LORA_RANK = 8
ATTENTION: dict[Value, str] = {
    "sdpa": "sdpa",
    "eager": "disabled",
    "flash_attention_2": "fa2",
    "flash_attention_3": "fa3",
}

_always = partial(Key, written="always")
_by_code = partial(Key, written="by_code")
_SAME_NAME = ("optim", "trust_remote_code", "per_device_eval_batch_size", "packing")
_KEYS = {
    "actor_micro_batch": _always("per_device_train_batch_size", default=8),
    "gradient_accumulation_steps": _always("gradient_accumulation_steps", default=1),
    "max_length": _always("cutoff_len"),
    # Its own switch has the opposite sense, so `--set` must not take it for another name of ours.
    "gradient_checkpointing": Key(
        followers=("disable_gradient_checkpointing", "gradient_checkpointing")
    ),
    **{name: Key(name) for name in (*_SAME_NAME, "pure_bf16", "ref_model")},
    "pref_loss": Key("pref_loss", default="sigmoid"),
    "attn_implementation": Key("flash_attn", values=ATTENTION),
    "use_liger_kernel": Key("enable_liger_kernel", "use_liger_kernel", since="0.9"),
    "activation_offload": Key("use_unsloth_gc", since="0.9"),
    "bf16": Key("bf16", default=False),
    "fp16": Key("fp16"),
    "total_training_steps": Key("max_steps"),
    "dataloader_num_workers": Key("dataloader_num_workers", default=0),
    "lora_rank": _by_code("lora_rank", followers=("finetuning_type",)),
    "lora_target_modules": _by_code("lora_target"),
    "lora_modules_to_save": _by_code("additional_target"),
    "lora_dropout": Key("lora_dropout"),
    "freeze_trainable_layers": _by_code("freeze_trainable_layers", followers=("finetuning_type",)),
    "quantization": Key("quantization_bit", values={"nf4": 4, "int8": 8}),
    "double_quant": Key("double_quantization"),
    # The batch is micro-batch x accumulation x GPUs, and the sharding is a config of its own.
    **dict.fromkeys(("train_batch_size", "sync_each_batch", "configured_sharding"), Key()),
    **dict.fromkeys(("strategy", "parameter_offload", "optimizer_offload"), Key()),
    **dict.fromkeys(history.LIBRARIES, Key()),
    **dict.fromkeys(("v1_trainer", "v1_init"), Key(fills_in=True)),
}


def keys(kind: str) -> dict[str, Key]:
    return _KEYS


def defaults(kind: str) -> dict[str, Value]:
    return {
        "actor_micro_batch": _KEYS["actor_micro_batch"].default,
        "max_length": 2048,
        "strategy": "ddp",
        "train_batch_size": None,
        "lora_dropout": 0.0,
        "double_quant": True,
    }


def implied(given: Mapping[str, Any]) -> dict[str, Value]:
    """The libraries that its release runs on, and their default optimizer."""
    libraries = history.libraries(given)
    return {**libraries, **default_optimizer({**given, **libraries})}
