"""The trainers' space, over the strategies that one framework or release can be given."""

from collections.abc import Sequence

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks.trainer import space


def ladders(job: Job, hardware: Hardware, strategies: Sequence[str]) -> list[list[Tuning]]:
    if hardware.gpu_count == 1 or hardware.is_cpu or "strategy" in job.given:
        return space.ladders(job, hardware)
    return [
        [rung | {"strategy": strategy} for rung in ladder]
        for strategy in strategies
        for ladder in space.ladders(job.replace(strategy=strategy), hardware)
    ]
