"""The second trainer, which `USE_V1=1` starts: its own keys, in those of the first."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vramplan.core import CannotJudgeError, Hardware, Job, spelling
from vramplan.frameworks.llama_factory.settings import ATTENTION
from vramplan.frameworks.trainer import batch, recipe, write_sharding
from vramplan.frameworks.trainer.fields import Fields

DECIDING = {
    "model": "model",
    "micro_batch_size": "actor_micro_batch",
    "global_batch_size": "train_batch_size",
    "enable_activation_checkpointing": "gradient_checkpointing",
    "peft_config": "lora_rank",
    "quant_config": "quantization",
    "dist_config": "strategy",
    "init_config": "v1_init",
}
"""Keys, each with what is open while its value is not known."""
_READ = {
    *(*DECIDING, "kernel_config", "optim_config", "model_class", "flash_attn"),
    *("cp_size", "mp_replicate_size", "mp_shard_size", "dp_size"),
}
# A pass of any batching strategy holds at most `micro_batch_size` x `cutoff_len` tokens.
_IDLE = {
    *("train_dataset", "eval_dataset", "custom_chat_template", "sample_backend", "cp_mode"),
    *("batching_strategy", "batching_workers", "dist_timeout", "lr_scheduler_config"),
    *("save_epochs", "save_ckpt_as_hf"),
}
_ADAPTER_KEYS = {
    "r": "lora_rank",
    "target_modules": "lora_target",
    "modules_to_save": "additional_target",
    **{key: key for key in ("lora_dropout", "use_dora", "adapter_name_or_path", "export_dir")},
    **{f"freeze_{key}": f"freeze_{key}" for key in ("trainable_layers", "trainable_modules")},
    "freeze_extra_modules": "freeze_extra_modules",
}
_LORA_DROPOUT = 0.05
_WITHOUT_A_KEY = (
    *("optim", "packing", "use_liger_kernel", "activation_offload", "fp16", "pure_bf16"),
    *("per_device_eval_batch_size", "ref_model"),
)


def kind_of(fields: Fields, name: str) -> str:
    """The command chooses the trainer, so a YAML alone is known by its keys and its names."""
    words = re.findall("[a-z]+", f"{name} {fields.get('train_dataset')}".lower())
    if fields.get("model_class") == "cls":
        return "rm"
    return "dpo" if "dpo" in words or any(k.startswith("pref_") for k in fields.values) else "sft"


def in_first_keys(fields: Fields, kind: str) -> Fields:
    _refuse_unmodelled(fields, kind)
    values = {key: value for key, value in fields.values.items() if key not in _READ | _IDLE}
    values |= {
        "model_name_or_path": fields.get("model"),
        "stage": kind,
        "do_train": not fields.mapping("peft_config").get("export_dir"),
        "bf16": fields.flag("bf16", True),
        "per_device_train_batch_size": fields.get("micro_batch_size", 1),
        "disable_gradient_checkpointing": not fields.flag("enable_activation_checkpointing", True),
        "flash_attn": ATTENTION.get(str(fields.get("flash_attn")), fields.get("flash_attn")),
        "use_muon": fields.mapping("optim_config").get("name") == "muon",
    }
    return replace(fields, values=values | _trained(fields) | _sharding(fields))


def own_settings(fields: Fields) -> dict[str, Any]:
    found = {
        "v1_trainer": True,
        "train_batch_size": fields.count("global_batch_size"),
        "v1_init": fields.mapping("init_config").get("name"),
    }
    return {name: value for name, value in found.items() if value}


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    settings, stored = job.settings, recipe.quantization(job)
    written = {
        "model": job.model,
        "micro_batch_size": settings.actor_micro_batch,
        "global_batch_size": batch.step_examples(job, hardware),
        "cutoff_len": settings.max_length,
        "enable_activation_checkpointing": settings.gradient_checkpointing,
        "bf16": recipe.mixed_precision(job, hardware) == "bf16",
        "peft_config": _peft_config(job),
    }
    own = {"attn_implementation": "flash_attn", "total_training_steps": "max_steps"}
    own |= {name: name for name in ("pref_loss", "trust_remote_code")}
    written |= {key: job.given[name] for name, key in own.items() if name in job.given}
    if "v1_init" in job.given:
        written["init_config"] = {"name": settings.v1_init}
    if stored != job.shape.quantization and stored in ("nf4", "int8"):
        bits = {"quantization_bit": 4 if stored == "nf4" else 8}
        written["quant_config"] = {
            "name": "bnb",
            "double_quantization": settings.double_quant,
        } | bits
    if settings.strategy == "fsdp2":
        written["dist_config"] = {"name": "fsdp2", "offload_params": settings.parameter_offload}
    return written | ({"dist_config": None} if settings.strategy == "ddp" else {})


def problems(job: Job) -> Iterator[str]:
    settings, usual = job.settings, spelling.defaults(job.kind, job.framework)
    given = (name for name in _WITHOUT_A_KEY if name in job.given)
    if lacking := [name for name in given if job.given[name] and job.given[name] != usual[name]]:
        yield f"LLaMA-Factory's v1 trainer has no key for {', '.join(lacking)}."
    if settings.strategy not in ("ddp", "fsdp2") and not write_sharding.is_configured(job):
        yield "The v1 trainer takes FSDP2, or a DeepSpeed file of your own. Set strategy=fsdp2."
    if settings.v1_init == "init_on_meta" and settings.lora_rank:
        yield "The v1 trainer refuses init_on_meta with an adapter. Set v1_init=init_on_rank0."


def as_run(job: Job, hardware: Hardware) -> Job:
    """In the first trainer's terms. Only sharding mixes precisions, and one GPU is not sharded."""
    if not job.settings.v1_trainer:
        return job
    if hardware.gpu_count == 1 and job.settings.strategy == "fsdp2":
        job = job.replace(strategy="ddp", parameter_offload=False)
    strategy = job.settings.strategy
    job = job.replace(**{"ddp": {"bf16": False}, "fsdp2": {}}.get(strategy, {"bf16": True}))
    # It wraps as accelerate 1.13 does: the head stays gathered, and frozen weights as they are.
    return job.replace(optim="adamw_torch", accelerate_version="1.13", sync_each_batch=True)


def _refuse_unmodelled(fields: Fields, kind: str) -> None:
    sharding = fields.mapping("dist_config")
    sizes = ("cp_size", "ep_size", "mp_replicate_size")
    if split := [key for key in sizes if sharding.number(key, fields.number(key, 1)) > 1]:
        raise CannotJudgeError(f"{split[0]} above 1 is not modelled for LLaMA-Factory.")
    if (name := sharding.get("name", "fsdp2")) not in ("fsdp2", "deepspeed"):
        raise CannotJudgeError(f"LLaMA-Factory is not modelled with {name}.")
    if kind == "rm":
        raise CannotJudgeError("The reward stage of LLaMA-Factory's v1 trainer is not modelled.")


def _trained(fields: Fields) -> dict[str, Any]:
    adapter, storage = fields.mapping("peft_config"), fields.mapping("quant_config")
    values = {"finetuning_type": adapter.get("name", "full")}
    if values["finetuning_type"] == "lora":
        values["lora_dropout"] = _LORA_DROPOUT
    values |= {
        new: adapter.get(old) for old, new in _ADAPTER_KEYS.items() if adapter.get(old) is not None
    }
    bits = storage.get("quantization_bit", 4 if storage.get("name") == "bnb" else None)
    return values | {
        "quantization_bit": bits,
        "double_quantization": storage.get("double_quantization"),
    }


def _sharding(fields: Fields) -> dict[str, Any]:
    sharding = fields.mapping("dist_config")
    if sharding.get("name") == "deepspeed":
        return {"deepspeed": sharding.get("config_file", "no config_file")}
    if not sharding.get("name"):
        return {}
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": sharding.values | {"version": 2}}


def _peft_config(job: Job) -> dict[str, Any] | None:
    settings = job.settings
    if layers := settings.freeze_trainable_layers:
        return {"name": "freeze", "freeze_trainable_layers": layers}
    if not settings.lora_rank:
        return None
    targets = settings.lora_target_modules or ("all-linear",)
    saved = settings.lora_modules_to_save
    return {
        "name": "lora",
        "r": settings.lora_rank,
        "lora_dropout": settings.lora_dropout,
        "target_modules": "all" if "all-linear" in targets else list(targets),
        **({"modules_to_save": list(saved)} if saved else {}),
    }
