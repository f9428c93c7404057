"""A job as verl's overrides."""

import math
from pathlib import Path
from typing import Any

from vramplan.core import dialects
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.frameworks.launch_text import shell_text
from vramplan.frameworks.verl import keys
from vramplan.launch.hydra import override
from vramplan.predictor.terms import verl_tokens

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# verl's YAML ties these to the actor's flag, but a script may have set them apart.
_FOLLOW_DYNAMIC = (
    f"{keys.ROLLOUT}.log_prob_use_dynamic_bsz",
    f"{keys.REF}.log_prob_use_dynamic_bsz",
    "critic.use_dynamic_bsz",
)
# Shown by `launch_text` even at verl's own default, because people look for them.
_ALWAYS_SHOWN = (
    "train_batch_size",
    "ppo_mini_batch_size",
    "max_prompt_length",
    "max_response_length",
    "rollout_n",
    "rollout_tp_size",
    "vllm_gpu_memory_utilization",
    "parameter_offload",
    "optimizer_offload",
)


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    """Everything that the prediction rests on, so that it also holds after a script's own keys."""
    spelled = dialects.keys(job.kind, "verl")
    model = Path(job.model).expanduser()
    values: dict[str, Any] = {
        keys.MODEL_PATH: str(model.absolute()) if model.is_dir() else job.model,
        keys.ENGINE: "vllm",
        keys.GPUS_PER_NODE: hardware.gpus_per_node,
        keys.NODES: hardware.nodes,
    }
    values |= {spelled[name][0]: value for name, value in _settings(job).items() if name in spelled}
    values |= _followers(job, values)
    if job.kind == "ppo":
        values |= _critic(job, hardware, values[keys.MODEL_PATH])
    return dict(sorted(values.items(), key=lambda item: item[0].lstrip("+")))


def overrides(job: Job, hardware: Hardware) -> list[str]:
    return [override(key, value) for key, value in config(job, hardware).items()]


def launch_text(job: Job, hardware: Hardware) -> str:
    """A new command starts from verl's defaults, so most keys that keep theirs are left out."""
    spelled = dialects.keys(job.kind, "verl")
    shown = {keys.GPUS_PER_NODE, *(spelled[name][0] for name in _ALWAYS_SHOWN)}
    arguments = [
        override(key, value)
        for key, value in config(job, hardware).items()
        if key in shown or (keys.DEFAULTS.get(key) != value and key not in _FOLLOW_DYNAMIC)
    ]
    return shell_text(["python", "-m", keys.ENTRY], arguments)


def _settings(job: Job) -> dict[str, Any]:
    """Our settings with derived defaults written out, and without those that do nothing."""
    settings = job.settings
    logprob_batch = settings.rollout_logprob_micro_batch or settings.actor_micro_batch
    derived = {
        "adv_estimator": "gae" if job.kind == "ppo" else "grpo",
        "ppo_mini_batch_size": settings.train_batch_size,
        "max_model_len": settings.max_prompt_length + settings.max_response_length,
        "rollout_logprob_micro_batch": logprob_batch,
        "ref_logprob_micro_batch": logprob_batch,
        "log_prob_max_token_len_per_gpu": settings.ppo_max_token_len_per_gpu,
        "critic_micro_batch": settings.actor_micro_batch,
        "critic_parameter_offload": settings.parameter_offload,
        "critic_optimizer_offload": settings.optimizer_offload,
    }
    values = derived | job.to_dict()
    values["dtype"] = _DTYPES[job.shape.dtype if settings.dtype == "auto" else settings.dtype]
    unused = set()
    if settings.use_dynamic_bsz:
        unused |= {name for name in values if name.endswith("micro_batch")}
    else:
        unused |= {"ppo_max_token_len_per_gpu", "log_prob_max_token_len_per_gpu"}
    if not settings.lora_rank:
        unused |= {"lora_target_modules", "layered_summon"}
    if values.get("use_kl_in_reward"):
        # A script may use the KL loss as well; the reference is there either way.
        unused.add("use_kl_reference")
    elif not settings.use_kl_reference:
        unused.add("ref_logprob_micro_batch")
    if "total_training_steps" not in job.given:
        unused.add("total_training_steps")
    return {name: value for name, value in values.items() if name not in unused}


def _followers(job: Job, values: dict[str, Any]) -> dict[str, Any]:
    """Keys that have no setting of their own, and that verl needs to agree with one."""
    settings = job.settings
    followers: dict[str, Any] = dict.fromkeys(_FOLLOW_DYNAMIC, settings.use_dynamic_bsz)
    followers[keys.ENGINE_SEQUENCE_PARALLEL] = settings.sequence_parallel_size
    if settings.lora_rank and settings.layered_summon:
        followers[keys.LOAD_FORMAT] = "safetensors"
    if settings.use_dynamic_bsz:
        budget = values[f"{keys.ROLLOUT}.log_prob_max_token_len_per_gpu"]
        followers[f"{keys.REF}.log_prob_max_token_len_per_gpu"] = budget
    if settings.lora_target_modules == ("all-linear",) and settings.lora_rank:
        followers[f"{keys.MODEL}.target_modules"] = "all-linear"
    if settings.trust_remote_code:
        followers[f"{keys.MODEL}.trust_remote_code"] = True
    if (job.kind == "ppo") != (values["algorithm.adv_estimator"] == "gae"):
        followers["critic.enable"] = job.kind == "ppo"
    return followers


def _critic(job: Job, hardware: Hardware, actor_path: str) -> dict[str, Any]:
    """Its token budget, under the keys of both trainers, makes a pass as large as planned."""
    settings = job.settings
    parallel = settings.sequence_parallel_size
    one_sequence = (settings.max_prompt_length + settings.max_response_length) / parallel
    planned = verl_tokens.batch(settings, hardware.gpu_count).critic_tokens
    budget_tokens = math.ceil(max(one_sequence, planned))
    return {
        "critic.model.path": settings.critic_model or actor_path,
        "critic.ppo_max_token_len_per_gpu": budget_tokens,
        f"++{keys.CRITIC_TOKENS}": budget_tokens,
        "critic.fsdp.ulysses_sequence_parallel_size": parallel,
    }
