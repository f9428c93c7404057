"""How often one model's answers score above another's, on the prompts that both answered."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np

from vramplan.core import InputError
from vramplan.inputs import examples
from vramplan.inputs.layouts import RowLayout
from vramplan.inputs.merits import merits_of
from vramplan.inputs.rows import BadRowError
from vramplan.inputs.table import Table
from vramplan.inputs.tokens import digest_of

logger = logging.getLogger(__name__)

CONFIDENCE = 0.95


@dataclass(frozen=True)
class WinRate:
    prompts: int
    win_rate: float
    """The chance that a random answer of the second file beats one of the first. A tie is half."""
    win_rate_low: float
    win_rate_high: float
    mean_score_before: float
    mean_score_after: float
    unmatched: int
    """Prompts that only one file has scores for."""


def win_rate(before: Table, after: Table, column: str | None) -> WinRate:
    """The interval is Wilson's, with a trial for each prompt: its answers are not independent."""
    old, new = _scores_by_prompt(before, column), _scores_by_prompt(after, column)
    shared = [prompt for prompt in old if prompt in new]
    if not shared:
        raise InputError(f"{before.name} and {after.name} have scores for no common prompt.")
    count, rate = len(shared), fmean(_share_won(new[prompt], old[prompt]) for prompt in shared)
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (rate + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * math.sqrt(rate * (1 - rate) / count + (z / (2 * count)) ** 2) / (1 + z**2 / count)
    return WinRate(
        prompts=count,
        win_rate=rate,
        win_rate_low=max(0.0, centre - half),
        win_rate_high=min(1.0, centre + half),
        mean_score_before=fmean(fmean(old[prompt]) for prompt in shared),
        mean_score_after=fmean(fmean(new[prompt]) for prompt in shared),
        unmatched=len(old) + len(new) - 2 * count,
    )


def _share_won(scores: list[float], against: list[float]) -> float:
    beaten = [np.searchsorted(sorted(against), scores, side) for side in ("left", "right")]
    return float(np.mean(beaten)) / len(against)


def _scores_by_prompt(table: Table, column: str | None) -> dict[str, list[float]]:
    """Rows match whatever their order and system message, which may be what is compared."""
    scores: dict[str, list[float]] = defaultdict(list)
    failures, first_failure = 0, ""
    for row in table:
        try:
            if row.error or examples.list_field(row.fields, "scores") is None:
                raise BadRowError(row.error or "no scores; `vramplan run score` adds them")
            merits = merits_of(row.fields, len(examples.completions_of(row.fields)), None)
            fields = RowLayout(column=column).restate(row.fields)
            messages = examples.conversation_of(fields, column, None)
            scores[digest_of([m for m in messages if m["role"] != "system"])] += merits.values()
        except BadRowError as error:
            failures, first_failure = failures + 1, first_failure or f"{table.where(row)}: {error}."
    if not scores:
        raise InputError(f"No row can be used. {first_failure}")
    if failures:
        logger.warning("%s rows are left out. %s", f"{failures:,}", first_failure)
    return {prompt: found for prompt, found in scores.items() if found}
