"""A TRL config, which is one flat mapping of field names, in vramplan's words."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, Hardware, InputError, Job, spelling
from vramplan.core.settings.trainer import ATTENTION_KERNELS, OPTIMIZERS
from vramplan.core.yaml_files import load_yaml
from vramplan.frameworks.trl import fields as trl_fields
from vramplan.frameworks.trl.export import arguments
from vramplan.frameworks.trl.fields import Fields
from vramplan.frameworks.trl.read_sharding import read_layout
from vramplan.frameworks.trl.settings import COMMANDS, NEW_FIELDS_TRANSFORMERS, PEFT_RANK
from vramplan.launch import keys
from vramplan.launch.edits import flag_edit
from vramplan.launch.hydra import parse_value
from vramplan.launch.launches import Entry, Flag, Launch, split_flags
from vramplan.launch.reading import Reading, whole_context
from vramplan.launch.shell.syntax import Span
from vramplan.launch.shell.unknowns import is_known

_KIND_BY_WORD = {"dpo": "dpo", "grpo": "grpo", "sft": "sft", "reward": "rm", "rm": "rm"}
_DPO_LOSSES = {"sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down"}

_KIND_OF_COMMAND = {command: kind for kind, command in COMMANDS.items()}
_SCRIPT = re.compile(r"(?:^|/)trl[./]scripts[./](\w+?)(?:\.py)?$")
_OF_SHARDING = {"strategy", "parameter_offload", "optimizer_offload"}
_COUNTING_FLAGS = ("num_gpus", "num_processes", "num_machines", "nproc_per_node", "nnodes")
_LAUNCHER_FLAGS = (*_COUNTING_FLAGS, "config_file")
_BATCH_FACTORS = {"actor_micro_batch", "gradient_accumulation_steps"}
# Fields that are no key of a setting and that bear on memory, each with what it leaves open.
_DECISIVE = {
    "model_name_or_path": "model",
    **dict.fromkeys(("num_processes", "nproc_per_node", "nnodes"), "gpu_count"),
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config"), "strategy"),
}
_UNCAPPED = {"max_length": "max_length", "max_completion_length": "max_response_length"}


def recognise(word: str, following: str) -> Entry | None:
    if word.rpartition("/")[2] == "trl" and following in (*_KIND_OF_COMMAND, "kto", "rloo"):
        return Entry(_KIND_OF_COMMAND.get(following), f"trl {following}", words=2)
    script = _SCRIPT.search(word)
    return Entry(_KIND_OF_COMMAND.get(script[1]), word) if script else None


def edit(launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
    return flag_edit(launch, {key}, arguments({key: value}))


def read_config(path: Path, raw: Mapping[Any, Any], env: Mapping[str, str]) -> Reading | None:
    return read(path) if _is_trl_config(raw) else None


def read_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    if launch.kind is None:
        raise CannotJudgeError(f"{launch.span} starts {launch.entry}, which is not modelled.")
    values, doubts = _flags(launch)
    reading = read(launch.config_file(values, doubts), values, launch.kind, launch.is_lenient)
    names = _DECISIVE | dict(spelling.spellings(launch.kind, "trl"))
    unknown = {names[key]: f"{key}: {why}" for key, why in doubts.items() if key in names}
    if flags := {"--use_deepspeed", "--use_fsdp"}.intersection(launch.call.texts):
        unknown["strategy"] = f"accelerate's {flags.pop()} and the flags beside it are not read"
    # `trl` starts a process for each visible GPU.
    devices = launch.call.visible_devices
    visible = len(devices.split(",")) if devices and is_known(devices) else None
    gpu_count = reading.gpu_count or visible
    return replace(reading, gpu_count=gpu_count, unresolved=reading.unresolved | unknown)


def read(
    path: Path | None,
    overrides: Mapping[str, Any] = {},
    kind: str | None = None,
    is_lenient: bool = False,
) -> Reading:
    """The job of a YAML under `overrides`, which a launch script passes after it."""
    fields = Fields({**_load(path), **overrides}, path.parent if path else Path())
    notes = []
    if kind is None and (kind := _kind(fields, path)) is None:
        kind = "dpo"
        notes.append(
            "Nothing in this config says which trainer it is for, so it is judged as DPO, which "
            "needs the most memory. Put sft or reward in the file's name if it is for those."
        )
    if not is_lenient:
        trl_fields.refuse_unmodelled(fields, kind)
    layout = read_layout(fields)
    found = _settings(fields, kind)
    own, settings = found.settings, found.settings | layout.settings
    problems = trl_fields.problems(fields, kind)
    if own["gradient_checkpointing"] and layout.settings.get("gradient_checkpointing"):
        problems.append(
            "FSDP's config turns checkpointing on, and so does the trainer's (by default), which "
            "transformers refuses. Set activation_checkpointing: false in one of them."
        )
    uncapped = {
        name: f"{field} is null, so nothing limits a sequence's length"
        for field, name in _UNCAPPED.items()
        if name in spelling.keys(kind, "trl") and fields.values.get(field, 0) is None
    }
    model = fields.get("model_name_or_path")
    data = fields.get("dataset_name")
    is_sharded = "configured_sharding" in settings
    kept = _OF_SHARDING if is_sharded else set()
    is_new = "activation_checkpointing" in fields.values
    return Reading(
        framework="trl",
        kind=kind,
        model=str(model) if model else None,
        settings=settings,
        stated=found.stated | (layout.settings.keys() if is_sharded else set()),
        kept=kept | _BATCH_FACTORS if layout.fixes_batch else kept,
        least_versions={"transformers_version": NEW_FIELDS_TRANSFORMERS} if is_new else {},
        data=str(data) if data else None,
        gpu_count=layout.gpu_count,
        nodes=layout.nodes,
        unresolved=uncapped | layout.unresolved,
        late_defaults=_late_defaults,
        problems=problems,
        unmodelled=trl_fields.unmodelled(fields) + layout.unmodelled,
        notes=notes + _notes(fields, kind),
    )


def _load(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    loaded = load_yaml(path)
    if not _is_trl_config(loaded):
        raise InputError(
            f"{path} is no TRL config: that is one flat mapping with keys such as "
            "model_name_or_path and per_device_train_batch_size."
        )
    return {str(key): value for key, value in loaded.items()}


def _is_trl_config(loaded: Any) -> bool:
    """Whether it has a field of TRL's that accelerate's config, often kept beside it, lacks."""
    shared = {"debug", "use_cpu", "fsdp_config", "parallelism_config"}
    return isinstance(loaded, dict) and not (trl_fields.every_field() - shared).isdisjoint(loaded)


def _flags(launch: Launch) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, and why the others are not known. The launcher's flags say how many GPUs."""
    of_launcher = (flag for flag in split_flags(launch.launcher)[1] if flag.name in _LAUNCHER_FLAGS)
    flags = [replace(flag, values=flag.values[:1]) for flag in of_launcher]
    flags += split_flags(launch.arguments)[1]
    values = {flag.name: _typed(flag) for flag in flags if not flag.doubt}
    for name in [name for name in values if name.startswith("no_") and values[name] is True]:
        values[name.removeprefix("no_")] = not values.pop(name)
    return values, {flag.name: flag.doubt for flag in flags if flag.doubt}


def _typed(flag: Flag) -> Any:
    if len(flag.values) != 1:
        return list(flag.values) or True
    if flag.values[0].startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(flag.values[0])
    return parse_value(flag.values[0])


def _kind(fields: Fields, path: Path | None) -> str | None:
    """The config's trainer: by a field that only one has, else by the names that the user chose."""
    tables = trl_fields.fields_by_kind()
    votes = {kind: len(own & fields.values.keys()) for kind, own in tables.items()}
    likeliest = [kind for kind, count in votes.items() if count == max(votes.values())]
    if len(likeliest) == 1:
        return likeliest[0]
    if fields.get("lora_task_type") == "SEQ_CLS":
        return "rm"
    if _DPO_LOSSES & set(fields.words("loss_type")):
        return "dpo"
    for name in (path and path.stem, fields.get("output_dir"), fields.get("run_name")):
        words = re.findall("[a-z]+", Path(str(name)).name.lower())
        named = {_KIND_BY_WORD.get(word) for word in words} & set(likeliest)
        if len(named) == 1:
            return named.pop()
    return None if "dpo" in likeliest else likeliest[0]


def _settings(fields: Fields, kind: str) -> keys.Found:
    values = fields.values | fields.mapping("model_init_kwargs").values
    if "dtype" in values:
        values["dtype"] = values["dtype"] or "auto"
    is_idle = {
        "max_steps": fields.number("max_steps", -1) <= 0,
        "optim": str(values.get("optim")) not in OPTIMIZERS,
        "attn_implementation": values.get("attn_implementation") not in ATTENTION_KERNELS,
        "per_device_eval_batch_size": not fields.evaluates,
    }
    found = keys.read(kind, "trl", lambda key: None if is_idle.get(key) else values.get(key), {})
    if found.unresolved:
        raise InputError(next(iter(found.unresolved.values())))
    settings = found.settings
    checkpointing = fields.flag("gradient_checkpointing", default=True)
    settings["gradient_checkpointing"] = fields.flag("activation_checkpointing", checkpointing)
    if kind != "grpo" and fields.evaluates:
        settings.setdefault("per_device_eval_batch_size", 8)
    if engine_tokens := settings.get("use_vllm") and settings.get("max_model_len"):
        completion = fields.number("max_completion_length", 512)
        settings["max_prompt_length"] = max(1, engine_tokens - completion)
    if found.stated & {*_BATCH_FACTORS, "generation_batch_size", "steps_per_generation"}:
        found.stated |= {"train_batch_size", "completions_per_step"}
    if fields.flag("load_in_4bit") or fields.flag("load_in_8bit"):
        found.state(quantization="nf4" if fields.flag("load_in_4bit") else "int8")
    _read_adapter(fields, found)
    return found


def _read_adapter(fields: Fields, found: keys.Found) -> None:
    if not fields.flag("use_peft"):
        found.stated |= {"lora_rank"} if "use_peft" in fields.values else set()
        return
    found.settings |= {"lora_rank": PEFT_RANK, "lora_dropout": 0.05}
    for name, field in (("lora_rank", "lora_r"), ("lora_dropout", "lora_dropout")):
        if fields.get(field) is not None:
            found.state(**{name: fields.get(field)})
    if targets := fields.words("lora_target_modules"):
        found.state(lora_target_modules=["all-linear"] if fields.targets_by_pattern else targets)


def _late_defaults(job: Job, hardware: Hardware) -> dict[str, Any]:
    """vLLM's whole context, and bf16, which is TRL's default even on a card that lacks it."""
    defaults = whole_context(job, hardware) if job.settings.use_vllm else {}
    lacks_bf16 = not (hardware.card.bf16 or hardware.is_cpu)
    return defaults | ({"bf16": True} if lacks_bf16 and not job.settings.fp16 else {})


def _notes(fields: Fields, kind: str) -> list[str]:
    notes = []
    if "lora_r" in fields.values and not fields.flag("use_peft"):
        notes.append("lora_r has no effect without use_peft: every weight is trained.")
    if "dtype" not in fields.values | fields.mapping("model_init_kwargs").values:
        notes.append("TRL loads the model in float32 unless dtype says otherwise.")
    if kind == "grpo" and not fields.get("vllm_max_model_length"):
        notes.append("TRL has no cap on prompts: give --data or --set max_prompt_length=N.")
    return notes
