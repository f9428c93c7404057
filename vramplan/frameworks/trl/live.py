"""A trainer as a running script has it: its job, and the fields that tune it or try it."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from vramplan.core import DECLARATIONS, CannotJudgeError, Hardware, InputError, Job, spelling
from vramplan.core.models import model_of_config
from vramplan.core.settings import declare
from vramplan.frameworks.trainer import batch, recipe, write_sharding
from vramplan.frameworks.trainer.fields import Fields
from vramplan.frameworks.trainer.read_sharding import BATCH_FACTORS, read_layout
from vramplan.frameworks.trl import export, history, trial
from vramplan.frameworks.trl import fields as trl_fields
from vramplan.frameworks.trl.read import settings_of
from vramplan.launch.command import Timing
from vramplan.launch.reading import Reading
from vramplan.memory.lengths import mean_tokens

ARGUMENTS = (
    *("actor_micro_batch", "gradient_accumulation_steps", "gradient_checkpointing"),
    *("dataloader_num_workers", "precompute_ref_batch_size"),
)
"""What `tune` chooses."""
_OF_A_PLAN = (*ARGUMENTS, "vllm_gpu_memory_utilization", "free_cache_engine", "rollout_tp_size")
_IF_PINNED = ("precompute_ref_log_probs", "activation_offload")

_PLAIN = {"Trainer", "Seq2SeqTrainer", "TrainingArguments", "Seq2SeqTrainingArguments"}
_KINDS = {"DPO": "dpo", "Reward": "rm", "SFT": "sft", "GRPO": "grpo"}
_TRIAL_PASSES = 4
_NEVER = 10**9


def read(script: Mapping[str, Any], pinned: Mapping[str, Any]) -> Reading:
    """The job of a description that `steering.describe` made. It states every setting."""
    kind, is_plain = _kind(script["classes"])
    _refuse_unmodelled(script)
    model, versions = script["model"], _versions(script, kind)
    trl = tuple(map(int, versions.get("trl_version", "1.20").split(".")[:2]))
    known = history.fields_ever(kind) - {"max_length"} if is_plain else history.fields_ever(kind)
    values = {name: value for name, value in script["fields"].items() if name in known}
    values |= script["launcher"] | _of_model(model, values)
    if kind == "grpo":  # The one for a process, which holds on any number of them.
        values["generation_batch_size"] = None
    fields = Fields(values, Path())
    trl_fields.refuse_unmodelled(fields, kind, is_command=True)
    layout = read_layout(fields, 1, fields.flag("use_peft"))
    settings = settings_of(fields, kind, trl).settings
    checkpoints = settings.get("gradient_checkpointing", False)
    has_own_checkpoints = model.get("checkpoints") or layout.settings.get("gradient_checkpointing")
    settings |= layout.settings | versions | _of_data(script, kind, settings, pinned)
    settings["gradient_checkpointing"] = bool(checkpoints or has_own_checkpoints)
    if is_plain:
        has_logits = not (
            settings.get("use_liger_kernel") or "Classification" in model.get("class", "")
        )
        settings["loss_head"] = "full_logits" if has_logits else "fused_linear"
    layout.unmodelled.add_shared(fields, settings["gradient_checkpointing"])
    trl_fields.add_unmodelled(layout.unmodelled, fields, kind, trl)
    for name in script["reward_models"]:
        layout.unmodelled.add("reward_funcs", name)

    keys = spelling.keys(kind, "trl")
    free = {*_OF_A_PLAN, *(name for name in _IF_PINNED if name in pinned)}
    free -= {"gradient_checkpointing"} if has_own_checkpoints else set()
    bound = trl_fields.bound_to_micro_batch(fields, kind) + script["own_parts"]
    is_fixed = bound or layout.fixes_batch or _counts_batches_otherwise(values)
    free -= BATCH_FACTORS if is_fixed else set()
    free -= set() if _takes_any_workers(script) else {"dataloader_num_workers"}
    return Reading(
        framework="trl",
        kind=kind,
        model=model_of_config(model["name"], model["config"])
        if "config" in model
        else model["name"],
        settings={name: value for name, value in settings.items() if name in _settings(kind)},
        stated={name for name in keys if name in settings or keys[name].written == "by_code"}
        | {"train_batch_size", "completions_per_step"},
        kept={name for name in keys if DECLARATIONS[name].tunable} - free,
        gpu_count=script["processes"],
        nodes=script["processes"] // script["local_processes"],
        unmodelled=layout.unmodelled.entries,
        most_growth=layout.unmodelled.most_growth,
        notes=_notes(script, kind, bound),
    )


def fields(job: Job, hardware: Hardware, names: frozenset[str]) -> dict[str, Any]:
    """The trainer's fields for those of the job's settings."""
    written = export.config(job, hardware)
    keys = (key for name in names & job.keys.keys() for key in job.keys[name].names)
    chosen = {key: written[key] for key in keys if key in written}
    if write_sharding.configures(job, "gradient_checkpointing"):
        return {key: value for key, value in chosen.items() if "checkpointing" not in key}
    return chosen


def trial_fields(
    job: Job, hardware: Hardware, scratch: Path, names: frozenset[str]
) -> tuple[dict[str, Any], int | None]:
    """What a trial changes on top, and the length of its longest rows, unless the fields force it.

    A few passes to a step are enough to tell a pass's time from the optimizer's.
    """
    changed: dict[str, Any] = trial.without_side_effects(scratch) | {
        "max_steps": _NEVER,
        "logging_strategy": "no",
        "report_to": [],
        "resume_from_checkpoint": None,
        "auto_find_batch_size": False,
        "enable_jit_checkpoint": False,
    }
    if job.kind == "grpo":
        return changed | trial.longest_completions(job) | {"log_completions_hub_repo": None}, None
    if "gradient_accumulation_steps" in names:
        passes = min(_TRIAL_PASSES, batch.accumulation_steps(job, hardware))
        changed["gradient_accumulation_steps"] = passes
    return changed, recipe.sequence_tokens(job)


def timing(job: Job, hardware: Hardware, script: Mapping[str, Any]) -> Timing:
    settings, examples = job.settings, batch.step_examples(job, hardware)
    passes = batch.accumulation_steps(job, hardware)
    tokens = (script["lengths"] or {}).get("tokens")
    if job.kind == "grpo":
        response = settings.max_response_length
        prompt = round(fmean(tokens), 1) if tokens else recipe.prompt_tokens(job)
        uses = batch.generated_completions(job, hardware) * script["fields"]["num_iterations"]
        forced = job.replace(mean_prompt_length=prompt, mean_response_length=response)
        return Timing(forced, passes, examples * (prompt + response), math.ceil(uses / examples))
    if tokens and not settings.packing:
        job = job.replace(mean_length=_mean_tokens(tokens, settings.max_length))
    row_tokens = settings.max_length if settings.packing else mean_tokens(job)
    return Timing(job, passes, examples * recipe.example_rows(job) * row_tokens)


def _mean_tokens(counts: list[int], cap: float) -> float:
    return round(fmean(min(count, cap) for count in counts), 1)


def _kind(classes: list[str]) -> tuple[str, bool]:
    """By the trainer's class, else its arguments'; and whether it is transformers' own."""
    name = next(each for each in classes if each != "_BaseTrainer")
    kind = _KINDS.get(name.removesuffix("Trainer").removesuffix("Config"))
    if not kind and name not in _PLAIN:
        raise CannotJudgeError(f"{name} is not modelled. DPO, SFT, reward, GRPO and plain are.")
    return kind or "sft", not kind


def _refuse_unmodelled(script: Mapping[str, Any]) -> None:
    model = script["model"]
    if model["name"] is None:
        raise CannotJudgeError(f"{model['class']} has no transformers config, so is not modelled.")
    if len(model.get("devices", ())) > 1:
        raise CannotJudgeError(
            f"The model's device_map spreads it over {', '.join(model['devices'])}, which is not "
            "modelled. Load it on one device."
        )
    if script["gpus_in_process"] > 1 and not model.get("devices"):
        raise CannotJudgeError(
            f"One process sees {script['gpus_in_process']} GPUs, so the Trainer would use "
            "DataParallel, which is not modelled. Start it with torchrun or `accelerate launch`, "
            "or show it one GPU with CUDA_VISIBLE_DEVICES."
        )
    adapter = model["adapter"]
    if adapter and not isinstance(adapter, dict):
        raise InputError(f"peft_config must be one of PEFT's configs, not {adapter!r}.")
    if adapter and adapter.get("peft_type") != "LORA":
        raise CannotJudgeError(
            f"Of PEFT's methods only LoRA is modelled, not {adapter.get('peft_type')}."
        )


def _settings(kind: str) -> Mapping[str, Any]:
    return spelling.defaults(kind, "trl")


def _versions(script: Mapping[str, Any], kind: str) -> dict[str, str]:
    named = {f"{package}_version": version for package, version in script["versions"].items()}
    return {n: declare.version(v) for n, v in named.items() if v and n in _settings(kind)}


def _of_model(model: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """By the fields of TRL's `ModelConfig`."""
    loading = dict(values.get("model_init_kwargs") or {})
    loading.pop("device_map", None)
    stored = loading.pop("quantization_config", None) or model["quantization"] or {}
    found: dict[str, Any] = {"model_init_kwargs": loading, "dtype": "float32"}
    if loading.keys() & {"dtype", "torch_dtype"}:
        found["dtype"] = "auto"
    if "config" in model:
        found |= {"dtype": model["dtype"], "attn_implementation": model["attention"]}
    found |= {name: stored.get(name) for name in ("load_in_4bit", "load_in_8bit")}
    if stored.get("load_in_4bit"):
        found["use_bnb_nested_quant"] = stored.get("bnb_4bit_use_double_quant")
    if adapter := model["adapter"]:
        found |= {
            "use_peft": True,
            "lora_r": max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()]),
            "lora_dropout": adapter["lora_dropout"],
            "lora_target_modules": adapter["target_modules"],
            "lora_modules_to_save": sorted(
                set(adapter["modules_to_save"] or ()) - {"score", "classifier"}
            ),
            "lora_target_parameters": adapter.get("target_parameters"),
            "use_dora": adapter.get("use_dora"),
        }
    return found


def _of_data(
    script: Mapping[str, Any], kind: str, settings: Mapping[str, Any], pinned: Mapping[str, Any]
) -> dict[str, Any]:
    """The lengths, and the steps. Where rows went unread, any of them may reach the cap."""
    found: dict[str, Any] = {}
    lengths = script["lengths"] or {}
    cap = settings.get("max_length", math.inf)
    if tokens := lengths.get("tokens"):
        mean = _mean_tokens(tokens, cap)
        longest = min(lengths["longest"], cap)
        if kind == "grpo":
            found = {"mean_prompt_length": mean, "longest_prompt_length": longest}
        else:
            found = {"mean_length": mean}
            if lengths["is_whole"]:
                found["longest_length"] = longest
    if kind != "grpo" and cap == math.inf:
        limit, longest = pinned.get("max_length", 0), lengths.get("longest", 0)
        if not (limit or longest):
            raise InputError(
                "Nothing says how long a row can be: the arguments have no max_length, and "
                f"{_why_unmeasured(script)}. Give tokenised rows. For `probe`, a plan with "
                "max_length pinned will do too."
            )
        found["max_length"] = max(limit, longest, 2)
    if script["rows"] and "total_training_steps" not in settings and not settings.get("packing"):
        values = script["fields"]
        passes = values["per_device_train_batch_size"] * values["gradient_accumulation_steps"]
        examples = (
            script["rows"] * values.get("num_generations", 1) * values.get("num_iterations", 1)
        )
        steps = math.ceil(examples / (passes * script["processes"])) * values["num_train_epochs"]
        found["total_training_steps"] = max(1, math.ceil(steps))
    return found


def _why_unmeasured(script: Mapping[str, Any]) -> str:
    if script["lengths"] is None:
        return "no dataset was given"
    return f"the dataset's rows could not be measured ({script['lengths']['failure']})"


def _counts_batches_otherwise(values: Mapping[str, Any]) -> bool:
    """Whether accelerate's options give the batch's two fields another meaning."""
    options = values.get("accelerator_config") or {}
    return bool(
        options.get("split_batches")
        or "num_steps" in (options.get("gradient_accumulation_kwargs") or {})
    )


def _takes_any_workers(script: Mapping[str, Any]) -> bool:
    """Workers reorder or repeat a stream, and without fork they run the script again."""
    needs_some = any(
        script["fields"].get(f"dataloader_{name}")
        for name in ("prefetch_factor", "persistent_workers", "multiprocessing_context")
    )
    return script["forks"] and not (script["is_stream"] or needs_some)


def _notes(script: Mapping[str, Any], kind: str, bound: list[str]) -> list[str]:
    model, lengths = script["model"], script["lengths"] or {}
    notes = []
    if bound:
        notes.append(
            f"The micro-batch stays, since the result may depend on it: {', '.join(bound)}."
        )
    if "tokens" not in lengths:
        assumed = "Prompts are assumed to be short" if kind == "grpo" else "Rows count as full"
        notes.append(f"{assumed}, since {_why_unmeasured(script)}.")
    elif not lengths["is_whole"] and (kind == "grpo" or not script["fields"].get("max_length")):
        notes.append("The longest row is that of a sample: the data may have longer ones.")
    if model.get("has_frozen") and not model["adapter"]:
        notes.append("Frozen weights are counted as trained.")
    return notes
