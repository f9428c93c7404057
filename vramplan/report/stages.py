"""Memory by stage and term: one stacked bar for each stage."""

from dataclasses import dataclass

from vramplan.core import Hardware, Prediction
from vramplan.report.axis import Axis, memory_axis

COLOURS = 11  # classes c0 to c10 of the style sheet; smaller terms share the last


@dataclass(frozen=True)
class Segment:
    term: str
    mib: float
    start_mib: float
    drawn_mib: float


@dataclass(frozen=True)
class StageChart:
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
    """A fitted correction can be negative; the rest then shrink, so the bar ends at the total."""
    positive = {term: terms[term] for term in order if terms.get(term, 0) > 0}
    segments, start_mib = [], 0.0
    for term, mib in positive.items():
        drawn_mib = stage_mib * mib / sum(positive.values())
        segments.append(Segment(term, mib, start_mib, drawn_mib))
        start_mib += drawn_mib
    return segments
