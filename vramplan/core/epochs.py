"""How often a file's job passes over its data, which with the rows gives the run's length."""

import math
from typing import Any, NamedTuple

from vramplan.core import Hardware, Job
from vramplan.core.settings import declare


class Epochs(NamedTuple):
    passes: float
    most_rows: float = math.inf
    held_out: float = 0
    """For validation: a share of the rows, or their number."""
    yield_to_steps: bool = False
    """Whether a number of steps overrides them. Otherwise the first to run out ends the run."""

    def rows(self, input_rows: int) -> int:
        """Those that are trained on."""
        rows = int(min(input_rows, self.most_rows))
        held_out = self.held_out if self.held_out >= 1 else math.ceil(self.held_out * rows)
        return max(0, rows - int(held_out))

    def steps(self, job: Job, hardware: Hardware) -> int | None:
        """None where the rows are not known, or do not decide."""
        is_overridden = self.yield_to_steps and "total_training_steps" in job.given
        if is_overridden or not job.settings.input_rows:
            return None
        in_one = job.tool.epoch_steps(job, hardware, self.rows(job.settings.input_rows))
        return math.ceil(self.passes * in_one) if in_one else None


def epochs_of(
    passes: Any, most_rows: Any = None, held_out: Any = None, *, yield_to_steps: bool = False
) -> Epochs | None:
    """From a file's values. One that is no number costs the run's time, and never the verdict."""
    number = declare.number(-1)
    try:
        count, most, held = number(passes), number(most_rows or 0), number(held_out or 0)
    except ValueError:
        return None
    found = Epochs(count, most if most > 0 else math.inf, max(0, held), yield_to_steps)
    return found if count > 0 else None
