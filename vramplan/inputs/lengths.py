"""Real token lengths of a job's input, from a fair sample and from its largest rows."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from vramplan.core import InputError, Job
from vramplan.core.work import PairRequest, Request, RowError, length_tokens, parts_of
from vramplan.inputs import doubts, examples, tokens
from vramplan.inputs.encoder import (
    PAIR_JOBS,
    Encoder,
    chunks_of,
    encode_rows,
    pair_doubts,
    with_tokenizer,
)
from vramplan.inputs.job_input import open_inputs
from vramplan.inputs.pretrained import load_tokenizer
from vramplan.inputs.rows import BadRowError, Row
from vramplan.inputs.table import Table

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 1000
LARGEST_ROWS = 200
_ANSWER_NAMES = ("completion", "response", "answer", "output", "chosen")


@dataclass(frozen=True, slots=True)
class _Lengths:
    prompt_ids: list[int]
    sequences: tuple[int, ...]
    """Tokens in each whole sequence of the row; the prompt's where it has no answer."""
    doubts: tuple[str, ...] = ()
    own_cap: int | None = None


def measure_lengths(job: Job, path: str | Path) -> dict[str, Any]:
    """The job's length settings, measured, with a warning for what its rows would lose."""
    return lengths_of(job, list(open_inputs(job, path).values()), warns=True)


def lengths_of(job: Job, tables: list[Table], *, warns: bool) -> dict[str, Any]:
    """Means come from the first table's sample. One engine takes all, so every longest counts."""
    table, *others = tables
    sample, largest = _survey(table, LARGEST_ROWS)
    largest += [row for other in others for row in other.largest(LARGEST_ROWS)]
    tool = job.tool
    measure = partial(_measure, Encoder(job), job.kind, tool.runs_here, tool.templates_text)
    chunks = with_tokenizer(job, partial(_measure_all, measure), chunks_of(sample + largest))
    results = [result for _, chunk in chunks for result in chunk]
    usable = [result for result in results if isinstance(result, _Lengths)]
    if not usable:
        raise _nothing_usable(table, sample[0], str(results[0]))
    typical = [one for one in results[: len(sample)] if isinstance(one, _Lengths)] or usable
    if warns:
        _report(table, sample, results)
    cap = _cap_tokens(job, table, typical)
    prompts = [min(len(one.prompt_ids), cap) for one in typical if one.prompt_ids]
    longest = min(max(max(one.sequences) for one in usable), cap)
    measured = {
        "mean_prompt_length": round(fmean(prompts), 1) if prompts else None,
        "mean_length": round(fmean(min(n, cap) for one in typical for n in one.sequences), 1),
        "longest_prompt_length": longest,
        "longest_length": longest,
        "longest_response_length": max(one.own_cap or 0 for one in usable),
        "mean_answers": round(fmean(len(one.sequences) for one in typical), 1),
        "input_rows": sum(each.count() for each in tables),
        "shared_prefix_length": tokens.shared_length([one.prompt_ids for one in usable]),
    }
    return {name: value for name, value in measured.items() if value and job.applies(name)}


def trial_requests(job: Job, path: str | Path, count: int) -> tuple[list[Request], list[Request]]:
    """The `count` longest usable rows, longest first, and a fair sample.

    The whole input is searched, by size; only the largest rows and the sample are tokenised.
    """
    tables = list(open_inputs(job, path).values())
    surveys = [_survey(table, max(LARGEST_ROWS, 2 * count)) for table in tables]
    rows = [row for sample, largest in surveys for row in sample + largest]
    encoded = [request for _, request in encode_rows(job, rows)]
    usable = [request for request in encoded if not isinstance(request, RowError)]
    if not usable and isinstance(encoded[0], RowError):
        raise _nothing_usable(tables[0], rows[0], rows[0].error or encoded[0].message)
    sample = [each for each in encoded[: len(surveys[0][0])] if not isinstance(each, RowError)]
    return heapq.nlargest(count, usable, key=length_tokens), sample


def _survey(table: Table, largest_count: int) -> tuple[list[Row], list[Row]]:
    """The sample, and the largest rows that are not in it."""
    sample = list(table.sample(SAMPLE_ROWS))
    if len(sample) == table.count():
        return sample, []
    sampled = {row.index for row in sample}
    return sample, [row for row in table.largest(largest_count) if row.index not in sampled]


def _nothing_usable(table: Table, row: Row, cause: str) -> InputError:
    return InputError(f"No row can be used. {table.where(row)}: {cause}.")


def _report(table: Table, sample: list[Row], results: list[_Lengths | str]) -> None:
    """Warn of the unreadable lines of the whole input, and of what else the sample shows."""
    unreadable = (row for row in (table if table.arrow_schema is None else sample) if row.error)
    if first := next(unreadable, None):
        logger.warning(
            "%d of %d rows cannot be read. %s: %s.",
            *(1 + sum(1 for _ in unreadable), table.count(), table.where(first), first.error),
        )
    failed, seen = [], doubts.Doubts()
    for row, one in zip(sample, results, strict=False):
        if isinstance(one, _Lengths):
            for doubt in seen.are_new(one.doubts):
                logger.warning("%s: %s.", table.where(row), doubt)
        elif not row.error:
            failed.append((row, one))
    seen.sum_up("sampled rows")
    if failed:
        row, cause = failed[0]
        logger.warning(
            "%d of %d sampled rows cannot be used. %s: %s.",
            *(len(failed), len(sample), table.where(row), cause),
        )


def _cap_tokens(job: Job, table: Table, sample: list[_Lengths]) -> float:
    """The length to which the framework holds a row, with a warning if some are longer."""
    name = next((cap for cap in ("max_length", "max_prompt_length") if job.applies(cap)), None)
    if name is None or (name == "max_prompt_length" and not job.tool.cuts_prompts):
        return float("inf")
    cap: int = getattr(job.settings, name)
    if over := [length for one in sample if (length := max(one.sequences)) > cap]:
        logger.warning(
            "%s: %d of %d sampled rows are longer than %s=%d (up to %d tokens), and count as that.",
            *(table.name, len(over), len(sample), name, cap, max(over)),
        )
    return cap


def _measure_all(measure: Callable[[Row], _Lengths], rows: list[Row]) -> list[_Lengths | str]:
    """For each row its lengths, or why it cannot be used."""
    results: list[_Lengths | str] = []
    for row in rows:
        try:
            results.append(row.error or measure(row))
        except BadRowError as error:
            results.append(str(error))
    return results


def _measure(
    encoder: Encoder, kind: str, runs_here: bool, templates_text: bool, row: Row
) -> _Lengths:
    tokenizer = load_tokenizer(encoder.source)
    if runs_here:
        request = encoder.encode(row)
        if isinstance(request, RowError):
            raise BadRowError(request.message)
        return _of_request(request)
    fields, column = encoder.layout.restate(row.fields), encoder.layout.column
    if kind in PAIR_JOBS:
        pair = examples.pair_of(fields, column)  # As TRL, so without the `system` column.
        request = PairRequest(row.index, *tokens.pair_ids(tokenizer, pair))
        request.doubts = tuple(pair_doubts(tokenizer, fields, pair, request))
        return _of_request(request)
    if kind == "sft":
        return _sft_lengths(tokenizer, fields, column)
    return _rollout_lengths(tokenizer, fields, column, templates_text)


def _of_request(request: Request) -> _Lengths:
    prompt, answers = parts_of(request)
    sequences = tuple(len(prompt) + len(answer) for answer in answers or [[]])
    return _Lengths(prompt, sequences, request.doubts, getattr(request, "max_tokens", None))


def _rollout_lengths(
    tokenizer: Tokenizer, fields: dict[str, Any], column: str | None, templates_text: bool
) -> _Lengths:
    prompt = examples.content_of(fields, *examples.prompt_names(column))
    if isinstance(prompt, str) and not templates_text:
        ids = tokens.content_ids(tokenizer, prompt, {})
        return _Lengths(ids, (len(ids),))
    messages = examples.conversation_of(fields, column, None)
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    template, options = tokenizer.chat_template, examples.template_options_of(fields)
    ids = tokens.prompt_ids(tokenizer, messages, options)
    found = tuple(doubts.of_conversation(template, messages, options)) if template else ()
    return _Lengths(ids, (len(ids),), found)


def _sft_lengths(tokenizer: Tokenizer, fields: dict[str, Any], column: str | None) -> _Lengths:
    """As `SFTTrainer`: a prompt and its completion, else whole `messages` or `text`."""
    options = examples.template_options_of(fields)
    whole_names = (column,) if column else ("messages", "text", "prompt")
    has_answer = examples.value_of(fields, *_ANSWER_NAMES) is not None
    if not has_answer or (not column and examples.value_of(fields, "messages")):
        whole = examples.content_of(fields, *whole_names)
        ids = tokens.content_ids(tokenizer, tokens.with_eos(tokenizer, whole), options)
        return _Lengths([], (len(ids),))
    prompt = examples.content_of(fields, *examples.prompt_names(column))
    answer = examples.content_of(fields, *_ANSWER_NAMES)
    if isinstance(answer, str) and not isinstance(prompt, str):
        answer = [{"role": "assistant", "content": answer}]
    if isinstance(prompt, str) != isinstance(answer, str):
        raise BadRowError("one of prompt and completion is text and the other a list of messages")
    ids, answer_ids, _ = tokens.pair_ids(tokenizer, examples.Pair(prompt, answer, answer, options))
    return _Lengths(ids, (len(ids) + len(answer_ids),))
