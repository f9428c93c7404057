"""The torch engines. Importing this package imports torch and transformers."""

from collections.abc import Sequence

from vramplan.core import InputError, Job
from vramplan.devices.torch_counters import torch_problem
from vramplan.engine.backend import is_out_of_memory
from vramplan.engine.base import TorchEngine
from vramplan.engine.generator import Generator
from vramplan.engine.loading import load_model
from vramplan.engine.rater import Rater
from vramplan.engine.scorer import Scorer
from vramplan.engine.vllm_generator import VllmGenerator
from vramplan.frameworks.builtin.engines import uses_vllm
from vramplan.inputs.pretrained import TokenizerSource, load_tokenizer

__all__ = ["TorchEngine", "is_out_of_memory", "load_engine", "require_usable"]


def require_usable(devices: Sequence[str]) -> None:
    """Refuse a GPU that torch cannot use, before loading would blame the checkpoint."""
    for device in devices:
        if device != "cpu" and (problem := torch_problem(device)):
            raise InputError(problem)


def load_engine(job: Job, devices: Sequence[str]) -> TorchEngine | VllmGenerator:
    """The job's engine on `["cpu"]`, on `["cuda:0"]`, or split over several GPUs."""
    require_usable(devices)
    if uses_vllm(job):
        return VllmGenerator(job, load_tokenizer(TokenizerSource.of(job)), devices[0] == "cpu")
    model = load_model(job, devices)
    if job.kind == "generate":
        return Generator(job, model, load_tokenizer(TokenizerSource.of(job)))
    return Rater(job, model) if job.kind == "score" else Scorer(job, model)
