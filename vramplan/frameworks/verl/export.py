"""A job as verl's overrides."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.core.versions import release, version_of
from vramplan.frameworks.verl import keys, megatron_keys, placement, placement_keys, tokens
from vramplan.frameworks.verl.settings import (
    ENTRY,
    LOAD_FORMAT,
    MODEL,
    REF,
    ROLLOUT,
    VERSION,
    is_megatron,
    of_critic,
)
from vramplan.launch.hydra import override
from vramplan.launch.keys import shell_text, written
from vramplan.memory.weights import stored_dtype

MODEL_KEYS = (keys.MODEL_PATH,)

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# verl's YAML ties these to the actor's flag, but a script may have set them apart.
_FOLLOW_DYNAMIC = (
    f"{ROLLOUT}.log_prob_use_dynamic_bsz",
    f"{REF}.log_prob_use_dynamic_bsz",
    "critic.use_dynamic_bsz",
)
_FOLLOW_ACTOR = (*_FOLLOW_DYNAMIC, *(f"{REF}.megatron.{name}" for name in megatron_keys.LAYOUT))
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
    model = Path(job.model).expanduser()
    path = str(model.absolute()) if model.is_dir() else job.model
    trainers = placement.of_trainer(job.settings, hardware)
    uses_megatron = is_megatron(job.settings)
    values: dict[str, Any] = {
        keys.MODEL_PATH: path,
        keys.ENGINE: "vllm",
        keys.GPUS_PER_NODE: trainers.gpus_per_node,
        keys.NODES: trainers.nodes,
    }
    values |= written(job, _derived(job, hardware, path))
    values |= _followers(job, values) | placement_keys.written(job, hardware, path)
    if job.kind == "ppo":
        values |= _critic(job, hardware)
    if uses_megatron:
        values |= megatron_keys.written(job)
    return {key: values[key] for key in sorted(values) if megatron_keys.belongs(key, uses_megatron)}


def arguments(values: Mapping[str, Any]) -> list[str]:
    return [override(prefixed(key), value) for key, value in values.items()]


def prefixed(key: str) -> str:
    """The key, with `++` where verl's YAML lacks it."""
    is_open = megatron_keys.is_open(key)
    return (
        f"++{key}"
        if is_open or key.startswith((keys.CRITIC_TOKENS, *keys.UNMODELLED_GROUPS))
        else key
    )


def launch_text(job: Job, hardware: Hardware) -> str:
    """A new command. It starts from verl's defaults, so most keys that keep theirs are left out."""
    shown = {keys.GPUS_PER_NODE, *(job.keys[name].names[0] for name in _ALWAYS_SHOWN)}
    defaults = keys.DEFAULTS | (megatron_keys.DEFAULTS if is_megatron(job.settings) else {})
    values = config(job, hardware)
    needed = {
        key: value
        for key, value in values.items()
        if key in shown or (defaults.get(key) != value and key not in _FOLLOW_ACTOR)
    }
    if release(version_of(job, "verl_version")) < release(VERSION)[:2]:
        return _for_older_release(job, values, needed)
    return shell_text(["python", "-m", ENTRY], arguments(needed))


def _for_older_release(job: Job, values: dict[str, Any], needed: dict[str, Any]) -> str:
    """The command in that release's keys, and against its defaults."""
    from vramplan.frameworks.verl import history, renames

    tree = "rl_megatron" if is_megatron(job.settings) else "rl"
    older = history.release_for(tree, version_of(job, "verl_version"))
    defaults = history.defaults(tree, older)
    spellings = renames.old_spellings(tree, defaults, ())
    own, lacking = {}, []
    for key, value in values.items():
        name = spellings.get(key, key)
        if name in defaults:
            follows_another = str(defaults[name]).startswith("${")
            if key in needed or (defaults[name] != value and not follows_another):
                own[name] = value
        elif key in needed and key not in ("model_engine", keys.CRITIC_TOKENS):  # Not needed then.
            lacking.append(key)
    tree_flags = ["--config-name=ppo_megatron_trainer"] * is_megatron(job.settings)
    text = shell_text(["python", "-m", ENTRY, *tree_flags], arguments(own))
    note = f"# verl {older} has no {', '.join(lacking)}. The prediction assumes these too.\n"
    return note + text if lacking else text


def _derived(job: Job, hardware: Hardware, actor_path: str) -> dict[str, Any]:
    """Derived defaults written out, and None for the settings that do nothing in this job."""
    settings = job.settings
    lengths = tokens.step_lengths(job, hardware.gpu_count)
    logprob_batch = settings.rollout_logprob_micro_batch or settings.actor_micro_batch
    values: dict[str, Any] = {
        "adv_estimator": "gae" if job.kind == "ppo" else "grpo",
        "ppo_mini_batch_size": settings.train_batch_size,
        "max_model_len": settings.max_prompt_length + settings.max_response_length,
        "rollout_logprob_micro_batch": logprob_batch,
        "ref_logprob_micro_batch": logprob_batch,
        "log_prob_max_token_len_per_gpu": settings.ppo_max_token_len_per_gpu,
        "critic_model": actor_path,
        "critic_micro_batch": int(lengths.mini_batch_sequences),
        **{f"critic_{name}": value for name, value in of_critic(settings).items()},
        **job.to_dict(),
        "dtype": _DTYPES[stored_dtype(job)],
    }
    if settings.use_dynamic_bsz:
        unused = [name for name in values if name.endswith("micro_batch")]
    else:
        unused = ["ppo_max_token_len_per_gpu", "log_prob_max_token_len_per_gpu"]
    if not settings.lora_rank:
        unused += ["lora_target_modules", "layered_summon"]
    if is_megatron(settings):
        values["critic_strategy"] = "megatron"
        unused.append("layered_summon")
    if settings.rollout_engine == "sglang":
        unused.append("kv_cache_dtype")
    if settings.use_kl_in_reward:
        # A script may use the KL loss as well; the reference is there either way.
        unused.append("use_kl_reference")
    elif not settings.use_kl_reference:
        unused.append("ref_logprob_micro_batch")
    return values | dict.fromkeys(unused)


def _followers(job: Job, values: dict[str, Any]) -> dict[str, Any]:
    """Keys that have no setting of their own, and that verl needs to agree with one."""
    settings = job.settings
    followers: dict[str, Any] = dict.fromkeys(_FOLLOW_DYNAMIC, settings.use_dynamic_bsz)
    followers[keys.ENGINE_SEQUENCE_PARALLEL] = settings.sequence_parallel_size
    if settings.lora_rank and (settings.layered_summon or is_megatron(settings)):
        followers[LOAD_FORMAT] = "safetensors"
    if settings.use_dynamic_bsz:
        budget = values[f"{ROLLOUT}.log_prob_max_token_len_per_gpu"]
        followers[f"{REF}.log_prob_max_token_len_per_gpu"] = budget
    if settings.lora_target_modules == ("all-linear",) and settings.lora_rank:
        followers[f"{MODEL}.target_modules"] = "all-linear"
    deferring = job.keys["use_no_sync_for_gradient_accumulation"]
    if job.kind == "ppo" and deferring.names[0] in values:
        followers[deferring.followers[0]] = values[deferring.names[0]]
    if (job.kind == "ppo") != (values["algorithm.adv_estimator"] == "gae"):
        followers["critic.enable"] = job.kind == "ppo"
    return followers


def _critic(job: Job, hardware: Hardware) -> dict[str, Any]:
    """The critic's token budget, under both trainers' keys: it makes a pass as large as planned."""
    settings = job.settings
    parallel = tokens.sequence_split(settings)
    one_sequence = (settings.max_prompt_length + settings.max_response_length) / parallel
    planned = tokens.step_lengths(job, hardware.gpu_count).critic_tokens
    budget_tokens = math.ceil(max(one_sequence, planned))
    return {
        "critic.ppo_max_token_len_per_gpu": budget_tokens,
        keys.CRITIC_TOKENS: budget_tokens,
        "critic.fsdp.ulysses_sequence_parallel_size": parallel,
    }
