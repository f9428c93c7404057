"""Which of a job's GPUs train, and which only generate, score or teach."""

from collections.abc import Iterator, Mapping
from typing import Any

from vramplan.core import Hardware, Settings

POOLS = ("rollout_gpus", "reward_gpus", "teacher_gpus")
_POOLS_MODEL = {"reward_gpus": "reward_model", "teacher_gpus": "distills"}


def pools(settings: Mapping[str, Any]) -> dict[str, int]:
    """The GPUs beside the trainer's, by their setting. A pool without its model is not made."""
    made = (name for name in POOLS if settings.get(_POOLS_MODEL.get(name, name)))
    return {name: settings[name] for name in made if settings.get(name)}


def separate_gpus(settings: Mapping[str, Any]) -> int:
    return sum(pools(settings).values())


def trainer_gpus(settings: Settings, gpu_count: int) -> int:
    return max(1, gpu_count - separate_gpus(vars(settings)))


def of_trainer(settings: Settings, hardware: Hardware) -> Hardware:
    return part(hardware, trainer_gpus(settings, hardware.gpu_count))


def of_rollouts(settings: Settings, hardware: Hardware) -> Hardware:
    count = settings.rollout_gpus
    return part(hardware, count) if count else of_trainer(settings, hardware)


def shares_gpus(settings: Settings) -> bool:
    """Whether the trainer's GPUs hold an engine."""
    return not settings.rollout_gpus or bool(settings.hybrid_engine)


def part(hardware: Hardware, count: int) -> Hardware:
    """That many of the GPUs, spread evenly over as few of the nodes as hold them."""
    if count == hardware.gpu_count:
        return hardware
    most = min(count, hardware.gpus_per_node)
    on_each = next(size for size in range(most, 0, -1) if count % size == 0)
    return hardware.replace(gpu_count=count, nodes=count // on_each, devices=())


def problems(settings: Settings, hardware: Hardware) -> Iterator[str]:
    taken = pools(vars(settings))
    if sum(taken.values()) >= hardware.gpu_count:
        listing = " and ".join(f"{name} ({count})" for name, count in taken.items())
        yield f"Of the {hardware.gpu_count} GPUs, {listing} leave none to train on. Add GPUs."
    if settings.distills and not settings.teacher_gpus:
        yield "verl serves a teacher on GPUs of its own. Set teacher_gpus."
    if settings.rollout_gpus and settings.reward_model and not settings.reward_gpus:
        yield "Beside rollouts on their own GPUs, a reward model needs its own. Set reward_gpus."
