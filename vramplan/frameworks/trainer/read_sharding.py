"""How a trainer's config spreads over GPUs: by its own fields, a DeepSpeed file or accelerate's."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError
from vramplan.core.yaml_files import load_yaml
from vramplan.frameworks.trainer.fields import Fields
from vramplan.frameworks.trainer.unmodelled import UNBOUNDED, Unmodelled

BATCH_FACTORS = {"actor_micro_batch", "gradient_accumulation_steps"}
# The configs that TRL ships for `--accelerate_config NAME`, and their process counts.
_BUNDLED = {
    "single_gpu": ("ddp", 1),
    "multi_gpu": ("ddp", 8),
    "fsdp1": ("fsdp", 8),
    "fsdp2": ("fsdp2", 8),
    "zero1": ("zero1", 8),
    "zero2": ("zero2", 8),
    "zero3": ("zero3", 8),
}
_FULL_SHARDING = {"true", "1", "full_shard"}
# The sizes that are modelled, which are DeepSpeed's defaults. `auto` gives less than these.
_ZERO_SIZES = {
    "reduce_bucket_size": 5e8,
    "allgather_bucket_size": 5e8,
    "stage3_max_live_parameters": 1e9,
    "sub_group_size": 1e9,
    "zero_hpz_partition_size": 1,
}
# One more of the buckets that the peak holds already, beside a whole model.
_SECOND_BUCKET = 0.15
_NAMES_SHARDING = re.compile(r"fsdp|deepspeed|zero_?[123]", re.IGNORECASE)
_OFFLOADED = ("param", "optimizer")
_SWITCHES = ("parameter_offload", "optimizer_offload", "gradient_checkpointing")
_REPLICATED = {"strategy": "ddp", "parameter_offload": False, "optimizer_offload": False}


@dataclass
class Layout:
    """The sharding settings and GPUs that a config asks for."""

    settings: dict[str, Any] = field(default_factory=_REPLICATED.copy)
    gpu_count: int | None = None
    nodes: int | None = None
    unmodelled: Unmodelled = field(default_factory=Unmodelled)
    unresolved: dict[str, str] = field(default_factory=dict)
    fixes_batch: bool = False
    """Whether a DeepSpeed config has numbers for it, which transformers' must then equal."""

    @property
    def stated(self) -> set[str]:
        return set(self.settings) if "configured_sharding" in self.settings else set()

    @property
    def kept(self) -> set[str]:
        """The settings that no appended argument can undo."""
        sharding = set(_REPLICATED) if "configured_sharding" in self.settings else set()
        return sharding | BATCH_FACTORS if self.fixes_batch else sharding


def read_layout(fields: Fields, fsdp_version: int, has_adapter: bool) -> Layout:
    """`fsdp_version` is what the `fsdp` field gives in this release of transformers.

    Those that give FSDP1 wrap the layers only if asked to, or for an adapter.
    """
    layout = launched = _accelerate(fields)
    if fields.get("deepspeed"):
        layout = _deepspeed(fields, "deepspeed")
    elif fields.get("fsdp"):
        words = " ".join(fields.words("fsdp")).lower().split()
        layout = _fsdp(fields, words, fsdp_version)
        wraps = fsdp_version == 2 or has_adapter or "fsdp" in launched.settings.get("strategy", "")
        if not (wraps or "auto_wrap" in words):
            layout.unmodelled.add("fsdp", f"{' '.join(words)} without auto_wrap")
    strategy = layout.settings.get("strategy", "ddp")
    if strategy in ("fsdp", "fsdp2"):
        accumulation = fields.mapping("accelerator_config").mapping("gradient_accumulation_kwargs")
        layout.settings["sync_each_batch"] = accumulation.flag("sync_each_batch")
    if strategy != "ddp":
        layout.settings["configured_sharding"] = [strategy, *filter(layout.settings.get, _SWITCHES)]
    nodes = (fields.count(key) for key in ("nnodes", "num_machines", "num_nodes"))
    layout.nodes = next(filter(None, nodes), launched.nodes)
    is_counted = fields.get("nproc_per_node") not in ("auto", "gpu")
    per_node = (fields.count("nproc_per_node") if is_counted else None) or fields.count("num_gpus")
    gpus = per_node * (layout.nodes or 1) if per_node else fields.count("num_processes")
    layout.gpu_count = gpus or launched.gpu_count
    return layout


def launcher_notes(path: Path, settings: Mapping[str, Any]) -> list[str]:
    """Where a YAML names no sharding, but its name or its project's folders suggest one."""
    folders = (above / "accelerate_configs" for above in path.absolute().parents[:4])
    folder = next(filter(os.path.isdir, folders), None)
    if "configured_sharding" in settings or not (folder or _NAMES_SHARDING.search(path.stem)):
        return []
    config = f"a config of {folder}" if folder else "a config of accelerate"
    return [
        "This file names no sharding, so it is judged with the whole model on each GPU. If it is "
        f"started with {config}, check that command, or give --set strategy=zero3, fsdp or fsdp2."
    ]


def _missing(key: str, name: object) -> Layout:
    return Layout({}, unresolved={"strategy": f"{key} names {name}, which is not here"})


def _accelerate(fields: Fields) -> Layout:
    key = "accelerate_config" if fields.get("accelerate_config") else "config_file"
    name = str(fields.get(key, ""))
    if not name:
        return Layout()
    path = fields.find(name)
    if path is None and name in _BUNDLED:
        strategy, gpus = _BUNDLED[name]
        return Layout(_REPLICATED | {"strategy": strategy}, gpus)
    if path is None:
        return _missing(key, name)
    config = Fields({key: load_yaml(path)}, path.parent, fields.working_folder).mapping(key)
    distributed_type = str(config.get("distributed_type")).upper()
    if distributed_type == "MEGATRON_LM" or config.get("parallelism_config"):
        raise CannotJudgeError(f"{path} asks for Megatron or model parallelism: not modelled.")
    layout = Layout()
    if distributed_type == "FSDP":
        layout = _fsdp(config, [], default_version=1)
    elif distributed_type == "DEEPSPEED":
        layout = _accelerate_deepspeed(config.mapping("deepspeed_config"))
    layout.gpu_count, layout.nodes = config.count("num_processes"), config.count("num_machines")
    return layout


def _fsdp(fields: Fields, words: list[str], default_version: int) -> Layout:
    """FSDP's layout. `words` are the older way to say it: `fsdp: full_shard auto_wrap offload`."""
    source = fields.get("fsdp_config")
    if isinstance(source, str) and not source.startswith("{") and not fields.find(source):
        return _missing("fsdp_config", source)
    given = fields.mapping("fsdp_config").values
    config = replace(fields, values={str(key).removeprefix("fsdp_"): given[key] for key in given})
    partial = [word for word in words if "shard" in word and word != "full_shard"]
    sharding = config.get("reshard_after_forward", config.get("sharding_strategy", True))
    if partial or str(sharding).lower() not in _FULL_SHARDING:
        asked = partial[0] if partial else f"reshard_after_forward={sharding}"
        raise CannotJudgeError(f"FSDP is modelled with full sharding only, not with {asked}.")
    offloads = "offload" in words or config.flag("cpu_offload") or config.flag("offload_params")
    settings = _REPLICATED | {
        "strategy": "fsdp2" if config.number("version", default_version) == 2 else "fsdp",
        "parameter_offload": offloads,
    }
    if config.flag("activation_checkpointing"):
        settings["gradient_checkpointing"] = True
    policy = config.get("auto_wrap_policy", "TRANSFORMER_BASED_WRAP")
    layout = Layout(settings)
    if str(policy).upper() != "TRANSFORMER_BASED_WRAP":
        layout.unmodelled.add("auto_wrap_policy", policy)
    return layout


def _deepspeed(fields: Fields, key: str) -> Layout:
    source = fields.get(key)
    if isinstance(source, str) and not source.startswith("{") and not fields.find(source):
        return _missing(key, source)
    zero = fields.mapping(key).mapping("zero_optimization")
    devices = (zero.mapping(f"offload_{part}").get("device") for part in _OFFLOADED)
    layout = _zero(zero.number("stage", 0), *devices)
    sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    layout.fixes_batch = any(fields.mapping(key).get(name, "auto") != "auto" for name in sizes)
    if fields.mapping(key).mapping("tensor_parallel").number("autotp_size", 0) > 1:
        raise CannotJudgeError("DeepSpeed's tensor parallelism is not modelled.")
    for name, modelled in _ZERO_SIZES.items():
        size = 0 if zero.get(name) == "auto" else zero.number(name, modelled)
        if size != modelled:
            growth = 0 if size < modelled else UNBOUNDED
            layout.unmodelled.add(f"zero_optimization.{name}", zero.get(name), growth)
    if zero.number("stage", 0) < 3 and zero.flag("overlap_comm"):
        layout.unmodelled.add("zero_optimization.overlap_comm", True, _SECOND_BUCKET)
    for name in zero.values:
        if "quantized" in str(name) and zero.is_on(name):
            layout.unmodelled.add(f"zero_optimization.{name}", zero.get(name))
    return layout


def _accelerate_deepspeed(config: Fields) -> Layout:
    if config.get("deepspeed_config_file"):
        return _deepspeed(config, "deepspeed_config_file")
    devices = (config.get(f"offload_{part}_device") for part in _OFFLOADED)
    return _zero(config.number("zero_stage", 2), *devices)


def _zero(stage: float, parameter_device: object, optimizer_device: object) -> Layout:
    if stage not in (1, 2, 3):
        raise CannotJudgeError(f"DeepSpeed is modelled at ZeRO stages 1 to 3, not {stage:g}.")
    offloads = {
        "parameter_offload": stage == 3 and parameter_device in ("cpu", "nvme"),
        "optimizer_offload": optimizer_device in ("cpu", "nvme"),
    }
    return Layout({"strategy": f"zero{stage:g}", **offloads})
