"""How much wall time and how many launches a probe may spend."""

import time
from dataclasses import dataclass, field

from vramplan.core import InputError

WIND_DOWN_SECONDS = 0.5
"""Kept back to stop a trial and save the plan."""


@dataclass(frozen=True)
class Budget:
    seconds: float = float("inf")
    attempts: int | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.attempts is not None and self.attempts < 0:
            raise InputError(f"The number of attempts cannot be {self.attempts}. Give 1 or more.")

    @property
    def spent_seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def left_seconds(self) -> float:
        """For trials; zero or less once they must stop."""
        return self.seconds - WIND_DOWN_SECONDS - self.spent_seconds
