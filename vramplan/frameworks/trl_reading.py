"""A TRL config, which is one flat mapping of field names, in vramplan's words."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramplan.core.errors import InputError
from vramplan.core.files import load_yaml
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.settings import DECLARATIONS
from vramplan.core.settings.trainer import ATTENTION_KERNELS, OPTIMIZERS
from vramplan.frameworks import trl_fields
from vramplan.frameworks.base import Reading
from vramplan.frameworks.trl_fields import Fields
from vramplan.frameworks.trl_sharding import read_layout

_KIND_BY_WORD = {"dpo": "dpo", "grpo": "grpo", "sft": "sft", "reward": "rm", "rm": "rm"}
_DPO_LOSSES = {"sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down"}

# Each setting, and TRL's field for it.
_SHARED = {
    "actor_micro_batch": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "dataloader_num_workers": "dataloader_num_workers",
    "bf16": "bf16",
    "fp16": "fp16",
}
_OFFLINE = {"max_length": "max_length", "activation_offload": "activation_offloading"}
_OWN = {
    "sft": _OFFLINE,
    "rm": _OFFLINE,
    "dpo": _OFFLINE
    | {name: name for name in ("precompute_ref_log_probs", "precompute_ref_batch_size")},
    "grpo": {
        "rollout_n": "num_generations",
        "max_response_length": "max_completion_length",
        "free_cache_engine": "vllm_enable_sleep_mode",
        "rollout_tp_size": "vllm_tensor_parallel_size",
        "max_model_len": "vllm_max_model_length",
        "vllm_gpu_memory_utilization": "vllm_gpu_memory_utilization",
        "generation_batch_size": "generation_batch_size",
        "steps_per_generation": "steps_per_generation",
        "use_vllm": "use_vllm",
        "vllm_mode": "vllm_mode",
        "beta": "beta",
    },
}
# A file decides these even by leaving them out, so they are pinned.
_DEFAULTS = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "dataloader_num_workers": 0,
    "precompute_ref_log_probs": False,
    "vllm_enable_sleep_mode": False,
    "vllm_tensor_parallel_size": 1,
    "vllm_gpu_memory_utilization": 0.3,
}
_UNCAPPED = {"max_length": "max_length", "max_completion_length": "max_response_length"}


def read(path: Path | None, overrides: Mapping[str, Any], kind: str | None) -> Reading:
    fields = Fields({**_load(path), **overrides}, path.parent if path else Path())
    notes = []
    if kind is None and (kind := _kind(fields, path)) is None:
        kind = "dpo"
        notes.append(
            "Nothing in this config says which trainer it is for, so it is judged as DPO, which "
            "needs the most memory. Put sft or reward in the file's name if it is for those."
        )
    trl_fields.refuse_unmodelled(fields, kind)
    layout = read_layout(fields)
    own = _settings(fields, kind)
    settings = own | layout.settings
    problems = trl_fields.problems(fields, kind)
    if own["gradient_checkpointing"] and layout.settings.get("gradient_checkpointing"):
        problems.append(
            "FSDP's config turns checkpointing on, and so does the trainer's (by default), which "
            "transformers refuses. Set activation_checkpointing: false in one of them."
        )
    uncapped = {
        name: f"{field} is null, so nothing limits a sequence's length"
        for field, name in _UNCAPPED.items()
        if name in _OWN[kind] and fields.values.get(field, 0) is None
    }
    model = fields.get("model_name_or_path")
    no_model = {} if model else {"model": "model_name_or_path is not set"}
    data = fields.get("dataset_name")
    return Reading(
        framework="trl",
        kind=kind,
        model=str(model) if model else None,
        settings=settings,
        data=str(data) if data else None,
        gpu_count=layout.gpu_count,
        nodes=layout.nodes,
        unresolved=no_model | uncapped | layout.unresolved,
        late_defaults=_full_context if settings.get("use_vllm") else None,
        problems=problems,
        unmodelled=trl_fields.unmodelled(fields) + layout.unmodelled,
        notes=notes + _notes(fields, kind),
    )


def _load(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    loaded = load_yaml(path)
    # accelerate's own config, often kept beside this one, shares these with TRL's.
    telling = trl_fields.every_field() - {"debug", "use_cpu", "fsdp_config", "parallelism_config"}
    if not isinstance(loaded, dict) or telling.isdisjoint(loaded):
        raise InputError(
            f"{path} is no TRL config: that is one flat mapping with keys such as "
            "model_name_or_path and per_device_train_batch_size."
        )
    return {str(key): value for key, value in loaded.items()}


def _kind(fields: Fields, path: Path | None) -> str | None:
    """By a field that only one trainer has; else by the names that the user chose."""
    tables = trl_fields.fields_by_kind()
    votes = {kind: len(own & fields.values.keys()) for kind, own in tables.items()}
    likeliest = [kind for kind, count in votes.items() if count == max(votes.values())]
    if len(likeliest) == 1:
        return likeliest[0]
    if fields.get("lora_task_type") == "SEQ_CLS":
        return "rm"
    if _DPO_LOSSES & set(fields.words("loss_type")):
        return "dpo"
    for name in (path and path.stem, fields.get("output_dir"), fields.get("run_name")):
        words = re.findall("[a-z]+", Path(str(name)).name.lower())
        named = {_KIND_BY_WORD.get(word) for word in words} & set(likeliest)
        if len(named) == 1:
            return named.pop()
    return None if "dpo" in likeliest else likeliest[0]


def _settings(fields: Fields, kind: str) -> dict[str, Any]:
    values = _DEFAULTS | fields.values
    settings: dict[str, Any] = {
        name: DECLARATIONS[name].read(values[field], field)
        for name, field in (_SHARED | _OWN[kind]).items()
        if values.get(field) is not None
    }
    checkpointing = fields.flag("gradient_checkpointing", default=True)
    settings["gradient_checkpointing"] = fields.flag("activation_checkpointing", checkpointing)
    if fields.number("max_steps", -1) > 0:
        settings["total_training_steps"] = fields.get("max_steps")
    if str(fields.get("optim")) in OPTIMIZERS:
        settings["optim"] = fields.get("optim")
    if kind != "grpo" and fields.evaluates:
        settings["per_device_eval_batch_size"] = fields.get("per_device_eval_batch_size", 8)
    if engine_tokens := settings.get("use_vllm") and settings.get("max_model_len"):
        completion = fields.number("max_completion_length", 512)
        settings["max_prompt_length"] = max(1, engine_tokens - completion)
    return settings | _model_settings(fields)


def _model_settings(fields: Fields) -> dict[str, Any]:
    loading = fields.values | fields.mapping("model_init_kwargs").values
    settings: dict[str, Any] = {}
    if "dtype" in loading:
        settings["dtype"] = loading["dtype"] or "auto"
    if loading.get("attn_implementation") in ATTENTION_KERNELS:
        settings["attn_implementation"] = loading["attn_implementation"]
    if fields.flag("load_in_4bit") or fields.flag("load_in_8bit"):
        settings["quantization"] = "nf4" if fields.flag("load_in_4bit") else "int8"
    if not fields.flag("use_peft"):
        return settings
    settings["lora_rank"] = fields.get("lora_r", 16)
    settings["lora_dropout"] = fields.get("lora_dropout", 0.05)
    if targets := fields.words("lora_target_modules"):
        settings["lora_target_modules"] = ["all-linear"] if fields.targets_by_pattern else targets
    return settings


def _full_context(job: Job, hardware: Hardware) -> dict[str, Any]:
    return {"max_model_len": job.shape.max_positions}


def _notes(fields: Fields, kind: str) -> list[str]:
    notes = []
    if "lora_r" in fields.values and not fields.flag("use_peft"):
        notes.append("lora_r has no effect without use_peft: every weight is trained.")
    if "dtype" not in fields.values | fields.mapping("model_init_kwargs").values:
        notes.append("TRL loads the model in float32 unless dtype says otherwise.")
    if kind == "grpo" and not fields.get("vllm_max_model_length"):
        notes.append("TRL has no cap on prompts: give --data or --set max_prompt_length=N.")
    return notes
