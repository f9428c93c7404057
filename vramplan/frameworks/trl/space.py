"""The trainers' space, with FSDP1 where no field asks for FSDP2."""

from vramplan.core import Hardware, Job, Tuning
from vramplan.frameworks.trainer import space, strategies, write_sharding
from vramplan.frameworks.trainer.space import handicap, side_ladders, why

__all__ = ["handicap", "ladders", "side_ladders", "why"]


def ladders(job: Job, hardware: Hardware) -> list[list[Tuning]]:
    if write_sharding.can_ask_for_fsdp2(job) or "fsdp2" in (job.settings.configured_sharding or ()):
        return space.ladders(job, hardware)
    return strategies.ladders(job, hardware, ("ddp", "fsdp"))
