"""How far a job lies from the runs that a fit has seen."""

import math
from collections.abc import Iterable, Mapping

Ranges = dict[str, tuple[float, float]]

# Token counts are smooth and only roughly known, so a little past the data is still inside it.
_TOKEN_SLACK = 1.3
_SLACK = {"response length": _TOKEN_SLACK, "micro-batch tokens": _TOKEN_SLACK}


def ranges_of(seen: Iterable[Mapping[str, float]]) -> Ranges:
    ranges: Ranges = {}
    for figures in seen:
        for name, value in figures.items():
            low, high = ranges.get(name, (value, value))
            ranges[name] = (min(low, value), max(high, value))
    return {name: (math.floor(low), math.ceil(high)) for name, (low, high) in ranges.items()}


def beyond(figures: Mapping[str, float], ranges: Ranges) -> dict[str, float]:
    """The traits outside their range, each with its distance in doublings."""
    distances = {}
    for name, value in figures.items():
        low, high = ranges.get(name, (value, value))
        if not low <= value <= high:
            ratio = max(low / value, value / high) / _SLACK.get(name, 1)
            if ratio > 1:
                distances[name] = math.log2(ratio)
    return distances
