"""What can be tuned in each family of jobs, and how fast each choice is expected to be."""

from collections.abc import Sequence
from importlib import import_module
from typing import Protocol, cast

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.settings import Tuning

_MODULES = {
    "verl": "verl",
    "trl": "trainer",
    "nemo-rl": "trainer",
    "vllm": "serve",
    "builtin": "builtin",
}


class Space(Protocol):
    """A module of this package. It leaves alone whatever is in `job.given`."""

    def ladders(self, job: Job, hardware: Hardware) -> Sequence[Sequence[Tuning]]:
        """Every choice. Along one ladder, memory rises and time falls."""

    def side_ladders(self, job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
        """Batches of stages that rarely limit: raised on top of a tuning, as far as is safe."""

    def cost(self, job: Job, hardware: Hardware) -> float:
        """Expected time, comparable between tunings and cards for one job."""

    def why(self, job: Job, hardware: Hardware) -> str:
        """What makes these settings fast, in a sentence."""


def space_for(job: Job) -> Space:
    return cast(Space, import_module(f"{__name__}.{_MODULES[job.framework]}"))
