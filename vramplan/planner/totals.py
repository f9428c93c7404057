"""A whole run's time and cost, from the predicted step."""

from typing import NamedTuple

from vramplan.core import Hardware, Job, Prediction
from vramplan.core.epochs import Epochs

# NeMo RL's examples give this many steps to say that the epochs end the run.
_NO_LIMIT_STEPS = 1_000_000
_UNITS = {"generate": "row", "score": "row", "precompute": "row", "serve": "request"}


class Totals(NamedTuple):
    """Of so many steady steps: without start-up, validation or checkpoints."""

    steps: int
    """Or rows, or requests: see `unit`."""
    unit: str
    is_whole_run: bool
    """Otherwise the job does not say how long it is, and `steps` is an epoch or a round number."""
    seconds: float
    seconds_low: float
    seconds_high: float
    gpu_hours: float
    cost: float | None
    lacks: str
    """The option that would give the whole run's."""
    origin: str
    """How the rows bear on the steps: `3 epochs of 7,473 rows`."""

    @property
    def counted(self) -> str:
        """`1,000 steps`."""
        return _counted(self.steps, self.unit)

    @property
    def title(self) -> str:
        """`The run of 21 steps (3 epochs of 7,473 rows)`."""
        origin = f" ({self.origin})" if self.origin else ""
        return f"{'The run of' if self.is_whole_run else 'Every'} {self.counted}{origin}"


def totals(
    job: Job,
    hardware: Hardware,
    prediction: Prediction,
    price: float | None = None,
    epochs: Epochs | None = None,
) -> Totals | None:
    """`price` is of one GPU for an hour. None for a prediction from before they had a time."""
    seconds, low, high = (
        prediction.step_seconds,
        prediction.step_seconds_low,
        prediction.step_seconds_high,
    )
    if seconds is None or low is None or high is None:
        return None
    count, is_whole_run, origin = _length(job, hardware, epochs)
    gpu_hours = count * seconds * hardware.gpu_count / 3600
    return Totals(
        steps=count,
        unit=_UNITS.get(job.kind, "step"),
        is_whole_run=is_whole_run,
        seconds=count * seconds,
        seconds_low=count * low,
        seconds_high=count * high,
        gpu_hours=gpu_hours,
        cost=None if price is None else price * gpu_hours,
        origin=origin,
        lacks="" if is_whole_run else _how_to_count(job, epochs),
    )


def _how_to_count(job: Job, epochs: Epochs | None) -> str:
    """What gives the whole run's figures. A server has none."""
    if epochs and not job.settings.input_rows:
        return "--data FILE or --set input_rows=N"
    if job.applies("total_training_steps"):
        return "--set total_training_steps=N"
    return "--data FILE" if job.applies("input_rows") else ""


def _length(job: Job, hardware: Hardware, epochs: Epochs | None) -> tuple[int, bool, str]:
    """The steps, whether they are the whole run, and their origin."""
    rows = job.settings.input_rows
    if job.kind in _UNITS:
        return rows or 100_000, bool(rows), ""
    # The default of `total_training_steps` only sizes memory's growth, and is nobody's run.
    limit = job.given.get("total_training_steps", _NO_LIMIT_STEPS)
    counted = epochs or Epochs(1, yield_to_steps=True)
    if rows and (steps := counted.steps(job, hardware)) and steps < limit:
        origin = f"{_counted(counted.passes, 'epoch')} of {_counted(counted.rows(rows), 'row')}"
        return steps, epochs is not None, origin
    if limit >= _NO_LIMIT_STEPS:
        return 1000, False, ""
    may_end_sooner = epochs and not (rows or epochs.yield_to_steps)
    return limit, True, "at most; the data may run out" if may_end_sooner else ""


def _counted(count: float, unit: str) -> str:
    return f"{count:,.12g} {unit}{'s' * (count != 1)}"
