"""TRL 1.20's fields: which exist, which it refuses together, and which are not modelled."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from vramplan.core.errors import CannotJudgeError, InputError, did_you_mean
from vramplan.core.files import read_text
from vramplan.core.paths import DATA_DIR
from vramplan.core.settings import declare
from vramplan.core.settings.trainer import ATTENTION_KERNELS, OPTIMIZERS
from vramplan.frameworks.trl.settings import COMMANDS
from vramplan.launch.shell.trace import is_file

_MOST_UNKNOWN_KEYS_NAMED = 10
# The `trl` command hands keys that are not its own to torchrun or `accelerate launch`.
_LAUNCHER_KEYS = {
    *("env", "accelerate_config", "config_file", "mixed_precision", "multi_gpu", "gpu_ids"),
    *("num_processes", "num_gpus", "num_machines", "machine_rank"),
    *("main_process_ip", "main_process_port"),
    *("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port", "standalone"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "max_restarts", "dynamo_backend"),
}
_EARLIER_VERSIONS = {
    *("max_prompt_length", "max_completion_length", "max_seq_length", "max_target_length"),
    *("torch_dtype", "use_logits_to_keep", "use_liger_loss", "reference_free", "vllm_device"),
    *("force_use_ref_model", "ref_model_init_kwargs", "evaluation_strategy"),
}
_OTHER_TRAINERS = {
    "desirable_weight": "KTO",
    "undesirable_weight": "KTO",
    "normalize_advantages": "RLOO",
    "num_ppo_epochs": "PPO",
    "teacher_model_name_or_path": "distillation",
}
_UNMODELLED = (
    *("torch_compile", "use_dora", "lora_modules_to_save"),
    "lora_target_parameters",
    *("padding_free", "pad_to_multiple_of", "label_smoothing_factor"),
    *("reward_model_name_or_path", "cast_lm_head_to_fp32", "cache_implementation"),
    *("use_transformers_continuous_batching", "use_transformers_paged", "auto_find_batch_size"),
)
_MODELLED_LOADING = {"dtype", "attn_implementation", "revision", "trust_remote_code", "use_cache"}
_MODELLED_OPTIONS = {
    "model_init_kwargs": _MODELLED_LOADING,
    "activation_checkpointing_kwargs": {"use_reentrant"},
    "gradient_checkpointing_kwargs": {"use_reentrant"},
}


@dataclass(frozen=True)
class Fields:
    """A mapping from a user's file, whose values may be of any type."""

    values: dict[str, Any]
    folder: Path

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def flag(self, key: str, default: bool = False) -> bool:
        return declare.parsed(declare.flag, self.get(key, default), key)

    def number(self, key: str, default: float) -> float:
        return declare.parsed(declare.number(-declare.MAX_COUNT), self.get(key, default), key)

    def count(self, key: str) -> int | None:
        value = self.get(key)
        return None if value is None else declare.parsed(declare.whole(), value, key)

    def words(self, key: str) -> list[str]:
        return list(declare.texts(self.get(key) or []))

    def find(self, name: object) -> Path | None:
        """A file that the config names: from the working folder, as TRL does, or beside it."""
        return next(filter(is_file, (Path(str(name)), self.folder / str(name))), None)

    def mapping(self, key: str) -> "Fields":
        """A nested mapping, which may also be given as JSON or as the path of a JSON file."""
        value = self.get(key, {})
        if isinstance(value, str):
            path = None if value.startswith("{") else self.find(value)
            try:
                value = json.loads(read_text(path) if path else value)
            except (json.JSONDecodeError, RecursionError) as error:
                what = f"{path} is not JSON" if path else "neither JSON nor an existing file"
                raise InputError(f"{key}={value[:200]!r}: {what}.") from error
        if not isinstance(value, dict):
            raise InputError(f"{key}={value!r}: expected a mapping.")
        return Fields(value, self.folder)

    @property
    def evaluates(self) -> bool:
        """Whether the trainer evaluates. YAML reads a bare `no` as false."""
        return self.get("eval_strategy", "no") not in ("no", False)

    @property
    def targets_by_pattern(self) -> bool:
        targets = self.words("lora_target_modules")
        return len(targets) == 1 and not re.fullmatch(r"[\w.]+|all-linear", targets[0])


@cache
def fields_by_kind() -> dict[str, frozenset[str]]:
    """The fields of each command's dataclasses; a test keeps the file equal to TRL's own."""
    table = json.loads((DATA_DIR / "trl_fields.json").read_text(encoding="utf-8"))
    return {kind: frozenset(table["shared"] + table[kind]) for kind in COMMANDS}


def every_field() -> frozenset[str]:
    return frozenset().union(*fields_by_kind().values())


def refuse_unmodelled(fields: Fields, kind: str) -> None:
    unknown = _unknown_keys(fields, kind)
    if trainers := [_OTHER_TRAINERS[key] for key in unknown if key in _OTHER_TRAINERS]:
        raise CannotJudgeError(f"This is a config of TRL's {trainers[0]} trainer: not modelled.")
    if earlier := [key for key in unknown if key in _EARLIER_VERSIONS]:
        raise CannotJudgeError(
            f"`trl {COMMANDS[kind]}` 1.20 has no {', '.join(earlier)}, so this config is for an "
            "earlier TRL, whose memory is not modelled. For TRL 1.20, take that out."
        )
    if fields.get("parallelism_config"):
        raise CannotJudgeError("Tensor and context parallelism in TRL are not modelled.")
    if fields.get("max_tool_calling_iterations"):
        raise CannotJudgeError("Multi-turn rollouts (tool calls) are not modelled.")


def problems(fields: Fields, kind: str) -> list[str]:
    """The rules about fields that are no settings of ours; the planner has the others."""
    syncs, has_adapter = fields.flag("sync_ref_model"), fields.flag("use_peft")
    precomputes, streams = fields.flag("precompute_ref_log_probs"), fields.flag("dataset_streaming")
    corrects = fields.flag("use_vllm") and fields.flag("vllm_importance_sampling_correction", True)
    truncates = fields.number("top_p", 1) < 1 or fields.number("min_p", 0) > 0
    is_grpo = kind == "grpo"
    rules = {
        "sync_ref_model does not go with precompute_ref_log_probs.": syncs and precomputes,
        "sync_ref_model does not go with use_peft.": syncs and has_adapter,
        "sync_ref_model needs beta above 0.": syncs and is_grpo and not fields.number("beta", 0),
        "precompute_ref_log_probs does not go with dataset_streaming.": precomputes and streams,
        "dataset_streaming needs max_steps.": streams and fields.number("max_steps", -1) <= 0,
        "GRPO refuses auto_find_batch_size.": is_grpo and fields.flag("auto_find_batch_size"),
        "Set load_in_4bit or load_in_8bit, not both.": (
            fields.flag("load_in_4bit") and fields.flag("load_in_8bit")
        ),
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
    for key in ("eval_strategy", "save_strategy"):
        message = f'YAML reads a bare no as false, which TRL refuses: write {key}: "no".'
        rules[message] = fields.get(key) is False
    unknown = [
        f"{key} is no field of `trl {COMMANDS[kind]}`, which hands it to the launcher and fails."
        + did_you_mean(key, fields_by_kind()[kind])
        for key in _unknown_keys(fields, kind)[:_MOST_UNKNOWN_KEYS_NAMED]
    ]
    return unknown + [message for message, is_broken in rules.items() if is_broken]


def unmodelled(fields: Fields) -> list[str]:
    departs = {key: fields.get(key) not in (None, False, "auto") for key in _UNMODELLED}
    departs["optim"] = str(fields.get("optim", "sgd")) not in OPTIMIZERS
    departs["lora_target_modules"] = fields.targets_by_pattern
    departs["eval_strategy"] = fields.evaluates and "num_generations" in fields.values
    found = {key: fields.get(key) for key in departs if departs[key]}
    loading = fields.mapping("model_init_kwargs").values
    kernel = (fields.values | loading).get("attn_implementation")
    if kernel and kernel not in ATTENTION_KERNELS:
        found["attn_implementation"] = kernel
    for name, modelled in _MODELLED_OPTIONS.items():
        options = fields.mapping(name).values
        found |= {f"{name}.{key}": options[key] for key in options if key not in modelled}
    return [f"{key}={value}" for key, value in found.items()]


def _unknown_keys(fields: Fields, kind: str) -> list[str]:
    known = fields_by_kind()[kind] | _LAUNCHER_KEYS
    return [key for key in fields.values if key not in known]
