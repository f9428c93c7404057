"""verl's keys as settings: those of the table, and those that several keys decide together."""

from typing import Any

from vramplan.core import DECLARATIONS, InputError, spelling
from vramplan.frameworks.verl import history, megatron_keys, placement_keys
from vramplan.frameworks.verl.compose import Composed
from vramplan.frameworks.verl.settings import (
    ACTOR,
    MEGATRON,
    OPTIMIZER,
    REWARD,
    ROLLOUT,
    TEACHER,
    TRANSFORMER,
)
from vramplan.launch.keys import Found, read

_DECIDING = {
    **{f"{TRANSFORMER}.{name}": "gradient_checkpointing" for name in megatron_keys.RECOMPUTATION},
    f"{TRANSFORMER}.recompute_modules": "recompute_modules",
    f"{OPTIMIZER}.optimizer_offload_fraction": "optimizer_cpu_fraction",
    megatron_keys.CPU_OPTIMIZER: "optimizer_cpu_fraction",
    megatron_keys.ENGINE: "strategy",
    f"{REWARD}.enable": "reward_model",
}
_ASSUMED: dict[str, Any] = {
    f"{MEGATRON}.use_megatron_fsdp": False,
    f"{MEGATRON}.dynamic_context_parallel": False,
    f"{ACTOR}.optim.exp_avg_dtype": "fp32",
    f"{ACTOR}.optim.exp_avg_sq_dtype": "fp32",
    f"{REWARD}.rollout.free_cache_engine": True,
    f"{REWARD}.rollout.enforce_eager": True,
    f"{TEACHER}.inference.enforce_eager": True,
}
"""As `keys.UNMODELLED`, of the parts that a run may lack."""


def read_keys(kind: str) -> set[str]:
    """Every key that `settings` takes in, or that `departures` watches."""
    own = {
        *_DECIDING,
        *(name for key in spelling.keys(kind, "verl").values() for name in key.names),
    }
    twins = {megatron_keys.twin(key) for key in own if megatron_keys.is_open(key)}
    return own | twins | placement_keys.READ | {placement_keys.BACKEND}


def idles(composed: Composed, key: str) -> bool:
    """Whether the key is of a training engine or a model that this run does not have."""
    if key.startswith(TEACHER):
        return not composed.get("distillation.enabled")
    if key.startswith(REWARD) and key not in _DECIDING:
        return not composed.get(f"{REWARD}.enable")
    return not megatron_keys.belongs(key, megatron_keys.is_chosen(composed.get))


def settings(kind: str, composed: Composed) -> Found:
    def value_of(key: str) -> Any:
        return None if idles(composed, key) else composed.values.get(key)

    doubts = {key: why for key, why in composed.doubts.items() if not idles(composed, key)}
    found = read(kind, "verl", value_of, doubts, composed.spelt)
    placed, unresolved = placement_keys.read(value_of, doubts, kind)
    derived = {name: value for name, value in placed.items() if name not in found.settings}
    found.unresolved |= unresolved
    table = spelling.keys(kind, "verl")
    found.stated = {n for n in found.stated if not composed.stated.isdisjoint(table[n].names)}
    if value_of(f"{REWARD}.enable") and "reward_model" not in found.settings:
        found.unresolved.setdefault("reward_model", f"{REWARD}.model_path is not set")
    if megatron_keys.is_chosen(composed.get):
        derived |= megatron_keys.read(value_of, kind)
        found.settings.pop("critic_strategy", None)
        found.unresolved.pop("critic_strategy", None)
    for name, value in derived.items():
        try:
            found.state(**{name: DECLARATIONS[name].read(value, name)})
        except InputError as error:
            found.unresolved[name] = str(error)
    found.unresolved |= {_DECIDING[k]: f"{k}: {why}" for k, why in doubts.items() if k in _DECIDING}
    if found.settings.get("lora_target_modules") == ("all-linear",):
        del found.settings["lora_target_modules"]
    # Neither changes a peak by enough to hold up a verdict.
    for name in ("total_training_steps", "dataloader_num_workers"):
        found.unresolved.pop(name, None)
    return found


def departures(kind: str, composed: Composed) -> dict[str, Any]:
    """What Megatron, a reward model or a teacher is told, and `settings` does not carry."""
    values = {key: value for key, value in composed.values.items() if not idles(composed, key)}
    found = {k: values[k] for k, usual in _ASSUMED.items() if values.get(k) not in (None, usual)}
    backend = values.get(placement_keys.BACKEND) or "naive"
    if backend != "naive" and not (backend == "nccl" and composed.get(f"{ROLLOUT}.nnodes")):
        found[placement_keys.BACKEND] = backend
    if megatron_keys.is_chosen(composed.get):
        layers = f"{TRANSFORMER}.recompute_num_layers"
        if values.get(f"{TRANSFORMER}.recompute_method") == "uniform" and values.get(layers) != 1:
            found[layers] = values.get(layers)
        if kind == "ppo":
            found |= megatron_keys.critics_departures(values)
        # Older workers build every model in the actor's layout, whatever its own keys say.
        if not composed.is_before(history.ENGINE_WORKERS):
            found |= megatron_keys.other_layouts(
                composed.get, composed.has_reference, kind == "ppo"
            )
    if values.get("distillation.enabled"):
        teachers = (key for key in values if key.startswith("distillation.teacher_models."))
        others = (key for key in teachers if not key.startswith(f"{TEACHER}."))
        found |= {key: values[key] for key in others if key.endswith(".model_path")}
        if "topk" in str(values.get(mode := "distillation.distillation_loss.loss_mode")):
            found[mode] = values[mode]
        found |= {} if kind == "grpo" else {"distillation.enabled": True}
    return found
