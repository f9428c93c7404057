"""TRL 1.20: a job as its flat YAML or as flags of `trl dpo`, `reward`, `sft` and `grpo`."""

import json
from collections.abc import Mapping
from typing import Any

from vramplan.core import Hardware, InputError, Job
from vramplan.core.versions import release, version_of
from vramplan.frameworks.trainer import batch, recipe
from vramplan.frameworks.trl.releases import adapts_experts
from vramplan.frameworks.trl.settings import COMMANDS, NEW_FIELDS_TRANSFORMERS
from vramplan.launch import keys
from vramplan.launch.keys import shell_text
from vramplan.memory.weights import stored_dtype

MODEL_KEYS = ("model_name_or_path",)

_OF_VLLM = ("vllm_gpu_memory_utilization", "free_cache_engine", "rollout_tp_size", "max_model_len")
_PEFT_ADAPTS_Q_AND_V = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2"}
_OFFLOADS = ("parameter_offload", "optimizer_offload")
_USUAL_KL_WEIGHT = 0.001  # chosen: any weight above 0 makes TRL keep a reference


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    """The flat mapping that `trl dpo --config` takes. It lacks only the data and the output."""
    written = {
        "model_name_or_path": job.model,
        **keys.written(job, _derived(job, hardware)),
        _checkpointing_key(job): job.settings.gradient_checkpointing,
        **_adapter(job),
        **_sharding(job),
    }
    if hardware.is_cpu:
        written["use_cpu"] = True
    if job.kind == "grpo":
        # In micro-batches, as the user's config may have it, it would shrink with the micro-batch.
        written["steps_per_generation"] = None
        if job.settings.beta is None and "use_kl_reference" in job.given:
            written["beta"] = _USUAL_KL_WEIGHT if job.settings.use_kl_reference else 0.0
    if recipe.mixed_precision(job, hardware) == "fp16":
        written |= {"bf16": False, "fp16": True}
    return written


def arguments(values: Mapping[str, Any]) -> list[str]:
    return [word for key, value in values.items() for word in (f"--{key}", *_words(key, value))]


def launch_text(job: Job, hardware: Hardware) -> str:
    launcher = [] if hardware.is_cpu else ["--nproc_per_node", str(hardware.gpus_per_node)]
    comment = f"# {job.kind}.yaml is your own: dataset_name, output_dir, learning_rate...\n"
    if hardware.nodes > 1:
        launcher += ["--nnodes", str(hardware.nodes)]
        comment += "# On each node; add torchrun's --node_rank and --master_addr.\n"
    head = ["trl", COMMANDS[job.kind], "--config", f"{job.kind}.yaml", *launcher]
    return comment + shell_text(head, arguments(config(job, hardware)))


def _derived(job: Job, hardware: Hardware) -> dict[str, Any]:
    """Values that follow from others, and None for the settings that do nothing in this job."""
    settings = job.settings
    derived: dict[str, Any] = {
        "gradient_accumulation_steps": batch.accumulation_steps(job, hardware),
        "generation_batch_size": batch.generated_completions(job, hardware),
        "max_model_len": settings.max_model_len or recipe.sequence_tokens(job),
    }
    if not recipe.colocates_vllm(job):
        derived |= dict.fromkeys(_OF_VLLM)
    if settings.ref_logps_given:
        derived["precompute_ref_log_probs"] = None
    if settings.ref_logps_given or not settings.precompute_ref_log_probs:
        derived["precompute_ref_batch_size"] = None
    return derived


def _has_older_transformers(job: Job) -> bool:
    return release(version_of(job, "transformers_version")) < release(NEW_FIELDS_TRANSFORMERS)


def _checkpointing_key(job: Job) -> str:
    """The switch's newest name in this transformers: where a config has both, that one wins."""
    return "gradient_checkpointing" if _has_older_transformers(job) else "activation_checkpointing"


def _adapter(job: Job) -> dict[str, Any]:
    settings, rank = job.settings, job.settings.lora_rank
    if not rank:
        return {"use_peft": False} if {"lora_rank", "use_peft"} & job.given.keys() else {}
    written: dict[str, Any] = {"use_peft": True, "lora_r": rank}
    if "lora_target_modules" in job.given or job.shape.model_type not in _PEFT_ADAPTS_Q_AND_V:
        written["lora_target_modules"] = list(settings.lora_target_modules or ["all-linear"])
    if "lora_dropout" in job.given or adapts_experts(job):
        written["lora_dropout"] = job.given.get("lora_dropout", 0.0)
    if job.kind == "rm":
        # The default, CAUSAL_LM, would leave the new score head frozen.
        written["lora_task_type"] = "SEQ_CLS"
    stored = recipe.quantization(job)
    if stored != job.shape.quantization and stored != "none":
        written["load_in_8bit" if stored == "int8" else "load_in_4bit"] = True
    if stored == "nf4" and settings.strategy.startswith("fsdp"):
        # Packed into bytes, 4-bit weights make FSDP1 fail, and FSDP2 keeps them whole on each GPU.
        written["bnb_4bit_quant_storage"] = stored_dtype(job)
    return written


def _sharding(job: Job) -> dict[str, Any]:
    """FSDP's or DeepSpeed's config. The user's own holds more, so it stays while it suits."""
    settings = job.settings
    if settings.strategy == "ddp":
        return {}
    offloads = [name for name in _OFFLOADS if getattr(settings, name)]
    configured = set(settings.configured_sharding or ())
    is_configured = configured - {"gradient_checkpointing"} == {settings.strategy, *offloads}
    if settings.strategy.startswith("zero"):
        return {} if is_configured else _deepspeed(job)
    accumulation = {"sync_each_batch": settings.sync_each_batch}
    syncing = {"accelerator_config": {"gradient_accumulation_kwargs": accumulation}}
    if is_configured:
        # transformers refuses to checkpoint where FSDP's config already does.
        has_own = "gradient_checkpointing" in configured
        return syncing | ({_checkpointing_key(job): False} if has_own else {})
    generation = 2 if settings.strategy == "fsdp2" else 1
    fsdp_config = {"version": generation, "cpu_offload": settings.parameter_offload}
    # 5.5 takes only these words. Later releases deprecate them for a plain switch.
    words = "full_shard auto_wrap" + " offload" * settings.parameter_offload
    switch = words if _has_older_transformers(job) else True
    return {"fsdp": switch, "fsdp_config": fsdp_config, **syncing}


def _deepspeed(job: Job) -> dict[str, Any]:
    settings = job.settings
    zero: dict[str, Any] = {"stage": int(settings.strategy[-1])}
    if settings.optimizer_offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if settings.parameter_offload:
        zero["offload_param"] = {"device": "cpu"}
    if settings.strategy == "zero3":
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    from_trainer = dict.fromkeys((*batches, "gradient_clipping"), "auto")
    precision = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return {"deepspeed": {"zero_optimization": zero, **precision, **from_trainer}}


def _words(key: str, value: Any) -> list[str]:
    if key == "fsdp" and value is True:
        return []  # A word after it would be read as the name of a sharding strategy.
    if isinstance(value, dict | bool) or value is None:
        return [json.dumps(value, separators=(",", ":"))]
    words = list(map(str, value)) if isinstance(value, list) else [str(value)]
    if any(word.startswith("-") and isinstance(value, str | list) for word in words):
        raise InputError(f"TRL would read {key} {value!r} as a flag. Start a path with ./")
    return words
