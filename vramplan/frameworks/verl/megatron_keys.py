"""Megatron's settings as verl's keys, and back, where the table in `settings` does not suffice."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vramplan.core import Job, Settings
from vramplan.frameworks.verl.behaviour import behaviour
from vramplan.frameworks.verl.settings import (
    ACTOR,
    MEGATRON,
    MEGATRON_ONLY,
    MODEL,
    OPTIMIZER,
    REF,
    TRANSFORMER,
    of_critic,
)

ENGINE = "model_engine"
CPU_OPTIMIZER = f"{OPTIMIZER}.optimizer_cpu_offload"
LAYOUT = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
    *("expert_model_parallel_size", "expert_tensor_parallel_size"),
    "virtual_pipeline_model_parallel_size",
)
RECOMPUTATION = tuple(f"recompute_{name}" for name in ("granularity", "method", "num_layers"))
DEFAULTS: dict[str, Any] = {
    f"{model}.{key}": value
    for model in (ACTOR, "critic")
    for key, value in {
        "strategy": "megatron",
        "megatron.context_parallel_size": 1,
        "megatron.expert_model_parallel_size": 1,
        "megatron.sequence_parallel": True,
        "megatron.use_distributed_optimizer": True,
        "optim.override_optimizer_config.optimizer_cpu_offload": False,
    }.items()
} | {f"{MODEL}.lora.rank": 0}
"""Those that a new command leaves out."""

_OF_FSDP = (
    *(".fsdp_config.", "critic.fsdp.", ".ulysses_", ".enable_activation_offload"),
    *(".enable_gradient_checkpointing", ".lora_rank", "model.target_modules"),
)
_OF_MEGATRON = (".megatron.", ".override_optimizer_config.", ".use_precision_aware", ".lora.rank")
_ALWAYS_WRITTEN = (
    *("train_tp_size", "train_pp_size", "train_cp_size", "train_ep_size"),
    *("train_etp_size", "train_vpp_size", "tp_sequence_parallel", "distributed_optimizer"),
)


def belongs(key: str, is_megatron: bool) -> bool:
    """Whether a run on that training engine reads the key."""
    return not any(part in key for part in (_OF_FSDP if is_megatron else _OF_MEGATRON))


def is_open(key: str) -> bool:
    """Whether it goes to megatron-core as it is. Most such keys are not in verl's YAML."""
    return any(f".override_{group}_config." in key for group in ("transformer", "optimizer", "ddp"))


def is_chosen(value_of: Callable[[str], Any]) -> bool:
    return "megatron" in (value_of(ENGINE), value_of(f"{ACTOR}.strategy"))


def written(job: Job) -> dict[str, Any]:
    """What selects Megatron and lays the models out. The reference and critic follow the actor."""
    settings = job.settings
    named = {*_ALWAYS_WRITTEN, *MEGATRON_ONLY & {*job.given, *job.tool.implied(job.given)}}
    keys = {name: job.keys[name] for name in named if job.keys[name].written != "by_code"}
    values = {key.names[0]: getattr(settings, name) for name, key in keys.items()}
    values |= _state(settings) | _recomputation(settings)
    if job.kind == "ppo":
        critic = replace(settings, **of_critic(settings))
        own = values | _state(critic) | _recomputation(critic)
        values |= {twin(key): value for key, value in own.items() if key.startswith(ACTOR)}
    values |= {f"{REF}.megatron.{name}": values[f"{MEGATRON}.{name}"] for name in LAYOUT}
    values[f"{REF}.megatron.param_offload"] = behaviour(job).offloads_reference
    return values | {ENGINE: "megatron", f"{MODEL}.lora.rank": settings.lora_rank}


def twin(key: str) -> str:
    """The critic's key for one of the actor's."""
    return "critic" + key.removeprefix(ACTOR)


def read(value_of: Callable[[str], Any], kind: str) -> dict[str, Any]:
    """The settings that several keys decide together. verl recomputes nothing by default."""
    granularity, method, layers = (value_of(f"{TRANSFORMER}.{name}") for name in RECOMPUTATION)
    found: dict[str, Any] = {"strategy": "megatron", "gradient_checkpointing": bool(granularity)}
    if granularity == "selective":
        found["recompute_modules"] = value_of(f"{TRANSFORMER}.recompute_modules") or "core_attn"
    elif granularity and method == "block":
        found["recompute_layers"] = layers
    is_aware = value_of(f"{ACTOR}.optim.use_precision_aware_optimizer")
    if value_of(CPU_OPTIMIZER):
        found["optimizer_cpu_fraction"] = value_of(f"{OPTIMIZER}.optimizer_offload_fraction")
        is_overridden = value_of(f"{OPTIMIZER}.use_precision_aware_optimizer")
        found["precision_aware_optimizer"] = bool(is_aware or is_overridden)
    is_short = is_aware and value_of(f"{ACTOR}.optim.main_grads_dtype") not in (None, "fp32")
    if is_short and value_of(f"{MEGATRON}.override_ddp_config.grad_reduce_in_fp32") is None:
        found["fp32_gradients"] = False
    if kind == "ppo":
        recomputes = value_of(twin(f"{TRANSFORMER}.recompute_granularity"))
        found["critic_gradient_checkpointing"] = bool(recomputes)
    return {name: value for name, value in found.items() if value is not None}


def other_layouts(
    value_of: Callable[[str], Any], has_reference: bool, has_critic: bool
) -> dict[str, Any]:
    """The keys by which the reference or the critic is laid out unlike the actor."""
    return {
        key: value_of(key)
        for model in [REF] * has_reference + ["critic"] * has_critic
        for name in LAYOUT
        if (value_of(key := f"{model}.megatron.{name}") or 1)
        != (value_of(f"{MEGATRON}.{name}") or 1)
    }


def critics_departures(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keys by which the critic lacks a saving that it is counted with, as the actor has it."""
    granularity, method = f"{TRANSFORMER}.recompute_granularity", f"{TRANSFORMER}.recompute_method"
    counted: dict[str, Any] = {}
    if values.get(CPU_OPTIMIZER):
        counted = {
            k: values.get(k) for k in (CPU_OPTIMIZER, f"{OPTIMIZER}.optimizer_offload_fraction")
        }
    if values.get(twin(granularity)):
        is_whole = values.get(granularity) != "selective" and values.get(method) != "block"
        own = {granularity: "full", method: "uniform"} if is_whole else values
        counted |= {key: own.get(key) for key in (granularity, method)}
    return {twin(k): values.get(twin(k)) for k in counted if values.get(twin(k)) != counted[k]}


def _state(settings: Settings) -> dict[str, Any]:
    fraction = settings.optimizer_cpu_fraction
    on_cpu = {CPU_OPTIMIZER: True, f"{OPTIMIZER}.optimizer_offload_fraction": fraction}
    return {
        f"{MEGATRON}.param_offload": settings.parameter_offload,
        f"{MEGATRON}.optimizer_offload": settings.optimizer_offload,
        **(on_cpu if fraction else {CPU_OPTIMIZER: False}),
    }


def _recomputation(settings: Settings) -> dict[str, Any]:
    values: tuple[Any, ...] = ("full", "uniform", 1)
    if not settings.gradient_checkpointing or settings.recompute_layers == 0:
        values = (None, None, None)
    elif settings.recompute_modules:
        values = ("selective", None, None, settings.recompute_modules)
    elif settings.recompute_layers:
        values = ("full", "block", settings.recompute_layers)
    names = (*RECOMPUTATION, "recompute_modules")
    return {f"{TRANSFORMER}.{name}": value for name, value in zip(names, values, strict=False)}
