"""A job as LLaMA-Factory's flat YAML, or as the overrides that follow one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from vramplan.core import Hardware, InputError, Job
from vramplan.frameworks.llama_factory import history, v1
from vramplan.frameworks.trainer import batch, recipe, write_sharding
from vramplan.launch import keys

MODEL_KEYS = ("model_name_or_path", "model")

_PLAIN_TEXT = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)[a-z_/][\w/.,@+-]*", re.I)


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    """It lacks the data, the output and the stage, since `sft` also stands for pretraining."""
    settings = job.settings
    if settings.v1_trainer:
        return v1.config(job, hardware)
    derived: dict[str, Any] = {
        "gradient_accumulation_steps": batch.accumulation_steps(job, hardware),
        **({} if settings.lora_rank else {"lora_dropout": None}),
    }
    written = {
        "model_name_or_path": job.model,
        **_trained(job),
        **keys.written(job, derived),
        "disable_gradient_checkpointing": not settings.gradient_checkpointing,
    }
    if not settings.gradient_checkpointing:
        written["gradient_checkpointing"] = False  # transformers' switch would turn it on again.
    if precision := recipe.mixed_precision(job, hardware):
        written |= {"bf16": True} if precision == "bf16" else {"bf16": False, "fp16": True}
    if hardware.is_cpu:
        written["use_cpu"] = True
    return written | write_sharding.sharding(job, write_sharding.fsdp_words(job))


def arguments(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_spell(key, value)}" for key, value in values.items()]


def launch_text(job: Job, hardware: Hardware) -> str:
    comment = f"# {job.kind}.yaml is your own: the data, output_dir, learning_rate...\n"
    if history.release_of(job) < history.TAKES_OVERRIDES_SINCE:
        comment += "# This release takes no overrides: move them into the YAML.\n"
    variables = []
    if hardware.gpu_count > 1 or job.settings.strategy != "ddp":
        variables = ["FORCE_TORCHRUN=1", f"NPROC_PER_NODE={hardware.gpus_per_node}"]
    elif not hardware.is_cpu:
        comment += "# It starts a process on each GPU that CUDA_VISIBLE_DEVICES leaves.\n"
    if hardware.nodes > 1:
        variables.append(f"NNODES={hardware.nodes}")
        comment += "# On each node; add NODE_RANK, MASTER_ADDR and MASTER_PORT.\n"
    if job.settings.v1_trainer:
        head = ["USE_V1=1", *variables, "llamafactory-cli", job.kind, f"{job.kind}.yaml"]
        return comment + keys.shell_text(head, arguments(config(job, hardware)))
    head = [*variables, "llamafactory-cli", "train", f"{job.kind}.yaml"]
    values = {"stage": job.kind, "do_train": True, **config(job, hardware)}
    return comment + keys.shell_text(head, arguments(values))


def _trained(job: Job) -> dict[str, Any]:
    settings = job.settings
    if layers := settings.freeze_trainable_layers:
        return {"finetuning_type": "freeze", "freeze_trainable_layers": layers}
    if not settings.lora_rank:
        return {"finetuning_type": "full"}
    targets = settings.lora_target_modules or ("all-linear",)
    written = {
        "finetuning_type": "lora",
        "lora_rank": settings.lora_rank,
        "lora_target": "all" if "all-linear" in targets else ",".join(targets),
    }
    saved = settings.lora_modules_to_save
    return written | ({"additional_target": ",".join(saved)} if saved else {})


def _spell(key: str, value: Any) -> str:
    """As YAML, and without a blank, at which the launcher splits what it hands to torchrun."""
    if isinstance(value, str) and _PLAIN_TEXT.fullmatch(value):
        return value
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    if "${" in text:
        raise InputError(f"LLaMA-Factory would read {key} {value!r} as an interpolation.")
    return text.replace(" ", r"\x20")
