"""Generated rows with `scores` or a `ranking`, made into preference pairs."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import InputError
from vramplan.core.files import atomic_path
from vramplan.inputs.columns import column_key, plain_number
from vramplan.inputs.examples import (
    as_plain_text,
    column_with_value,
    conversation_of,
    prompt_names,
    value_of,
)
from vramplan.inputs.formats.delimited import list_in_cell
from vramplan.inputs.rows import BadRowError
from vramplan.inputs.source import STDIN
from vramplan.inputs.table import Table

logger = logging.getLogger(__name__)

MAX_COMPLETIONS_FOR_ALL_PAIRS = 256  # Chosen: that is 32,640 pairs from one row.
_FAILURES_SHOWN = 10  # Chosen to fit a screen.
# Used up or written here. TRL would take `messages` or `completion` for another form of dataset.
_DROPPED = {"completions", "completion_tokens", "finish_reasons", "scores", "ranking", "error"}
_DROPPED |= {"prompt", "chosen", "rejected", "messages", "completion"}


@dataclass(frozen=True)
class PairRules:
    every_pair: bool = False
    ranking: str | None = None
    """What a ranking lists: each completion's rank (`ranks`), or positions best first (`order`)."""
    plain: bool = False
    column: str | None = None
    system: str | None = None


@dataclass
class PairCounts:
    rows: int = 0
    pairs: int = 0
    ties: int = 0
    """Rows that gave no pair, since no completion is better than a different one."""
    failed: int = 0


def write_pairs(table: Table, out: Path, rules: PairRules) -> PairCounts:
    """Stream the table's pairs to a JSONL file, which appears only if some row is usable."""
    if str(out) == STDIN or (out.exists() and out.samefile(table.path)):
        raise InputError(f"--out {out} must be a file other than the input.")
    counts = PairCounts()
    failures: list[str] = []
    with atomic_path(out) as temporary, temporary.open("wb") as file:
        for row in table:
            counts.rows += 1
            try:
                if row.error:
                    raise BadRowError(row.error)
                pairs = pairs_of(row.fields, rules)
            except BadRowError as error:
                counts.failed += 1
                if counts.failed <= _FAILURES_SHOWN:
                    failures.append(f"{table.where(row)}: {error}.")
                continue
            file.writelines(msgspec.json.encode(pair, enc_hook=str) + b"\n" for pair in pairs)
            counts.pairs += len(pairs)
            counts.ties += not pairs
        if counts.failed == counts.rows:
            raise InputError(f"No row can be used. {failures[0]}")
    for failure in failures:
        logger.warning("%s", failure)
    return counts


def pairs_of(fields: Mapping[str, Any], rules: PairRules) -> list[dict[str, Any]]:
    """The row's pairs in TRL's explicit form, with its other fields."""
    completions = _list_field(fields, "completions")
    if completions is None:
        failure = value_of(fields, "error")
        raise BadRowError(f"its generation failed: {failure}" if failure else "no completions")
    if not all(isinstance(completion, str) for completion in completions):
        raise BadRowError("completions must be a list of texts")
    merits = _merits(fields, len(completions), rules.ranking)
    messages = conversation_of(fields, rules.column, rules.system)
    prompt = as_plain_text(messages) if rules.plain else messages
    prompt_column = column_with_value(fields, prompt_names(rules.column))
    kept = {
        name: value
        for name, value in fields.items()
        if name != prompt_column and column_key(name) not in _DROPPED
    }

    def answer(place: int) -> Any:
        text = completions[place]
        return text if rules.plain else [{"role": "assistant", "content": text}]

    return [
        {**kept, "prompt": prompt, "chosen": answer(better), "rejected": answer(worse)}
        for better, worse in _preferences(completions, merits, rules.every_pair)
    ]


def _preferences(
    completions: list[str], merits: dict[int, float], every_pair: bool
) -> list[tuple[int, int]]:
    """(better, worse) places. Equal merit is a tie, and so is equal text."""
    best_first = sorted(merits, key=lambda place: -merits[place])
    if every_pair and len(merits) > MAX_COMPLETIONS_FOR_ALL_PAIRS:
        raise BadRowError(f"all pairs of more than {MAX_COMPLETIONS_FOR_ALL_PAIRS} completions")
    candidates = (
        itertools.combinations(best_first, 2)
        if every_pair
        else itertools.product(best_first[:1], sorted(merits, key=merits.__getitem__))
    )
    distinct = {
        (completions[better], completions[worse]): (better, worse)
        for better, worse in candidates
        if merits[better] > merits[worse] and completions[better] != completions[worse]
    }
    return list(distinct.values())[: None if every_pair else 1]


def _merits(fields: Mapping[str, Any], count: int, meaning: str | None) -> dict[int, float]:
    """The merit of each completion that was judged, by its place. Higher is better."""
    scores, ranking = _list_field(fields, "scores"), _list_field(fields, "ranking")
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


def _merits_of_ranking(ranking: list[Any], count: int, meaning: str | None) -> dict[int, float]:
    if meaning == "order":
        if not _is_order(ranking, count):
            raise BadRowError(f"the ranking {ranking!r:.60} must list 0 to {count - 1}, once each")
        return {place: -rank for rank, place in enumerate(ranking)}
    ranks = _numbers(ranking, "ranks", count)
    # Ranks from 0 look just like the result of an argsort, which means something else.
    if (
        meaning is None
        and _is_order(ranking, count)
        and sorted(ranks, key=ranks.__getitem__) != ranking
    ):
        raise BadRowError(
            f"the ranking {ranking!r:.60} could be each completion's rank or their positions, "
            "best first; add --ranking ranks or --ranking order"
        )
    return {place: -rank for place, rank in ranks.items()}


def _is_order(ranking: list[Any], count: int) -> bool:
    return all(type(place) is int for place in ranking) and sorted(ranking) == list(range(count))


def _list_field(fields: Mapping[str, Any], name: str) -> list[Any] | None:
    value = value_of(fields, name)
    if value is None or value == "":
        return None
    parsed = list_in_cell(value) if isinstance(value, str) else value
    if not isinstance(parsed, list):
        raise BadRowError(f"{name} is {value!r:.40}, not a list")
    return parsed
