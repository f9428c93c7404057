"""Scales for the charts. Positions are percentages, so a chart fits any width with sharp text."""

import math
from dataclasses import dataclass

MOST_TICKS = 7
HEADROOM = 1.04
_SECONDS_IN = {"h": 3600, "min": 60, "s": 1}


@dataclass(frozen=True)
class Axis:
    """From zero to `end`, with ticks at round numbers of a unit that is `unit_size` long."""

    end: float
    unit: str
    unit_size: float

    def percent(self, value: float) -> float:
        return round(100 * min(max(value / self.end, 0), 1), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        span = self.end / self.unit_size
        decade = 10 ** math.floor(math.log10(span / MOST_TICKS))
        step = next(
            decade * factor for factor in (1, 2, 5, 10) if span < MOST_TICKS * decade * factor
        )
        values = (step * count for count in range(int(span / step) + 1))
        return [(self.percent(value * self.unit_size), f"{value:g}") for value in values]


def memory_axis(highest_mib: float) -> Axis:
    end_mib = max(highest_mib, 1) * HEADROOM
    return Axis(end_mib, "GiB", 1024) if highest_mib >= 2048 else Axis(end_mib, "MiB", 1)


def time_axis(seconds: float) -> Axis:
    unit = next((unit for unit, size in _SECONDS_IN.items() if seconds >= 3 * size), "s")
    return Axis(max(seconds, 0.01), unit, _SECONDS_IN[unit])
