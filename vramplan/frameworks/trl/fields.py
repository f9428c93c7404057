"""TRL's fields: which exist, which it refuses together, and which are not modelled."""

import re
from functools import cache

from vramplan.core import DTYPE_BYTES, spelling
from vramplan.core.errors import CannotJudgeError, did_you_mean
from vramplan.core.settings.trainer import ATTENTION_KERNELS
from vramplan.frameworks.trainer import own_keys
from vramplan.frameworks.trainer.fields import LAUNCHER_FLAGS, Fields, misspelt
from vramplan.frameworks.trainer.unmodelled import UNBOUNDED, Unmodelled
from vramplan.frameworks.trl import history
from vramplan.frameworks.trl.history import Minor
from vramplan.frameworks.trl.settings import COMMANDS

# The `trl` command hands keys that are not its own to torchrun or `accelerate launch`.
_LAUNCHER_KEYS = {
    *LAUNCHER_FLAGS,
    *("env", "accelerate_config", "mixed_precision", "multi_gpu", "gpu_ids", "machine_rank"),
    *("main_process_ip", "main_process_port"),
    *("node_rank", "master_addr", "master_port", "standalone"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "max_restarts", "dynamo_backend"),
}
_OTHER_TRAINERS = {
    "desirable_weight": "KTO",
    "undesirable_weight": "KTO",
    "normalize_advantages": "RLOO",
    "rloo_k": "RLOO",
    "num_ppo_epochs": "PPO",
    "teacher_model_name_or_path": "distillation",
    "simpo_gamma": "CPO",
    "cpo_alpha": "CPO",
}
_MEMORY_FIELDS = (
    *("model_name_or_path", "max_prompt_length", "model_init_kwargs", "use_liger_loss"),
    *("deepspeed", "fsdp", "fsdp_config", "accelerate_config", "lora_modules_to_save"),
)
_GROWTH = {
    **dict.fromkeys(("reference_free", "use_logits_to_keep", "use_num_logits_to_keep"), 0),
    # A second loss over the chosen half of the logits.
    "rpo_alpha": 0.25,
    # A static cache is as large as the growing one ends.
    "cache_implementation": 0.1,
    **dict.fromkeys(
        (
            *("lora_modules_to_save", "lora_target_parameters", "reward_model_name_or_path"),
            *("cast_lm_head_to_fp32", "force_use_ref_model", "ref_model_init_kwargs"),
            *("use_transformers_continuous_batching", "use_transformers_paged"),
            "generate_during_eval",
        ),
        UNBOUNDED,
    ),
}
_MODELLED_OPTIONS = {
    "model_init_kwargs": {
        *("dtype", "torch_dtype", "attn_implementation", "use_cache", "low_cpu_mem_usage"),
        *("revision", "trust_remote_code", "token", "cache_dir", "local_files_only"),
    },
    "activation_checkpointing_kwargs": {"use_reentrant"},
    "gradient_checkpointing_kwargs": {"use_reentrant"},
}
# Losses that sort or average over the rows of one pass.
_OVER_A_PASS = {"dpo": {"aot", "aot_pair", "aot_unpaired", "sft"}, "grpo": {"bnpo"}}
_STORAGE = "bnb_4bit_quant_storage"
_TODAYS_RULES_SINCE = (1, 15)


@cache
def fields_by_kind() -> dict[str, frozenset[str]]:
    """The fields of each command in 1.20; a test keeps the file equal to TRL's own."""
    table = history.table()
    return {kind: frozenset(table["shared"] + table[kind]) for kind in COMMANDS}


def every_field() -> frozenset[str]:
    return frozenset().union(*map(history.fields_ever, COMMANDS))


def targets_by_pattern(fields: Fields) -> bool:
    targets = fields.words("lora_target_modules")
    return len(targets) == 1 and not re.fullmatch(r"[\w.]+|all-linear", targets[0])


def bound_to_micro_batch(fields: Fields, kind: str) -> list[str]:
    """The fields by which another micro-batch would train otherwise, for the same batch."""
    losses = _OVER_A_PASS.get(kind, set()).intersection(fields.words("loss_type"))
    others = {
        "dataloader_drop_last": fields.flag("dataloader_drop_last"),
        "top_entropy_quantile": fields.number("top_entropy_quantile", 1) < 1,
    }
    return [*(f"loss_type={name}" for name in sorted(losses)), *filter(others.get, others)]


def refuse_unmodelled(fields: Fields, kind: str, is_command: bool) -> None:
    foreign = _foreign_keys(fields, kind)
    if trainers := [_OTHER_TRAINERS[key] for key in foreign if key in _OTHER_TRAINERS]:
        raise CannotJudgeError(f"This is a config of TRL's {trainers[0]} trainer: not modelled.")
    if fields.get("parallelism_config"):
        raise CannotJudgeError("Tensor and context parallelism in TRL are not modelled.")
    if fields.get("max_tool_calling_iterations"):
        raise CannotJudgeError("Multi-turn rollouts (tool calls) are not modelled.")
    if not is_command:
        own_keys.refuse_deciding(fields, _own_keys(fields, kind), "TRL")


def problems(fields: Fields, kind: str, trl: Minor, is_command: bool) -> list[str]:
    """The rules about fields that are no settings of ours; the planner has the others.

    `is_command` says that TRL's own script reads the fields, which fails on any other.
    """
    if is_command:
        lacking = (key for key in fields.values if not history.has_field(kind, key, trl))
        unknown = [
            f"{key} is no field of `trl {COMMANDS[kind]}`, which hands it to the launcher and "
            "fails." + did_you_mean(key, fields_by_kind()[kind])
            for key in lacking
            if key not in _LAUNCHER_KEYS
        ]
    else:
        unknown = [
            f"{key} is no field of TRL. Did you mean {meant}?"
            for key in _foreign_keys(fields, kind)
            if (meant := _misspelt(key, kind))
        ]
    rules = _rules(fields) | (_todays_rules(fields, kind) if trl >= _TODAYS_RULES_SINCE else {})
    broken = [message for message, is_broken in rules.items() if is_broken]
    return unknown[: own_keys.MOST_NAMED] + broken + fields.bare_no_problems()


def storage_repairs(
    fields: Fields, kind: str, trl: Minor, *, may_be_older: bool, flattens: bool
) -> dict[str, str]:
    """What a file lacks for FSDP to shard 4-bit weights: storage in a floating-point type.

    FSDP1 `flattens` them with the other weights, so it must be the type of those. Before it
    had a field for that, TRL stored them in the type that `dtype` names, if any.
    """
    key = "torch_dtype" if "torch_dtype" in fields.values else "dtype"
    named = fields.mapping("model_init_kwargs").get(key, fields.get(key))
    is_named = named not in (None, "auto")
    has_field = history.has_field(kind, _STORAGE, trl)
    is_older = not has_field or (may_be_older and key == "torch_dtype")
    follows_dtype = is_older and _STORAGE not in fields.values
    storage = str(fields.get(_STORAGE, fields.get(key) if follows_dtype else None))
    if storage in DTYPE_BYTES and ((named or "float32") in (storage, "auto") or not flattens):
        return {}
    dtype = str(named) if is_named else storage if storage in DTYPE_BYTES else "bfloat16"
    key = key if history.has_field(kind, key, trl) else "torch_dtype"
    repairs = {} if is_named and not follows_dtype else {key: dtype}
    return repairs if follows_dtype else repairs | {_STORAGE: dtype}


def storage_problem(repairs: dict[str, str]) -> str:
    return (
        "FSDP shards 4-bit weights only if they are stored in the type of the others. As it is, "
        "FSDP1 fails, and FSDP2 may keep them whole on each GPU. Set "
        f"{' and '.join(f'{key}: {value}' for key, value in repairs.items())}."
    )


def unknown_key_notes(fields: Fields, kind: str) -> list[str]:
    if not (own := _own_keys(fields, kind)):
        return []
    return [
        "No field of TRL, so taken for your program's own and ignored: "
        f"{own_keys.listing(own)}. The `trl` command would fail on that."
    ]


def add_unmodelled(found: Unmodelled, fields: Fields, kind: str, trl: Minor) -> None:
    found.add_those_on(fields, _GROWTH)
    loading = fields.mapping("model_init_kwargs").values
    kernel = str((fields.values | loading).get("attn_implementation") or "sdpa")
    if kernel not in ATTENTION_KERNELS:
        found.add("attn_implementation", kernel, 0 if "flash" in kernel else UNBOUNDED)
    evaluated = fields.number("per_device_eval_batch_size", 8)
    is_small_evaluation = evaluated <= fields.number("per_device_train_batch_size", 8)
    bounds = {
        # A pass is then one row, and only flash attention makes no mask over all of it.
        "padding_free": 0 if "flash" in kernel else UNBOUNDED,
    }
    if kind == "grpo" and str(fields.get("pad_to_multiple_of", "auto")) != "auto":
        completion_tokens = max(1, fields.number("max_completion_length", 256))
        bounds["pad_to_multiple_of"] = fields.number("pad_to_multiple_of", 1) / completion_tokens
    if targets_by_pattern(fields):
        bounds["lora_target_modules"] = 0  # All linear modules are counted.
    if trl < history.LIGER_LOSS_IS_KERNEL_SINCE:
        bounds["use_liger_loss"] = 0
    if str(fields.get("vllm_device")) in ("cuda", "cuda:0"):
        bounds["vllm_device"] = UNBOUNDED
    found.add_those_on(fields, bounds)
    if kind == "grpo" and fields.evaluates:
        strategy = fields.get("eval_strategy", fields.get("evaluation_strategy"))
        found.add("eval_strategy", strategy, 0 if is_small_evaluation else UNBOUNDED)
    for name, modelled in _MODELLED_OPTIONS.items():
        options = fields.mapping(name).values
        for key, value in options.items():
            if key not in modelled:
                found.add(f"{name}.{key}", value)
    own_keys.add_sizing(found, fields, _own_keys(fields, kind))


def _rules(fields: Fields) -> dict[str, bool]:
    syncs, streams = fields.flag("sync_ref_model"), fields.flag("dataset_streaming")
    precomputes = fields.flag("precompute_ref_log_probs")
    return {
        "sync_ref_model does not go with precompute_ref_log_probs.": syncs and precomputes,
        "precompute_ref_log_probs does not go with dataset_streaming.": precomputes and streams,
        "dataset_streaming needs max_steps.": streams and fields.number("max_steps", -1) <= 0,
        "Set load_in_4bit or load_in_8bit, not both.": (
            fields.flag("load_in_4bit") and fields.flag("load_in_8bit")
        ),
    }


def _todays_rules(fields: Fields, kind: str) -> dict[str, bool]:
    syncs, has_adapter = fields.flag("sync_ref_model"), fields.flag("use_peft")
    corrects = fields.flag("use_vllm") and fields.flag("vllm_importance_sampling_correction", True)
    truncates = fields.number("top_p", 1) < 1 or fields.number("min_p", 0) > 0
    is_grpo = kind == "grpo"
    return {
        "sync_ref_model does not go with use_peft.": syncs and has_adapter,
        "sync_ref_model needs beta above 0.": syncs and is_grpo and not fields.number("beta", 0),
        "GRPO refuses auto_find_batch_size.": is_grpo and fields.flag("auto_find_batch_size"),
        "TRL's fused head takes no adapter: take lm_head out of lora_target_modules.": (
            has_adapter and kind != "rm" and "lm_head" in fields.words("lora_target_modules")
        ),
        "With vLLM, top_p below 1 or min_p needs top_k above 0, or "
        "vllm_importance_sampling_correction off.": (
            corrects and truncates and not fields.number("top_k", 0)
        ),
        "With vLLM, repetition_penalty needs vllm_importance_sampling_correction off.": (
            corrects and fields.number("repetition_penalty", 1) != 1
        ),
    }


def _foreign_keys(fields: Fields, kind: str) -> list[str]:
    """Those that no release has for this trainer, and that are not read as a setting."""
    known = history.fields_ever(kind) | _LAUNCHER_KEYS | _setting_keys(kind)
    return [key for key in fields.values if key not in known]


def _own_keys(fields: Fields, kind: str) -> list[str]:
    return [key for key in _foreign_keys(fields, kind) if not _misspelt(key, kind)]


def _misspelt(key: str, kind: str) -> str | None:
    known = sorted({*_setting_keys(kind), *_MEMORY_FIELDS} & history.fields_ever(kind))
    return None if key in every_field() else misspelt(key, known)


def _setting_keys(kind: str) -> set[str]:
    return {name for key in spelling.keys(kind, "trl").values() for name in key.names}
