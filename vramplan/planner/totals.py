"""A whole run's time and cost, from the predicted step."""

from typing import NamedTuple

from vramplan.core import Hardware, Job, Prediction

# NeMo RL's examples give this many steps to say that the epochs end the run.
_NO_LIMIT_STEPS = 1_000_000
_UNITS = {"generate": "row", "score": "row", "precompute": "row", "serve": "request"}


class Totals(NamedTuple):
    """Of so many steady steps: without start-up, validation or checkpoints."""

    steps: int
    """Or rows, or requests: see `unit`."""
    unit: str
    is_whole_run: bool
    """Otherwise the job does not say how long it is, and `steps` is a round number."""
    seconds: float
    seconds_low: float
    seconds_high: float
    gpu_hours: float
    cost: float | None

    @property
    def counted(self) -> str:
        """`1,000 steps`."""
        return f"{self.steps:,} {self.unit}{'s' * (self.steps != 1)}"


def totals(
    job: Job, hardware: Hardware, prediction: Prediction, price: float | None = None
) -> Totals | None:
    """`price` is of one GPU for an hour. None for a prediction from before they had a time."""
    seconds, low, high = (
        prediction.step_seconds,
        prediction.step_seconds_low,
        prediction.step_seconds_high,
    )
    if seconds is None or low is None or high is None:
        return None
    known = _length(job)
    count = known or (100_000 if job.kind in _UNITS else 1000)
    gpu_hours = count * seconds * hardware.gpu_count / 3600
    return Totals(
        steps=count,
        unit=_UNITS.get(job.kind, "step"),
        is_whole_run=bool(known),
        seconds=count * seconds,
        seconds_low=count * low,
        seconds_high=count * high,
        gpu_hours=gpu_hours,
        cost=None if price is None else price * gpu_hours,
    )


def how_to_count(job: Job) -> str:
    """What gives the whole run's figures. A server has none."""
    if job.applies("total_training_steps"):
        return "--set total_training_steps=N"
    return "--data FILE" if job.applies("input_rows") else ""


def _length(job: Job) -> int | None:
    """The default of `total_training_steps` only sizes memory's growth, and is nobody's run."""
    steps: int | None = job.given.get("total_training_steps")
    return steps if steps and steps < _NO_LIMIT_STEPS else job.settings.input_rows
