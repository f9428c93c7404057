"""The time of a step in LLaMA-Factory's trainers."""

from vramplan.core import Hardware, Job
from vramplan.core.step import Step
from vramplan.frameworks.llama_factory import model, v1
from vramplan.frameworks.trainer import timing


def step(job: Job, hardware: Hardware) -> Step:
    job = model.as_stored(v1.as_run(job, hardware), hardware)
    return timing.step(job, hardware, timing.trained_model(job, hardware, model.habits(job)))
