"""How often a file's job passes over its data, which with the rows gives the run's length."""

import math
from typing import Annotated, Any

import msgspec

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.settings import declare


class Epochs(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    passes: Annotated[float, msgspec.Meta(gt=0, le=declare.MAX_COUNT)]
    most_rows: Annotated[int, msgspec.Meta(gt=0)] | None = None
    held_out: Annotated[float, msgspec.Meta(ge=0, le=declare.MAX_COUNT)] = 0
    """For validation: a share of the rows, or their number."""
    yield_to_steps: bool = False
    """Whether a number of steps overrides them. Otherwise the first to run out ends the run."""

    def rows(self, input_rows: int) -> int:
        """Those that are trained on."""
        rows = min(input_rows, self.most_rows or input_rows)
        held_out = self.held_out if self.held_out >= 1 else math.ceil(self.held_out * rows)
        return max(0, rows - int(held_out))

    def steps(self, job: Job, hardware: Hardware) -> int | None:
        """None where the rows are not known, or do not decide; 0 where they fill no batch."""
        is_overridden = self.yield_to_steps and "total_training_steps" in job.given
        if is_overridden or not job.settings.input_rows:
            return None
        in_one = job.tool.epoch_steps(job, hardware, self.rows(job.settings.input_rows))
        return None if in_one is None else math.ceil(self.passes * in_one)


def epochs_of(
    passes: Any, most_rows: Any = None, held_out: Any = None, *, yield_to_steps: bool = False
) -> Epochs | None:
    """From a file's values. One that is no number costs the run's time, and never the verdict."""
    number = declare.number(-1)
    try:
        count, most, held = number(passes), number(most_rows or 0), number(held_out or 0)
    except ValueError:
        return None
    found = Epochs(count, int(most) if most >= 1 else None, max(0, held), yield_to_steps)
    return found if count > 0 else None
