"""A trainer's arguments, model and data as plain values, which can be sent to another process."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import multiprocessing
import os
import sys
from collections.abc import Collection, Mapping
from enum import Enum
from importlib import metadata
from typing import Any

from . import lengths

_MODEL_INPUTS = ("input_ids", "attention_mask", "labels")
_SIGNS_OF_THE_USUAL = {
    "get_train_dataloader": {
        *("get_train_dataloader", "per_device_train_batch_size"),
        *("train_batch_size", "_train_batch_size"),
    },
    "compute_loss": {"compute_loss"},
}


def describe(
    given: Mapping[str, Any], packages: Collection[str], trainer_class: type | None = None
) -> dict[str, Any]:
    """`given` has a trainer's arguments by name: `args`, `model`, and any of the others.

    `packages` are the framework's: their classes are named, and their versions given.
    """
    args, dataset = given["args"], given.get("train_dataset")
    classes = [_library_class(each, packages) for each in (trainer_class, type(args)) if each]
    has_rows = dataset is not None and not lengths.is_stream(dataset)
    rewards = given.get("reward_funcs")
    description = {
        "classes": classes,
        "fields": _fields(args),
        "model": _model(given),
        "rows": len(given["train_dataset"]) if has_rows else None,
        "is_stream": args.max_steps > 0 if dataset is None else not has_rows,
        "lengths": None if dataset is None else _lengths(given, classes),
        "reward_models": [
            _name(each)
            for each in (rewards if isinstance(rewards, list) else [rewards])
            if isinstance(each, str) or hasattr(each, "parameters")
        ],
        "own_parts": _own_parts(given, packages, trainer_class),
        "forks": multiprocessing.get_all_start_methods()[0] == "fork",
        "device": args.device.type,
        "processes": args.world_size,
        "local_processes": int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size)),
        "gpus_in_process": args.n_gpu,
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "launcher": _launcher(args),
        "versions": {name: _version(name) for name in packages},
    }
    plain: dict[str, Any] = json.loads(json.dumps(description, default=_plain))
    return plain


def _fields(args: Any) -> Any:
    """Of a copy, since `to_dict` rewrites the mappings inside its own object."""
    own = copy.copy(args)
    vars(own).update({n: copy.deepcopy(v) for n, v in vars(args).items() if isinstance(v, dict)})
    return own.to_dict()


def _library_class(kind: type, packages: Collection[str]) -> str:
    own = (each for each in kind.__mro__ if each.__module__.partition(".")[0] in packages)
    return next(own).__name__


def _own_parts(given: Mapping[str, Any], packages: Collection[str], kind: type | None) -> list[str]:
    """The loader or the loss, where the script has its own that never calls the library's."""
    parts = ["compute_loss_func"] if given.get("compute_loss_func") else []
    for name, signs in _SIGNS_OF_THE_USUAL.items():
        method = inspect.unwrap(getattr(kind, name, len))
        is_own = method.__module__.partition(".")[0] not in (*packages, "builtins")
        if is_own and signs.isdisjoint(getattr(getattr(method, "__code__", None), "co_names", ())):
            parts.append(name)
    return parts


def _model(given: Mapping[str, Any]) -> dict[str, Any]:
    model, adapter = given["model"], given.get("peft_config")
    if isinstance(model, (str, os.PathLike)):
        return {
            "name": os.fspath(model),
            "adapter": adapter,
            "quantization": given.get("quantization_config"),
        }
    config = getattr(model, "config", None)
    if not hasattr(config, "to_json_string"):
        return {"name": None, "class": type(model).__name__}
    if adapters := getattr(model, "peft_config", None):
        adapter = adapter or next(iter(adapters.values()))
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = list(model.parameters())
    placed = getattr(model, "hf_device_map", None) or {}
    return {
        "name": _name(model),
        "class": type(base).__name__,
        "config": json.loads(model.config.to_json_string(use_diff=False)),
        "dtype": base.get_input_embeddings().weight.dtype,
        "attention": model.config._attn_implementation,
        "quantization": getattr(config, "quantization_config", None),
        "adapter": adapter,
        "checkpoints": any(
            vars(module).get(name) is True
            for module in model.modules()
            for name in ("activation_checkpointing", "gradient_checkpointing")
        ),
        "has_frozen": not all(each.requires_grad for each in parameters),
        "devices": sorted(set(map(str, placed.values()))),
        "bytes_on_gpu": sum(each.nbytes for each in parameters if each.device.type == "cuda"),
    }


def _name(model: Any) -> str:
    if isinstance(model, (str, os.PathLike)):
        return str(model)
    return getattr(getattr(model, "config", None), "name_or_path", "")


def _lengths(given: Mapping[str, Any], classes: list[str]) -> dict[str, Any]:
    """A survey of the data, or why there is none. The script's own code may fail in any way."""
    args, collator = given["args"], given.get("data_collator")
    field = getattr(args, "dataset_text_field", "text")
    format_row = given.get("formatting_func")

    @functools.cache
    def tokenizer() -> Any:
        own = given.get("processing_class") or given.get("tokenizer")
        if own is None:
            from transformers import AutoTokenizer

            own = AutoTokenizer.from_pretrained(_name(given["model"]), trust_remote_code=False)
        own = getattr(own, "tokenizer", own)
        if len(own) <= len(own.all_special_tokens) + 1:
            raise ValueError("the model has no tokenizer files")
        return own

    def measure(row: Any) -> list[int]:
        if collator and classes[0] in ("Trainer", "Seq2SeqTrainer"):
            return [_collated_tokens(collator, row)]
        row = {field: format_row(row)} if format_row and "input_ids" not in row else row
        return lengths.row_tokens(row, tokenizer, field, hasattr(args, "num_generations"))

    try:
        return lengths.survey(given["train_dataset"], measure)
    except Exception as error:
        return {"failure": f"{type(error).__name__}: {error!s:.200}"}


def _collated_tokens(collator: Any, row: Any) -> int:
    """The collator may pad, or tokenise. The Trainer drops the columns that the model lacks."""
    if isinstance(row, Mapping) and "input_ids" in row:
        with contextlib.suppress(Exception):
            inputs = {name: row[name] for name in _MODEL_INPUTS if name in row}
            return int(collator([inputs])["input_ids"].shape[-1])
        return len(row["input_ids"])
    return int(collator([row])["input_ids"].shape[-1])


def _launcher(args: Any) -> dict[str, Any]:
    """The sharding that `accelerate launch` sets up, by the trainer's fields."""
    if getattr(args, "deepspeed_plugin", None) and not args.deepspeed:
        return {"deepspeed": args.deepspeed_plugin.deepspeed_config}
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and not args.fsdp:
        config = {name.lower(): v for name, v in os.environ.items() if name.startswith("FSDP_")}
        return {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": 1, **config}}
    return {}


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return getattr(sys.modules.get(package), "__version__", None) or metadata.version(package)
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    return value.to_dict() if hasattr(value, "to_dict") else str(value).removeprefix("torch.")
