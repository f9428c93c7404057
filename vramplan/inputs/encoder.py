"""Rows to requests for the built-in engines."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from vramplan.core import InputError, Job
from vramplan.core.work import PairRequest, PromptRequest, RowError
from vramplan.inputs.columns import find_column, list_columns
from vramplan.inputs.examples import conversation_of, pair_of, prompt_names, template_options_of
from vramplan.inputs.pretrained import TokenizerSource, load_tokenizer
from vramplan.inputs.rows import BadRowError, Row
from vramplan.inputs.table import Table
from vramplan.inputs.tokens import is_far_past, pair_ids, prompt_ids, tokenizer_digests

logger = logging.getLogger(__name__)

Encoded = PromptRequest | PairRequest | RowError
Item = TypeVar("Item")
Result = TypeVar("Result")

PAIR_JOBS = ("precompute", "dpo", "rm")
_CHUNK_ROWS = 64  # Chosen, so that a call's round trip is small beside its work.
_ROWS_CHECKED_FOR_COLUMNS = 100  # Chosen: a few rows may lack a field, but not all of these.


@dataclass(frozen=True, slots=True)
class Encoder:
    """Turns the rows of a `generate` or `precompute` job into token ids."""

    source: TokenizerSource
    of_pairs: bool
    column: str | None
    system: str | None
    max_length: int
    max_positions: int | None

    def encode(self, row: Row) -> Encoded:
        if row.error is not None:
            return RowError(row.index, f"line {row.line}: {row.error}")
        try:
            return self._pair(row) if self.of_pairs else self._prompt(row)
        except BadRowError as error:
            return RowError(row.index, str(error))

    def encode_all(self, rows: list[Row]) -> list[Encoded]:
        return [self.encode(row) for row in rows]

    def _prompt(self, row: Row) -> PromptRequest:
        tokenizer = load_tokenizer(self.source)
        messages = conversation_of(row.fields, self.column, self.system)
        if messages[-1]["role"] in ("assistant", "system"):
            raise BadRowError(
                f"nothing to answer: the last message is the {messages[-1]['role']}'s"
            )
        options = template_options_of(row.fields) if tokenizer.chat_template else {}
        limit = self.max_positions
        hopeless = limit and is_far_past(tokenizer, messages, limit)
        ids = [] if hopeless else prompt_ids(tokenizer, messages, options)
        if limit and (hopeless or len(ids) >= limit):
            length = f"{len(ids):,}" if ids else f"more than {limit:,}"
            raise BadRowError(
                f"the prompt is too long: {length} tokens leave none of the model's "
                f"{limit:,} positions for an answer; shorten it"
            )
        if not ids:
            raise BadRowError("the prompt has no tokens")
        return PromptRequest(row.index, ids)

    def _pair(self, row: Row) -> PairRequest:
        pair = pair_of(row.fields, self.column)
        tokenizer = load_tokenizer(self.source)
        hopeless = is_far_past(tokenizer, pair.prompt, self.max_length)
        prompt, chosen, rejected = ([], [], []) if hopeless else pair_ids(tokenizer, pair)
        room = self.max_length - len(prompt)
        if hopeless or room <= 0:
            raise BadRowError(
                f"the prompt is too long: it fills max_length ({self.max_length:,} tokens), so TRL "
                "drops the row; raise --max-length to keep it"
            )
        request = PairRequest(row.index, prompt, chosen[:room], rejected[:room])
        if self.max_positions and length_tokens(request) > self.max_positions:
            raise BadRowError(
                f"the pair is too long: {length_tokens(request):,} tokens exceed the model's "
                f"{self.max_positions:,} positions; lower --max-length"
            )
        return request


def make_encoder(job: Job) -> Encoder:
    """The job's encoder. Its tokenizer is loaded on first use, by the process that uses it."""
    settings = job.settings
    return Encoder(
        source=TokenizerSource.of(job),
        of_pairs=job.kind in PAIR_JOBS,
        column=settings.column,
        system=settings.system,
        max_length=settings.max_length,
        max_positions=job.shape.max_positions,
    )


def length_tokens(request: PromptRequest | PairRequest) -> int:
    """Tokens in the request's longest sequence."""
    if isinstance(request, PromptRequest):
        return len(request.token_ids)
    return len(request.prompt_ids) + max(len(request.chosen_ids), len(request.rejected_ids))


def with_tokenizer(
    job: Job, function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[tuple[Item, Result]]:
    """Apply a function that loads the job's tokenizer, in `workers` processes or, for 0, here.

    None picks the cheaper: a helper, unless this process has already paid for importing torch.
    """
    if workers is None:
        workers = 0 if "torch" in sys.modules or job.settings.num_workers == 0 else 1
    if workers == 0:
        return ((item, function(item)) for item in items)
    from vramplan.inputs.processes import map_in_order  # Imports NVML, which a reader can spare.

    # A tokenizer that comes with the model may import torch itself.
    return map_in_order(function, items, workers, with_torch=job.settings.trust_remote_code)


def chunks_of(rows: Iterable[Row]) -> Iterator[list[Row]]:
    remaining = iter(rows)
    while chunk := list(islice(remaining, _CHUNK_ROWS)):
        yield chunk


def encode_rows(
    job: Job, rows: Iterable[Row], num_workers: int | None = None
) -> Iterator[tuple[Row, Encoded]]:
    """Each row with its request or error, in order; each worker runs one chunk of rows ahead."""
    encode_all = make_encoder(job).encode_all
    for chunk, encoded in with_tokenizer(job, encode_all, chunks_of(rows), num_workers):
        yield from zip(chunk, encoded, strict=True)


def fingerprint(job: Job) -> dict[str, Any]:
    """What must be unchanged for the same rows to give the same ids."""
    [(_, digests)] = with_tokenizer(job, _digests, [TokenizerSource.of(job)])
    return digests | ({"max_length": job.settings.max_length} if job.kind in PAIR_JOBS else {})


def _digests(source: TokenizerSource) -> dict[str, Any]:
    return tokenizer_digests(load_tokenizer(source))


def check_columns(job: Job, table: Table) -> None:
    """Refuse at once an input that lacks the job's columns, rather than fail each of its rows."""
    head = list(islice(table, _ROWS_CHECKED_FOR_COLUMNS))
    readable = [row for row in head if row.error is None]
    if not readable:
        raise InputError(f"{table.where(head[0])}: {head[0].error}.")
    column = job.settings.column
    wanted: list[tuple[str, ...]]
    if job.kind in PAIR_JOBS:
        wanted = [("chosen",), ("rejected",), *([(column,)] if column else [])]
    else:
        wanted = [prompt_names(column) + (("text",) if job.kind == "sft" and not column else ())]
    for names in wanted:
        if not any(_has_column(table, row, names) for row in readable):
            present = dict.fromkeys(name for row in readable for name in row.fields)
            is_answer = names[0] in ("chosen", "rejected")
            way_out = (
                "A pair has chosen and rejected."
                if is_answer
                else "Name the prompt's with --column."
            )
            raise InputError(
                f"{table.name} has no column {' or '.join(map(repr, names))}; its columns are "
                f"{list_columns(present)}. {way_out}"
            )
    if not column and {"instruction", "input"} <= readable[0].fields.keys():
        logger.warning("%s: `input` is passed through, not added to `instruction`.", table.name)


def _has_column(table: Table, row: Row, names: tuple[str, ...]) -> bool:
    try:
        return find_column(row.fields, names) is not None
    except BadRowError as error:
        raise InputError(f"{table.where(row)}: {error}.") from None
