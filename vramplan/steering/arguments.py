"""Changing `TrainingArguments` that are already made, with all that they derived from a field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_MICRO_BATCH = "per_device_train_batch_size"
# transformers 5.23 renamed it. Its trainer reads the one name, and TRL's the other.
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def apply(args: Any, fields: Mapping[str, Any]) -> None:
    """Set those of the fields that it has. `__post_init__` cannot be run twice: GRPO's refuses."""
    micro_batch, passes = getattr(args, _MICRO_BATCH), args.gradient_accumulation_steps
    for name, value in _own(args, fields).items():
        setattr(args, name, value)
    if micro_batch == getattr(args, _MICRO_BATCH) and passes == args.gradient_accumulation_steps:
        return
    if generated := getattr(args, "steps_per_generation", None):
        args.steps_per_generation = generated * micro_batch // getattr(args, _MICRO_BATCH)
    if args.deepspeed:  # Its `auto` values were filled in from the old batch.
        args.hf_deepspeed_config = type(args.hf_deepspeed_config)(args.deepspeed)
        args.hf_deepspeed_config.trainer_config_process(args)
        args.deepspeed_plugin = type(args.deepspeed_plugin)(hf_ds_config=args.hf_deepspeed_config)


def differences(args: Any, fields: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {getattr(args, name)}, not {value}"
        for name, value in _own(args, fields).items()
        if getattr(args, name) != value
    ]


def _own(args: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    both = {
        alias: value
        for name, value in fields.items()
        for alias in (_CHECKPOINTING if name in _CHECKPOINTING else [name])
    }
    return {name: value for name, value in both.items() if hasattr(args, name)}
