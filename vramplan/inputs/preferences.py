"""Generated rows with `scores` or a `ranking`, made into preference pairs."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import InputError
from vramplan.core.files import atomic_path
from vramplan.inputs import examples
from vramplan.inputs.columns import column_key
from vramplan.inputs.layouts import PROMPT_COLUMN, RAW_PROMPT, RowLayout, is_raw
from vramplan.inputs.merits import merits_of, two_readings
from vramplan.inputs.rows import BadRowError, Row
from vramplan.inputs.source import STDIN
from vramplan.inputs.table import Table
from vramplan.inputs.tokens import digest_of

logger = logging.getLogger(__name__)

MAX_COMPLETIONS_FOR_ALL_PAIRS = 256  # Chosen: that is 32,640 pairs from one row.
_MARGIN_DIGITS = 12  # So that 0.3 - 0.2 reaches a margin of 0.1.
_FAILURES_SHOWN = 10  # Chosen to fit a screen.
# Used up or written here. TRL would take `messages` or `completion` for another form of dataset.
_DROPPED = {"completions", "completion_tokens", "finish_reasons", "scores", "ranking", "error"}
_DROPPED |= {"prompt", "chosen", "rejected", "messages", "completion"}
_DROPPED |= {"completion_ids", "completion_logprobs", "conversations", PROMPT_COLUMN, RAW_PROMPT}


@dataclass(frozen=True)
class PairRules:
    every_pair: bool = False
    ranking: str | None = None
    """What a ranking lists: each completion's rank (`ranks`), or positions best first (`order`)."""
    plain: bool = False
    column: str | None = None
    system: str | None = None
    min_margin: float = 0
    best: bool = False
    """Whether to write each row's best completion, for SFT, in place of pairs."""
    drop_truncated: bool = False
    eval_share: float = 0


@dataclass
class PairCounts:
    rows: int = 0
    pairs: int = 0
    ties: int = 0
    """Rows that gave no pair, since no completion is better than a different one."""
    failed: int = 0
    below_margin: int = 0
    """Pairs that are left out, since their scores are too close."""
    truncated: int = 0
    """Pairs, written or dropped, whose chosen answer was cut off at the cap."""
    empty: int = 0
    """Those whose chosen answer is empty."""
    eval_pairs: int = 0


def write_pairs(table: Table, out: Path, eval_out: Path | None, rules: PairRules) -> PairCounts:
    """Stream the table's pairs to JSONL files, which appear only if some row is usable."""
    outs = [out, eval_out] if eval_out else [out]
    if STDIN in map(str, outs):
        raise InputError("An output must be a file, and not standard output. Name it.")
    if eval_out and eval_out.resolve() == out.resolve():
        raise InputError("--out and --eval-out name one file. Give two.")
    set_aside = _eval_prompts(table, rules) if eval_out else set()
    counts, failures, doubt, doubted_rows = PairCounts(), [], "", 0
    with ExitStack() as stack:
        temporaries = [stack.enter_context(atomic_path(path)) for path in outs]
        files = [stack.enter_context(path.open("wb")) for path in temporaries]
        for row, pairs in _pairs_by_row(table, rules, counts):
            if isinstance(pairs, BadRowError):
                if counts.failed <= _FAILURES_SHOWN:
                    failures.append(f"{table.where(row)}: {pairs}.")
                continue
            if rules.ranking is None and (readings := two_readings(row.fields)):
                doubt, doubted_rows = doubt or f"{table.where(row)}: {readings}", doubted_rows + 1
            for pair in pairs:
                is_eval = bool(set_aside) and digest_of(pair["prompt"]) in set_aside
                files[is_eval].write(msgspec.json.encode(pair, enc_hook=str) + b"\n")
                counts.eval_pairs += is_eval
                counts.pairs += not is_eval
        if counts.failed == counts.rows:
            raise InputError(f"No row can be used. {failures[0]}")
    for failure in failures:
        logger.warning("%s", failure)
    if doubt:
        logger.warning("%s. The readings differ in %s rows.", doubt, f"{doubted_rows:,}")
    if counts.truncated and not rules.drop_truncated:
        logger.warning(
            "%s chosen answers were cut off at the cap, and teach the model to stop mid-sentence. "
            "Add --drop-truncated, or generate with a higher --max-new-tokens.",
            f"{counts.truncated:,}",
        )
    if counts.empty:
        logger.warning("%s chosen answers are empty. Check their scores.", f"{counts.empty:,}")
    if not counts.pairs:
        logger.warning("No row gave a pair, so %s is empty.", out)
    return counts


def _eval_prompts(table: Table, rules: PairRules) -> set[str]:
    """The share of the prompts with the lowest digests, so that no prompt is in both files."""
    found = (pairs for _, pairs in _pairs_by_row(table, rules, PairCounts()))
    digests = {
        digest_of(pairs[0]["prompt"]) for pairs in found if isinstance(pairs, list) and pairs
    }
    if len(digests) == 1:
        raise InputError("Only one prompt gives pairs, so none can be set aside for evaluation.")
    count = min(max(1, round(rules.eval_share * len(digests))), len(digests) - 1)
    return set(sorted(digests)[:count])


def _pairs_by_row(
    table: Table, rules: PairRules, counts: PairCounts
) -> Iterator[tuple[Row, list[dict[str, Any]] | BadRowError]]:
    for row in table:
        counts.rows += 1
        try:
            if row.error:
                raise BadRowError(row.error)
            yield row, _pairs_of(row.fields, rules, counts)
        except BadRowError as error:
            counts.failed += 1
            yield row, error


def _pairs_of(row: Mapping[str, Any], rules: PairRules, counts: PairCounts) -> list[dict[str, Any]]:
    """The row's pairs in TRL's explicit form, with its other fields."""
    completions = examples.completions_of(row)
    rules = replace(rules, plain=True) if is_raw(row) else rules
    merits = merits_of(row, len(completions), rules.ranking)
    has_scores = examples.list_field(row, "scores") is not None
    if rules.min_margin and not has_scores:
        raise BadRowError("--min-margin needs scores, and this row has a ranking")
    shared = _shared_fields(row, rules)
    reasons = examples.list_field(row, "finish_reasons") or []
    cut_off = {place for place, reason in enumerate(reasons) if reason == "length"}
    if rules.best:
        picks = [{"completion": max(merits, key=merits.__getitem__)}] if merits else []
        counts.ties += not picks
    else:
        found = _preferences(completions, merits, rules.every_pair)
        picks = [
            {"chosen": better, "rejected": worse}
            for better, worse in found
            if round(merits[better] - merits[worse], _MARGIN_DIGITS) >= rules.min_margin
        ]
        counts.ties += not found
        counts.below_margin += len(found) - len(picks)
    whole = [pick for pick in picks if next(iter(pick.values())) not in cut_off]
    counts.truncated += len(picks) - len(whole)
    counts.empty += sum(not completions[next(iter(pick.values()))].strip() for pick in picks)

    def fields(name: str, place: int) -> Iterator[tuple[str, Any]]:
        text = completions[place]
        yield name, text if rules.plain else [{"role": "assistant", "content": text}]
        if has_scores:
            yield "score" if rules.best else f"score_{name}", merits[place]

    return [
        shared | dict(field for named in pick.items() for field in fields(*named))
        for pick in (whole if rules.drop_truncated else picks)
    ]


def _shared_fields(row: Mapping[str, Any], rules: PairRules) -> dict[str, Any]:
    """The prompt, with the tools and template arguments that it had, after the row's own fields."""
    restated = RowLayout(column=rules.column).restate(row)
    messages = examples.conversation_of(restated, rules.column, rules.system)
    prompt_column = examples.column_with_value(restated, examples.prompt_names(rules.column))
    kept = {
        name: value
        for name, value in row.items()
        if name != prompt_column and column_key(name) not in _DROPPED
    }
    kept |= {
        name: restated[name] for name in ("tools", "chat_template_kwargs") if restated.get(name)
    }
    if rules.system is not None and "system" in kept:
        kept["system"] = rules.system
    return kept | {"prompt": examples.as_plain_text(messages) if rules.plain else messages}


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
