"""A config of LLaMA-Factory, which is one flat mapping of field names, in vramplan's words."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, Hardware, InputError, Job, spelling
from vramplan.core.settings import declare
from vramplan.core.settings.trainer import OPTIMIZERS
from vramplan.frameworks.llama_factory import commands, export, history, v1
from vramplan.frameworks.llama_factory import fields as own_fields
from vramplan.frameworks.llama_factory.commands import recognise
from vramplan.frameworks.llama_factory.settings import ATTENTION, LORA_RANK
from vramplan.frameworks.trainer import fields as shared
from vramplan.frameworks.trainer.fields import Fields
from vramplan.frameworks.trainer.read_sharding import BATCH_FACTORS, launcher_notes, read_layout
from vramplan.frameworks.trainer.unmodelled import Unmodelled
from vramplan.launch import edits, keys
from vramplan.launch.launches import Launch
from vramplan.launch.reading import Reading
from vramplan.launch.shell.syntax import Span

__all__ = ["edit", "read_config", "read_launch", "recognise"]

_NAME = "llama-factory"
# Fields that are no key of a setting, each with what is open while its value is not known.
_DECIDING = {
    "stage": "stage",
    "arguments": "arguments",
    "finetuning_type": "lora_rank",
    "disable_gradient_checkpointing": "gradient_checkpointing",
    "neat_packing": "packing",
    **{key: key for key in ("use_galore", "use_apollo", "use_badam", "use_unsloth")},
}
_TRAINABLE_LAYERS = 2
# Chosen: room for a rank several times the file's.
_UNSEEN_ADAPTER = 0.15


def edit(launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
    (override,) = export.arguments({key: value})
    if not commands.takes_flags(launch):
        return edits.hydra_edit(launch, key, None)[0], shlex.quote(override)
    is_text = isinstance(value, str | list)
    word = " ".join(declare.texts(value)) if is_text else override.partition("=")[2]
    return edits.flag_edit(launch, {key}, [f"--{key}", word])


def read_config(path: Path, raw: Mapping[Any, Any], env: Mapping[str, str]) -> Reading | None:
    values = {str(key): value for key, value in raw.items()}
    if not history.is_its_own(values):
        return None
    fields = Fields(values, path.parent)
    if history.is_v1(values):
        return _read_v1(fields, v1.kind_of(fields, path.stem), str(path))
    own_fields.refuse_inference(fields, str(path))
    own_fields.refuse_unmodelled(fields, str(path))
    reading = _read(fields)
    return replace(reading, notes=launcher_notes(path, reading.settings) + reading.notes)


def read_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    if launch.kind == "serve":
        raise CannotJudgeError(f"{launch.span} starts {launch.entry}. Only training is modelled.")
    passed = commands.passed(launch)
    launcher, launcher_doubts = shared.flag_values(shared.launcher_flags(launch))
    fields = shared.beside(launch, launcher | passed.values)
    fields = replace(fields, folder=passed.path.parent) if passed.path else fields
    if commands.is_on(launch, "USE_V1"):
        reading = _read_v1(fields, launch.kind or "sft", str(launch.span))
    else:
        if not launch.is_lenient:
            _refuse_other_back_ends(launch, fields)
            own_fields.refuse_unmodelled(fields, str(launch.span))
        reading = _read(fields)
    names = {**spelling.spellings(reading.kind, _NAME), **_DECIDING}
    if reading.settings.get("v1_trainer"):
        names |= v1.DECIDING
    unknown = shared.left_open(launch, launcher_doubts | passed.doubts, names)
    gpu_count, nodes, why_not = commands.gpus(launch)
    gpu_count = reading.gpu_count or gpu_count
    is_spread = gpu_count != 1 or commands.is_on(launch, "FORCE_TORCHRUN")
    if fields.get("deepspeed") and commands.is_cli(launch) and not is_spread:
        passed.problems.append("On one GPU, DeepSpeed needs FORCE_TORCHRUN=1 before the command.")
    return replace(
        reading,
        gpu_count=gpu_count,
        nodes=reading.nodes or nodes,
        unresolved=reading.unresolved | unknown | ({"gpu_count": why_not} if why_not else {}),
        epochs=None if passed.doubts.keys() & shared.EPOCH_FIELDS else reading.epochs,
        problems=passed.problems + reading.problems,
    )


def _refuse_other_back_ends(launch: Launch, fields: Fields) -> None:
    if any(commands.is_on(launch, name) for name in ("USE_MCA", "USE_MEGATRON_BRIDGE")):
        raise CannotJudgeError("LLaMA-Factory's Megatron back ends are not modelled.")
    if history.is_v1(fields.values) or launch.entry.endswith((" sft", " dpo", " rm")):
        raise InputError(f"{launch.span} is for LLaMA-Factory's v1 trainer. Give --env USE_V1=1.")


def _read_v1(fields: Fields, kind: str, name: str) -> Reading:
    translated, own = v1.in_first_keys(fields, kind), v1.own_settings(fields)
    own_fields.refuse_unmodelled(translated, name)
    reading = _read(translated)
    settings = reading.settings | own
    del settings["gradient_accumulation_steps"]
    # Its kernels only save, and are not counted.
    kernels = {"kernel_config": 0} if fields.is_on("kernel_config") else {}
    named = [f"{key}={fields.mapping(key).get('name')}" for key in kernels]
    return replace(
        reading,
        settings=settings,
        stated={*reading.stated, *own},
        unmodelled=reading.unmodelled + named,
        most_growth=reading.most_growth | kernels,
    )


def _read(fields: Fields) -> Reading:
    stages = declare.choice(*own_fields.KIND_OF_STAGE)
    kind = own_fields.KIND_OF_STAGE[declare.parsed(stages, fields.get("stage", "sft"), "stage")]
    at, proof = history.written_for(fields.values)
    version = ".".join(map(str, at))
    versions = {"llamafactory_version": version} if proof else {}
    has_adapter = fields.get("finetuning_type", "lora") == "lora"
    layout, found = read_layout(fields, 1, has_adapter), _settings(fields, kind)
    _read_method(fields, found, layout.unmodelled)
    settings = found.settings | layout.settings | versions
    problems = own_fields.problems(fields, at)
    if layout.settings.get("gradient_checkpointing") and fields.flag("gradient_checkpointing"):
        problems.append("transformers refuses gradient_checkpointing where FSDP's config has it.")
    layout.unmodelled.add_shared(fields, settings["gradient_checkpointing"] is True)
    own_fields.add_unmodelled(layout.unmodelled, fields)
    dated = (
        f"From {', '.join(proof)}, the file is taken to be for LLaMA-Factory {version}, the newest "
        "release with its keys. For another: --set llamafactory_version=VERSION."
    )
    model = fields.get("model_name_or_path")
    return Reading(
        framework=_NAME,
        kind=kind,
        model=str(model) if model else None,
        settings=settings,
        stated=found.stated | layout.stated,
        kept=layout.kept,
        least_versions=versions,
        epochs=fields.epochs,
        gpu_count=layout.gpu_count or fields.count("ray_num_workers"),
        nodes=layout.nodes,
        unresolved=layout.unresolved,
        late_defaults=_late_defaults,
        problems=problems,
        unmodelled=layout.unmodelled.entries,
        most_growth=layout.unmodelled.most_growth,
        notes=own_fields.notes(fields) + [dated] * bool(proof),
    )


def _settings(fields: Fields, kind: str) -> keys.Found:
    evaluates = fields.evaluates or fields.flag("do_eval")
    kernel = declare.choice("auto", *ATTENTION.values())
    is_idle = {
        "max_steps": fields.number("max_steps", -1) <= 0,
        "optim": str(fields.get("optim")) not in OPTIMIZERS,
        "flash_attn": declare.parsed(kernel, fields.get("flash_attn", "auto"), "flash_attn")
        == "auto",
        "per_device_eval_batch_size": not evaluates,
        # With another method the checkpoint is quantised already, and the key does nothing.
        "quantization_bit": fields.get("quantization_method", "bnb") not in ("bnb", "bitsandbytes"),
    }
    found = keys.read(kind, _NAME, lambda key: None if is_idle.get(key) else fields.get(key), {})
    found.refuse_unresolved()
    settings = found.settings
    if any(map(fields.flag, ("enable_liger_kernel", "use_liger_kernel"))):
        settings["use_liger_kernel"] = True
    is_disabled = fields.flag("disable_gradient_checkpointing")
    settings["gradient_checkpointing"] = fields.flag("gradient_checkpointing") or not is_disabled
    if "disable_gradient_checkpointing" in fields.values:
        found.stated.add("gradient_checkpointing")
    if kind == "sft":
        packs = fields.flag("packing", fields.get("stage") == "pt")
        settings["packing"] = packs or fields.flag("neat_packing")
    if evaluates:
        settings.setdefault("per_device_eval_batch_size", 8)
    if found.stated & BATCH_FACTORS:
        found.stated.add("train_batch_size")
    return found


def _read_method(fields: Fields, found: keys.Found, unmodelled: Unmodelled) -> None:
    methods = declare.choice(*own_fields.METHODS)
    method = declare.parsed(methods, fields.get("finetuning_type", "lora"), "finetuning_type")
    if "finetuning_type" in fields.values:
        found.stated |= {"freeze_trainable_layers"} if method != "freeze" else set()
        found.stated |= {"lora_rank"} if method != "lora" else set()
    if method == "freeze":
        count = int(fields.number("freeze_trainable_layers", _TRAINABLE_LAYERS))
        # LLaMA Pro's new layers are spread out, so gradients reach as far down as for the first.
        found.state(freeze_trainable_layers=-abs(count) if fields.flag("use_llama_pro") else count)
    if method == "lora":
        _read_adapter(_resumed(fields, unmodelled), found)


def _resumed(fields: Fields, unmodelled: Unmodelled) -> Fields:
    """An adapter that is trained further keeps its own rank and targets, whatever the file says."""
    folders = own_fields.listed(fields, "adapter_name_or_path")
    if not folders or fields.flag("create_new_adapter"):
        return fields
    path = fields.find(Path(folders[-1], "adapter_config.json"))
    if path is None:
        unmodelled.add("adapter_name_or_path", folders[-1], _UNSEEN_ADAPTER)
        return fields
    saved = commands.load(path)
    names = {"lora_rank": "r", "lora_target": "target_modules"}
    names |= {"additional_target": "modules_to_save"}
    return replace(fields, values=fields.values | {key: saved.get(names[key]) for key in names})


def _read_adapter(fields: Fields, found: keys.Found) -> None:
    found.settings["lora_rank"] = LORA_RANK
    if rank := fields.count("lora_rank"):
        found.state(lora_rank=rank)
    if targets := own_fields.listed(fields, "lora_target"):
        found.state(lora_target_modules=["all-linear"] if targets == ["all"] else targets)
    resized = ["embed_tokens", "lm_head"] * fields.flag("resize_vocab")
    if saved := own_fields.listed(fields, "additional_target") or resized:
        found.state(lora_modules_to_save=saved)


def _late_defaults(job: Job, hardware: Hardware) -> dict[str, Any]:
    return {"max_length": history.default_length(history.release_of(job))}
