"""The geometry of the charts. Positions are percentages, so they fit any width with sharp text."""

import math
from dataclasses import dataclass

from vramplan.core import Hardware, Plan, Prediction

COLOURS = 11  # classes c0 to c10 of the style sheet; smaller terms share the last
MOST_TICKS = 7
HEADROOM = 1.04
_SECONDS_IN = {"h": 3600, "min": 60, "s": 1}


@dataclass(frozen=True)
class Axis:
    """A scale from zero to `end`, with ticks at round numbers of a unit `unit_size` long."""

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


@dataclass(frozen=True)
class Segment:
    term: str
    mib: float
    start_mib: float
    drawn_mib: float


@dataclass(frozen=True)
class StageChart:
    """Memory by stage and term: one stacked bar for each stage."""

    axis: Axis
    bars: dict[str, list[Segment]]
    colours: dict[str, int]
    """Term to colour, the largest term first."""


def stage_chart(prediction: Prediction, hardware: Hardware) -> StageChart:
    terms = {
        stage: prediction.terms.get(stage) or {"total": mib}
        for stage, mib in prediction.stages.items()
    }
    largest_mib: dict[str, float] = {}
    for of_stage in terms.values():
        for term, mib in of_stage.items():
            largest_mib[term] = max(largest_mib.get(term, 0), abs(mib))
    shown = [term for term, mib in largest_mib.items() if mib >= 0.5]
    by_size = sorted(shown, key=largest_mib.__getitem__, reverse=True)
    # One order in every bar lines up what stays resident; the grey terms come last, together.
    order = sorted(shown, key=lambda term: by_size.index(term) >= COLOURS - 1)
    highest_mib = max(hardware.capacity_mib, prediction.peak_high_mib, *prediction.stages.values())
    return StageChart(
        axis=memory_axis(highest_mib),
        bars={stage: _stack(terms[stage], order, mib) for stage, mib in prediction.stages.items()},
        colours={term: min(rank, COLOURS - 1) for rank, term in enumerate(by_size)},
    )


def _stack(terms: dict[str, float], order: list[str], stage_mib: float) -> list[Segment]:
    """A bar's segments. They shrink by a negative correction, so that it ends at the total."""
    positive = {term: terms[term] for term in order if terms.get(term, 0) > 0}
    segments, start_mib = [], 0.0
    for term, mib in positive.items():
        drawn_mib = stage_mib * mib / sum(positive.values())
        segments.append(Segment(term, mib, start_mib, drawn_mib))
        start_mib += drawn_mib
    return segments


@dataclass(frozen=True)
class Line:
    device: str
    peak_mib: int
    path: str
    """SVG path data in a box of 100 by 100. Steps, since each value is the peak of an interval."""


@dataclass(frozen=True)
class TimeChart:
    """Memory over time: one line for each device."""

    time: Axis
    memory: Axis
    lines: list[Line]


def time_chart(plan: Plan) -> TimeChart | None:
    if plan.timeline is None or not any(plan.timeline.device_mib):
        return None
    step_seconds, all_mib = plan.timeline.step_seconds, plan.timeline.device_mib
    time = time_axis(step_seconds * max(map(len, all_mib)))
    memory = memory_axis(max(plan.hardware.capacity_mib, *map(max, filter(None, all_mib))))
    is_cpu, named = plan.hardware.is_cpu, dict(enumerate(plan.hardware.devices))
    lines = []
    for index, levels_mib in enumerate(all_mib):
        steps = "".join(
            f"V{100 - memory.percent(mib):.2f}H{time.percent((step + 1) * step_seconds)}"
            for step, mib in enumerate(levels_mib)
        )
        device = f"worker {index}" if is_cpu else named.get(index, f"GPU {index}")
        lines.append(Line(device, max(levels_mib, default=0), f"M0 100{steps}"))
    return TimeChart(time, memory, lines)
