"""A TRL config, which is one flat mapping of field names, in vramplan's words."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, Hardware, InputError, Job, spelling
from vramplan.core.settings.trainer import ATTENTION_KERNELS, OPTIMIZERS
from vramplan.core.versions import package_of
from vramplan.core.yaml_files import load_yaml
from vramplan.frameworks.trainer import fields as shared
from vramplan.frameworks.trainer.fields import Fields
from vramplan.frameworks.trainer.read_sharding import BATCH_FACTORS, launcher_notes, read_layout
from vramplan.frameworks.trl import fields as trl_fields
from vramplan.frameworks.trl import history, programs
from vramplan.frameworks.trl.export import arguments
from vramplan.frameworks.trl.history import Minor
from vramplan.frameworks.trl.settings import COMMANDS, NEW_FIELDS_TRANSFORMERS, PEFT_RANK
from vramplan.launch import keys
from vramplan.launch.edits import flag_edit
from vramplan.launch.launches import Entry, Launch, split_flags
from vramplan.launch.reading import Reading
from vramplan.launch.shell.syntax import Span

_KIND_OF_COMMAND = {command: kind for kind, command in COMMANDS.items()}
_SCRIPT = re.compile(r"(?:^|/)trl[./]scripts[./](\w+?)(?:\.py)?$")
_UNCAPPED = {"max_length": "max_length", "max_completion_length": "max_response_length"}
_FSDP2_BY_DEFAULT_SINCE = (5, 12)
_UNNAMED_TRAINER = (
    "Nothing in this config says which trainer it is for, so it is judged as DPO, which needs the "
    "most memory. Put sft or reward in the file's name if it is for those."
)


def recognise(word: str, following: str) -> Entry | None:
    if word.rpartition("/")[2] == "trl" and following in (*_KIND_OF_COMMAND, "kto", "rloo"):
        return Entry(_KIND_OF_COMMAND.get(following), f"trl {following}", words=2)
    script = _SCRIPT.search(word)
    return Entry(_KIND_OF_COMMAND.get(script[1]), word) if script else None


def edit(launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
    return flag_edit(launch, {key}, arguments({key: value}))


def read_config(path: Path, raw: Mapping[Any, Any], env: Mapping[str, str]) -> Reading | None:
    return read(path) if programs.is_config(raw) else None


def read_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    is_own = not _is_command(launch)
    other = is_own and programs.other_trainer(programs.program_words(launch))
    if launch.kind is None and (other or not is_own):
        raise CannotJudgeError(f"{launch.span} starts {launch.entry}, which is not modelled.")
    flags = [*shared.launcher_flags(launch), *split_flags(launch.arguments)[1]]
    values, doubts = shared.flag_values(flags)
    named = shared.beside(launch, {}).find(values.get("config"))
    path = launch.config_file(values, doubts)
    reading = read(named or path or programs.config_before_flags(launch), values, launch)
    unknown = shared.left_open(launch, doubts, spelling.spellings(reading.kind, "trl"))
    unseen = f"{launch.entry} is read as TRL's own script. What it sets in its code is not seen."
    return replace(
        reading,
        # `trl` and accelerate start a process for each visible GPU.
        gpu_count=reading.gpu_count or shared.visible_gpus(launch),
        unresolved=reading.unresolved | unknown,
        epochs=None if doubts.keys() & shared.EPOCH_FIELDS else reading.epochs,
        notes=[unseen] * is_own + reading.notes,
    )


def read(
    path: Path | None, overrides: Mapping[str, Any] = {}, launch: Launch | None = None
) -> Reading:
    """The job of a YAML under `overrides`, which a launch script passes after it."""
    values = {**_load(path), **overrides}
    fields = shared.beside(launch, values) if launch else Fields(values, Path())
    fields = replace(fields, folder=path.parent) if path else fields
    is_command = launch is not None and _is_command(launch)
    kind = (launch and launch.kind) or programs.kind_of(fields, path, launch)
    notes = [] if kind else [_UNNAMED_TRAINER]
    kind = kind or "dpo"
    if not (launch and launch.is_lenient):
        trl_fields.refuse_unmodelled(fields, kind, is_command)
        if path and not launch:
            programs.refuse_anothers_config(fields, path)
    inferred = history.written_for(kind, values)
    versions = {name: "{}.{}.0".format(*minor) for name, (minor, _) in inferred.items()}
    trl = inferred.get("trl_version", [history.usual_release()])[0]
    transformers = inferred.get("transformers_version", [history.usual_transformers()])[0]
    is_second = transformers >= _FSDP2_BY_DEFAULT_SINCE and trl >= (1, 0)
    layout = read_layout(fields, 2 if is_second else 1, fields.flag("use_peft"))
    found = settings_of(fields, kind, trl)
    settings = found.settings | layout.settings | versions
    if launch and not launch.kind and kind == "sft" and not programs.has_trls_own(values):
        # Its trainer may well be transformers' own, whose loss needs far more than TRL's.
        settings["loss_head"] = (
            "fused_linear" if settings.get("use_liger_kernel") else "full_logits"
        )
    problems = trl_fields.problems(fields, kind, trl, is_command)
    repairs = {}
    if settings.get("quantization") == "nf4" and str(settings.get("strategy")).startswith("fsdp"):
        # A file that is dated by `torch_dtype` may be of any release before that one.
        repairs = trl_fields.storage_repairs(
            fields,
            kind,
            trl,
            may_be_older="trl_version" in inferred,
            flattens=settings["strategy"] == "fsdp",
        )
        problems += [trl_fields.storage_problem(repairs)] if repairs else []
    own = history.older_defaults(kind, trl) | found.settings
    checkpoints = own.get("gradient_checkpointing", True)
    if checkpoints and layout.settings.get("gradient_checkpointing"):
        problems.append(
            "FSDP's config turns checkpointing on, and so does the trainer's (by default), which "
            "transformers refuses. Set activation_checkpointing: false in one of them."
        )
    layout.unmodelled.add_shared(fields, checkpoints)
    trl_fields.add_unmodelled(layout.unmodelled, fields, kind, trl)
    uncapped = {
        name: f"{field} is null, so nothing limits a sequence's length"
        for field, name in _UNCAPPED.items()
        if name in spelling.keys(kind, "trl").keys() - found.stated and field in values
    }
    # Whether TRL's script heeds the field depends on the release, which the user may still give.
    is_heeded = not is_command or _states_dtype(fields.mapping("model_init_kwargs").values)
    is_open = history.script_ignores_dtype(kind, (0, 0)) and not is_heeded
    script_dtype = settings.pop("dtype", None) if is_open else None
    notes += _notes(fields, kind, trl, script_dtype) + _version_notes(inferred)
    model, data = fields.get("model_name_or_path"), fields.get("dataset_name")
    if path and not launch:
        notes = launcher_notes(path, settings) + notes
    is_new = "activation_checkpointing" in values
    if bound := trl_fields.bound_to_micro_batch(fields, kind):
        notes.append(f"With {', '.join(bound)}, the micro-batch changes the result.")
    return Reading(
        framework="trl",
        kind=kind,
        model=str(model) if model else None,
        settings=settings,
        stated=found.stated | layout.stated,
        kept=layout.kept | (BATCH_FACTORS if bound else set()),
        least_versions=({"transformers_version": NEW_FIELDS_TRANSFORMERS} if is_new else {})
        | versions,
        data=str(data) if data else None,
        epochs=fields.epochs,
        gpu_count=layout.gpu_count,
        nodes=layout.nodes,
        unresolved=uncapped | layout.unresolved,
        late_defaults=partial(_late_defaults, script_dtype=script_dtype),
        problems=problems,
        repairs=repairs,
        unmodelled=layout.unmodelled.entries,
        most_growth=layout.unmodelled.most_growth,
        notes=notes + ([] if is_command else trl_fields.unknown_key_notes(fields, kind)),
    )


def _is_command(launch: Launch) -> bool:
    """Whether it starts one of TRL's own scripts."""
    return launch.entry.startswith("trl ") or bool(_SCRIPT.search(launch.entry))


def _load(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    loaded = load_yaml(path)
    if not programs.is_config(loaded):
        raise InputError(
            f"{path} is no TRL config: that is one flat mapping with keys such as "
            "model_name_or_path and per_device_train_batch_size."
        )
    return {str(key): value for key, value in loaded.items()}


def settings_of(fields: Fields, kind: str, trl: Minor) -> keys.Found:
    loading = fields.mapping("model_init_kwargs").values
    values = fields.values | loading
    if "dtype" in values:
        values["dtype"] = values["dtype"] or values.get("torch_dtype") or "auto"
    values["dtype"] = loading.get("torch_dtype") or values.get("dtype")
    is_idle = {
        "max_steps": fields.number("max_steps", -1) <= 0,
        "optim": str(values.get("optim")) not in OPTIMIZERS,
        "attn_implementation": values.get("attn_implementation") not in ATTENTION_KERNELS,
        "pad_to_multiple_of": values.get("pad_to_multiple_of") in ("auto", 0),
        "per_device_eval_batch_size": not fields.evaluates,
    }
    found = keys.read(kind, "trl", lambda key: None if is_idle.get(key) else values.get(key), {})
    found.refuse_unresolved()
    settings = found.settings
    for key in ("gradient_checkpointing", "activation_checkpointing"):
        if fields.get(key) is not None:
            settings["gradient_checkpointing"] = fields.flag(key)
    if trl >= history.LIGER_LOSS_IS_KERNEL_SINCE and fields.get("use_liger_loss") is not None:
        found.state(use_liger_kernel=fields.flag("use_liger_loss"))
    if kind != "grpo" and fields.evaluates:
        settings.setdefault("per_device_eval_batch_size", 8)
    _read_lengths(fields, kind, found)
    if found.stated & {*BATCH_FACTORS, "generation_batch_size", "steps_per_generation"}:
        found.stated |= {"train_batch_size", "completions_per_step"}
    if fields.flag("load_in_4bit") or fields.flag("load_in_8bit"):
        found.state(quantization="nf4" if fields.flag("load_in_4bit") else "int8")
    _read_adapter(fields, found)
    return found


def _read_lengths(fields: Fields, kind: str, found: keys.Found) -> None:
    prompt, completion = (fields.count(f"max_{part}_length") for part in ("prompt", "completion"))
    if kind == "dpo" and prompt and completion:
        found.settings["longest_length"] = prompt + completion
    elif kind == "grpo" and prompt:
        found.state(max_prompt_length=prompt)
    elif engine_tokens := found.settings.get("use_vllm") and found.settings.get("max_model_len"):
        found.settings["max_prompt_length"] = max(1, engine_tokens - (completion or 512))


def _read_adapter(fields: Fields, found: keys.Found) -> None:
    if not fields.flag("use_peft"):
        found.stated |= {"lora_rank"} if "use_peft" in fields.values else set()
        return
    found.settings |= {"lora_rank": PEFT_RANK, "lora_dropout": 0.05}
    for name, field in (("lora_rank", "lora_r"), ("lora_dropout", "lora_dropout")):
        if fields.get(field) is not None:
            found.state(**{name: fields.get(field)})
    if targets := fields.words("lora_target_modules"):
        found.state(
            lora_target_modules=["all-linear"] if trl_fields.targets_by_pattern(fields) else targets
        )


def _late_defaults(job: Job, hardware: Hardware, script_dtype: str | None) -> dict[str, Any]:
    """The release's own, vLLM's whole context, and bf16 even on a card that lacks it."""
    trl = history.release_of(job)
    defaults = history.older_defaults(job.kind, trl)
    if "use_kl_reference" in job.given:
        defaults.pop("beta", None)
    if script_dtype and not history.script_ignores_dtype(job.kind, trl):
        defaults["dtype"] = script_dtype
    if job.settings.use_vllm and trl > history.CUTS_PROMPTS_UNTIL:
        defaults["max_model_len"] = job.shape.max_positions
    if not (hardware.card.bf16 or hardware.is_cpu or job.settings.fp16):
        defaults["bf16"] = trl >= (0, 19)
    return defaults


def _states_dtype(values: Mapping[str, Any]) -> bool:
    return "dtype" in values or "torch_dtype" in values


def _notes(fields: Fields, kind: str, trl: Minor, script_dtype: str | None) -> list[str]:
    notes = []
    if "lora_r" in fields.values and not fields.flag("use_peft"):
        notes.append("lora_r has no effect without use_peft: every weight is trained.")
    if not _states_dtype(fields.values | fields.mapping("model_init_kwargs").values):
        notes.append("TRL loads the model in float32 unless dtype says otherwise.")
    if script_dtype and history.script_ignores_dtype(kind, trl):
        notes.append(
            f"In this release, `trl {COMMANDS[kind]}` ignores the dtype and loads float32. Give it "
            "in model_init_kwargs."
        )
    if kind == "grpo" and not (
        fields.get("vllm_max_model_length") or fields.get("max_prompt_length")
    ):
        notes.append("TRL has no cap on prompts: give --data or --set max_prompt_length=N.")
    return notes


def _version_notes(inferred: Mapping[str, tuple[Minor, list[str]]]) -> list[str]:
    return [
        f"From {', '.join(proof)}, the file is taken to be for {package_of(name)} "
        f"{minor[0]}.{minor[1]}, the newest release with its keys, and gets that one's defaults. "
        f"For another: --set {name}=VERSION."
        for name, (minor, proof) in inferred.items()
    ]
