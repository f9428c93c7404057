"""The torch engines. Importing this package imports torch and transformers."""

from collections.abc import Sequence

from vramplan.core import Job
from vramplan.engine.backend import is_out_of_memory
from vramplan.engine.base import TorchEngine
from vramplan.engine.generator import Generator
from vramplan.engine.loading import load_model
from vramplan.engine.rater import Rater
from vramplan.engine.scorer import Scorer
from vramplan.inputs.pretrained import TokenizerSource, load_tokenizer

__all__ = ["TorchEngine", "is_out_of_memory", "load_engine"]


def load_engine(job: Job, devices: Sequence[str]) -> TorchEngine:
    """The job's engine on `["cpu"]`, on `["cuda:0"]`, or split over several GPUs."""
    model = load_model(job, devices)
    if job.kind == "generate":
        return Generator(job, model, load_tokenizer(TokenizerSource.of(job)))
    return Rater(job, model) if job.kind == "score" else Scorer(job, model)
