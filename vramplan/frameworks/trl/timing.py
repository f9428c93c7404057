"""The time of a step in TRL's trainers."""

from vramplan.core import Hardware, Job
from vramplan.core.step import Step
from vramplan.frameworks.trainer import timing
from vramplan.frameworks.trl import releases


def step(job: Job, hardware: Hardware) -> Step:
    job = releases.with_its_precision(job, hardware)
    policy = timing.trained_model(job, hardware, releases.habits(job, hardware))
    is_chunked = releases.loss_head(job) in ("chunks", "tiles")
    return timing.step(job, hardware, policy._replace(recomputes_head=is_chunked))
