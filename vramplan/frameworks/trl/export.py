"""A job as TRL's flat YAML or as flags of `trl dpo`, `reward`, `sft` and `grpo`."""

import json
from collections.abc import Mapping
from typing import Any

from vramplan.core import Hardware, InputError, Job
from vramplan.core.versions import release, version_of
from vramplan.frameworks.trainer import batch, recipe, write_sharding
from vramplan.frameworks.trl import history
from vramplan.frameworks.trl.releases import adapts_experts
from vramplan.frameworks.trl.settings import COMMANDS, NEW_FIELDS_TRANSFORMERS
from vramplan.launch import keys
from vramplan.launch.keys import shell_text
from vramplan.memory.weights import stored_dtype

MODEL_KEYS = ("model_name_or_path",)

_OF_VLLM = ("vllm_gpu_memory_utilization", "free_cache_engine", "rollout_tp_size", "max_model_len")
_PEFT_ADAPTS_Q_AND_V = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2"}
_LAUNCHER_FLAGS_SINCE, _REWARD_COMMAND_SINCE = (0, 18), (0, 24)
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
    return written if history.release_of(job) >= history.NEWEST else _for_older(job, written)


def arguments(values: Mapping[str, Any]) -> list[str]:
    return [word for key, value in values.items() for word in (f"--{key}", *_words(key, value))]


def launch_text(job: Job, hardware: Hardware) -> str:
    trl = history.release_of(job)
    comment = f"# {job.kind}.yaml is your own: dataset_name, output_dir, learning_rate...\n"
    if job.kind == "rm" and trl < _REWARD_COMMAND_SINCE:
        comment += "# This release has no `trl reward`: give the flags to your own script.\n"
    if trl >= history.NEWEST:
        counts = {"--nproc_per_node": hardware.gpus_per_node, "--nnodes": hardware.nodes}
        joining = "torchrun's --node_rank and --master_addr"
    else:
        counts = {"--num_processes": hardware.gpu_count, "--num_machines": hardware.nodes}
        joining = "accelerate's --machine_rank and --main_process_ip"
    launcher = [str(word) for each in counts.items() for word in each]
    if hardware.is_cpu or trl < _LAUNCHER_FLAGS_SINCE:
        launcher = []
    elif hardware.nodes > 1:
        comment += f"# On each node; add {joining}.\n"
    else:
        del launcher[2:]
    head = ["trl", COMMANDS[job.kind], "--config", f"{job.kind}.yaml", *launcher]
    return comment + shell_text(head, arguments(config(job, hardware)))


def in_release(job: Job, values: Mapping[str, Any]) -> dict[str, Any]:
    """By the names that the job's release has, without the fields that it lacks."""
    trl = history.release_of(job)
    others = {name: key.names for key in job.keys.values() for name in key.names}
    renamed = {}
    for key, value in values.items():
        names = (n for n in (key, *others.get(key, ())) if history.has_field(job.kind, n, trl))
        if name := next(names, None):
            renamed[name] = value
    return renamed


def _for_older(job: Job, written: dict[str, Any]) -> dict[str, Any]:
    """By the names of the job's release, and with what was planned where its default is another."""
    trl, settings = history.release_of(job), job.settings
    defaults = history.older_defaults(job.kind, trl)
    if "beta" in defaults:
        written.setdefault("beta", 0.0)
    if "max_response_length" in defaults:
        written["max_completion_length"] = settings.max_response_length
    if (
        job.kind == "grpo"
        and trl <= history.CUTS_PROMPTS_UNTIL
        and "max_prompt_length" in job.given
    ):
        written["max_prompt_length"] = settings.max_prompt_length
    if (key := "bnb_4bit_quant_storage") in written and not history.has_field(job.kind, key, trl):
        written["dtype"] = written[key]  # It stored 4-bit weights in that type.
    dtype = in_release(job, {"dtype": written["dtype"]}) if "dtype" in written else {}
    if dtype and history.script_ignores_dtype(job.kind, trl):
        written["model_init_kwargs"] = dtype
    return in_release(job, written)


def _derived(job: Job, hardware: Hardware) -> dict[str, Any]:
    """Values that follow from others, and None for the settings that do nothing in this job."""
    settings = job.settings
    derived: dict[str, Any] = {
        "gradient_accumulation_steps": batch.accumulation_steps(job, hardware),
        "generation_batch_size": batch.generated_completions(job, hardware),
        "max_model_len": recipe.request_tokens(job),
    }
    if not recipe.colocates_vllm(job):
        derived |= dict.fromkeys(_OF_VLLM)
    if settings.ref_logps_given:
        derived["precompute_ref_log_probs"] = None
    if settings.ref_logps_given or not settings.precompute_ref_log_probs:
        derived["precompute_ref_batch_size"] = None
    return derived


def _has_older_transformers(job: Job) -> bool:
    """Also under a TRL from before the new fields, whose transformers is rarely a later one."""
    is_older = release(version_of(job, "transformers_version")) < release(NEW_FIELDS_TRANSFORMERS)
    return is_older or history.release_of(job) < (1, 0)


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
    if (stored == "nf4" or "load_in_4bit" in written) and settings.strategy.startswith("fsdp"):
        # Packed into bytes, 4-bit weights make FSDP1 fail, and FSDP2 keeps them whole on each GPU.
        written["bnb_4bit_quant_storage"] = stored_dtype(job)
    return written


def _sharding(job: Job) -> dict[str, Any]:
    # 5.5 takes only the words. Later releases deprecate them for a plain switch.
    switch = " ".join(write_sharding.fsdp_words(job)) if _has_older_transformers(job) else True
    # transformers refuses to checkpoint where FSDP's config already does.
    has_own = write_sharding.configures(job, "gradient_checkpointing")
    written = write_sharding.sharding(job, switch)
    return written | ({_checkpointing_key(job): False} if has_own else {})


def _words(key: str, value: Any) -> list[str]:
    if key == "fsdp" and value is True:
        return []  # A word after it would be read as the name of a sharding strategy.
    if isinstance(value, dict | bool) or value is None:
        return [json.dumps(value, separators=(",", ":"))]
    words = list(map(str, value)) if isinstance(value, list) else [str(value)]
    if any(word.startswith("-") and isinstance(value, str | list) for word in words):
        raise InputError(f"TRL would read {key} {value!r} as a flag. Start a path with ./")
    return words
