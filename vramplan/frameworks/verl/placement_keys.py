"""The GPUs of rollouts, of a reward model and of a teacher as verl's keys, and back."""

from collections.abc import Callable, Mapping
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.frameworks.verl import placement
from vramplan.frameworks.verl.settings import REWARD, ROLLOUT, TEACHER

HYBRID = "actor_rollout_ref.hybrid_engine"
MODE = "trainer.v1.trainer_mode"
BACKEND = f"{ROLLOUT}.checkpoint_engine.backend"
_USUAL_NODE_GPUS, _USUAL_SCORER_TP_SIZE = 8, 2
_GROUPS = {"rollout_gpus": ROLLOUT, "reward_gpus": REWARD, "teacher_gpus": "distillation"}
_ASYNC_HYBRIDS = (
    "async_training.use_trainer_do_validate",
    "async_training.use_dynamic_resource_scheduling",
)
READ = {f"{group}.{key}" for group in _GROUPS.values() for key in ("nnodes", "n_gpus_per_node")}


def written(job: Job, hardware: Hardware, actor_path: str) -> dict[str, Any]:
    """Rollouts on their own GPUs are the V1 trainer's `separate_async`, synced once a batch."""
    settings = job.settings
    values: dict[str, Any] = {}
    for name, count in placement.pools(vars(settings)).items():
        group, pool = _GROUPS[name], placement.part(hardware, count)
        values |= {f"{group}.nnodes": pool.nodes, f"{group}.n_gpus_per_node": pool.gpus_per_node}
    if settings.rollout_gpus:
        mini_batch = settings.ppo_mini_batch_size or settings.train_batch_size
        updates = settings.train_batch_size // mini_batch
        values |= {MODE: "separate_async", "trainer.v1.separate_async.parameter_sync_step": updates}
        values |= {HYBRID: bool(settings.hybrid_engine), BACKEND: "nccl"}
    if settings.reward_model:
        values |= {f"{REWARD}.enable": True, f"{REWARD}.rollout.name": settings.rollout_engine}
        values[f"{REWARD}.enable_resource_pool"] = bool(settings.reward_gpus)
        values[job.keys["reward_tp_size"].names[0]] = settings.reward_tp_size
    if settings.distills:
        values[f"{TEACHER}.model_path"] = settings.teacher_model or actor_path
        values[job.keys["teacher_tp_size"].names[0]] = settings.teacher_tp_size
    return values


def read(
    value_of: Callable[[str], Any], doubts: Mapping[str, str], kind: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """The pools' sizes and verl's defaults for their engines; and those not known, with why."""
    teaches = kind == "grpo" and bool(value_of("distillation.enabled"))
    rewards = bool(value_of(f"{REWARD}.enable"))
    made = ["rollout_gpus"] + ["teacher_gpus"] * teaches
    made += ["reward_gpus"] * bool(rewards and value_of(f"{REWARD}.enable_resource_pool"))
    found: dict[str, Any] = {}
    unresolved = {}
    for name in made:
        keys = (f"{_GROUPS[name]}.nnodes", f"{_GROUPS[name]}.n_gpus_per_node")
        usual = value_of("trainer.n_gpus_per_node") if name == "rollout_gpus" else None
        nodes, each = value_of(keys[0]) or 0, value_of(keys[1]) or usual or _USUAL_NODE_GPUS
        if key := next((key for key in keys if key in doubts and (nodes or key == keys[0])), None):
            unresolved[name] = f"{key}: {doubts[key]}"
        elif nodes and not all(type(count) is int and count > 0 for count in (nodes, each)):
            unresolved[name] = f"{keys[0]}={nodes} with {keys[1]}={each} is not a count"
        elif nodes:
            found[name] = nodes * each
    is_hybrid = value_of(MODE) == "separate_async" and value_of(HYBRID) is not False
    if is_hybrid or any(map(value_of, _ASYNC_HYBRIDS)):
        found["hybrid_engine"] = True
    scorers = ["reward"] * rewards + ["teacher"] * teaches
    return found | {f"{role}_tp_size": _USUAL_SCORER_TP_SIZE for role in scorers}, unresolved
