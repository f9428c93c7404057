"""The trainers' space, sharded with DeepSpeed as LLaMA-Factory's own examples are."""

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks.trainer import strategies
from vramplan.frameworks.trainer.space import handicap, side_ladders, why

__all__ = ["handicap", "ladders", "side_ladders", "why"]


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    """No override turns off the user's own FSDP or DeepSpeed, so the search stays within it."""
    own = (job.settings.configured_sharding or ("ddp",))[0]
    if job.settings.v1_trainer:
        searched = [own] if own.startswith("zero") else ["ddp", "fsdp2"]
        return strategies.ladders(job, hardware, searched)
    searched = [own] if own.startswith("fsdp") else list(dict.fromkeys([own, "zero2", "zero3"]))
    return strategies.ladders(job, hardware, searched)
