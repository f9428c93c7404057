"""How good each completion of a row is, from its `scores` or its `ranking`."""

import math
from collections.abc import Mapping
from typing import Any

from vramplan.inputs.columns import plain_number
from vramplan.inputs.examples import list_field
from vramplan.inputs.rows import BadRowError


def merits_of(fields: Mapping[str, Any], count: int, meaning: str | None) -> dict[int, float]:
    """The merit of each completion that was judged, by its place. Higher is better."""
    scores, ranking = list_field(fields, "scores"), list_field(fields, "ranking")
    if scores is not None and ranking is not None:
        raise BadRowError("it has both scores and a ranking; keep one")
    if ranking is not None:
        return _merits_of_ranking(ranking, count, meaning)
    if scores is None:
        raise BadRowError("no scores or ranking; add one of them beside completions")
    return _numbers(scores, "scores", count)


def _numbers(values: list[Any], name: str, count: int) -> dict[int, float]:
    if len(values) != count:
        raise BadRowError(f"{len(values)} {name} for {count} completions")
    return {place: _number(value) for place, value in enumerate(values) if value is not None}


def _number(value: Any) -> float:
    try:
        number = float(plain_number(value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise BadRowError(f"{value!r:.40} is not a number; write null for a completion not judged")
    return number


def two_readings(fields: Mapping[str, Any]) -> str | None:
    """Where a ranking from 1 means something else as an order, what each reading says."""
    ranking = list_field(fields, "ranking") or []
    if _first_place(ranking, len(ranking)) != 1:
        return None
    as_ranks = sorted(range(1, len(ranking) + 1), key=lambda number: ranking[number - 1])
    if as_ranks == ranking:
        return None
    return (
        f"the ranking {ranking} is read as each completion's rank, so from the best they are "
        f"numbers {as_ranks}. As an order they would be {ranking}. Say which with "
        "--ranking ranks or --ranking order"
    )


def _merits_of_ranking(ranking: list[Any], count: int, meaning: str | None) -> dict[int, float]:
    first = _first_place(ranking, count)
    if meaning == "order":
        if first is None:
            raise BadRowError(
                f"the ranking {ranking!r:.60} must list 0 to {count - 1} or 1 to {count}, once each"
            )
        return {place - first: -rank for rank, place in enumerate(ranking)}
    ranks = _numbers(ranking, "ranks", count)
    # Ranks from 0 look just like the result of an argsort, which means something else.
    if meaning is None and first == 0 and sorted(ranks, key=ranks.__getitem__) != ranking:
        raise BadRowError(
            f"the ranking {ranking!r:.60} could be each completion's rank or their positions, "
            "best first; add --ranking ranks or --ranking order"
        )
    return {place: -rank for place, rank in ranks.items()}


def _first_place(ranking: list[Any], count: int) -> int | None:
    """0 or 1, where the ranking lists each place once, counting from that."""
    places = sorted(ranking) if all(type(place) is int for place in ranking) else None
    return next((first for first in (0, 1) if places == list(range(first, first + count))), None)
