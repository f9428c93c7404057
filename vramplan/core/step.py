"""What one step of a job takes by the physics, before the fit and the user's measurements."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vramplan.core.footprint import Terms


class Phase(NamedTuple):
    """Work that a stage repeats on its slowest device: a training pass, a step of decoding."""

    stage: str
    repeats: float
    terms: Terms
    """Nominal seconds of one repeat, by the names in `memory.timing.terms`."""


class AssumedLength(NamedTuple):
    """What stands in for a mean length that the job does not give."""

    tokens: float
    cap_tokens: float


class Step(NamedTuple):
    """One optimizer step or RL step. Of a job that takes no steps, a row of a long input."""

    phases: Sequence[Phase]
    tokens: float
    """Over all devices. Of a row, those that its speed is counted in."""
    assumed: Mapping[str, AssumedLength] = {}
    """By the setting that would give it."""
    workers: int | None = None
    """Of a job that takes no steps: the copies of the model that share out its rows."""
    background: str | None = None
    """A stage that runs on GPUs of its own, while the others go on."""
    notes: Sequence[str] = ()
