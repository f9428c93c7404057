"""Rows to requests for the built-in engines."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from vramplan.core import Job
from vramplan.core.settings.declare import whole
from vramplan.core.work import (
    PairRequest,
    PromptRequest,
    Request,
    RowError,
    ScoreRequest,
    length_tokens,
)
from vramplan.inputs import doubts, examples, ratings, tokens
from vramplan.inputs.layouts import Fields, RowLayout, is_raw
from vramplan.inputs.pretrained import TokenizerSource, load_tokenizer
from vramplan.inputs.rows import BadRowError, Row

Encoded = Request | RowError
Item = TypeVar("Item")
Result = TypeVar("Result")

PAIR_JOBS = ("precompute", "dpo", "rm")
_CHUNK_ROWS = 64  # Chosen, so that a call's round trip is small beside its work.


class Encoder:
    """Turns a job's rows into token ids. Each process that gets it loads the tokenizer."""

    def __init__(self, job: Job) -> None:
        self.source = TokenizerSource.of(job)
        self.layout = RowLayout.of(job.settings)
        self._kind, self._settings = job.kind, job.settings
        self._max_positions = job.shape.max_positions

    def encode(self, row: Row) -> Encoded:
        if row.error is not None:
            return RowError(row.index, f"line {row.line}: {row.error}")
        try:
            fields = self.layout.restate(row.fields)
            if self._kind == "generate":
                return self._prompt(row.index, fields)
            return (self._answers if self._kind == "score" else self._pair)(row.index, fields)
        except BadRowError as error:
            return RowError(row.index, str(error))

    def encode_all(self, rows: list[Row]) -> list[Encoded]:
        return [self.encode(row) for row in rows]

    def _prompt(self, row: int, fields: Fields) -> PromptRequest:
        tokenizer = load_tokenizer(self.source)
        settings, limit = self._settings, self._max_positions
        messages = _question(fields, self.layout.column, settings.system)
        options = examples.template_options_of(fields)
        options |= json.loads(settings.chat_template_kwargs or "{}")
        has_template = tokenizer.chat_template or "chat_template" in options
        is_plain = settings.raw or is_raw(fields) or not has_template
        if limit and tokens.is_far_past(tokenizer, messages, limit):
            raise _too_long(f"more than {limit:,}", limit)
        found = list(doubts.of_request(fields, self._sampling()))
        found += doubts.of_prompt(fields, self.layout.column, messages)
        if is_plain:
            ids = tokens.plain_ids(tokenizer, examples.as_plain_text(messages))
        else:
            ids = tokens.prompt_ids(tokenizer, messages, options)
            found += doubts.of_conversation(tokenizer.chat_template, messages, options)
        if limit and len(ids) >= limit:
            raise _too_long(f"{len(ids):,}", limit)
        if not ids:
            raise BadRowError("the prompt has no tokens")
        return PromptRequest(row, ids, _own_cap(fields), doubts=tuple(found))

    def _sampling(self) -> dict[str, Any]:
        """The job's settings, under OpenAI's names."""
        settings = self._settings
        given = {name: value for name, value in vars(settings).items() if value is not None}
        return given | {"n": settings.rollout_n, "stop": list(settings.stop)}

    def _pair(self, row: int, fields: Fields) -> PairRequest:
        pair = examples.with_system(examples.pair_of(fields, self.layout.column), fields)
        tokenizer, max_length = load_tokenizer(self.source), self._settings.max_length
        hopeless = tokens.is_far_past(tokenizer, pair.prompt, max_length)
        prompt, chosen, rejected = ([], [], []) if hopeless else tokens.pair_ids(tokenizer, pair)
        room = max_length - len(prompt)
        if hopeless or room <= 0:
            raise BadRowError(
                f"the prompt is too long: it fills max_length ({max_length:,} tokens), so TRL "
                "drops the row; raise --max-length to keep it"
            )
        request = PairRequest(row, prompt, chosen[:room], rejected[:room])
        request.doubts = tuple(pair_doubts(tokenizer, fields, pair, request))
        self._refuse_past_positions(request, "the pair", "lower --max-length")
        return request

    def _answers(self, row: int, fields: Fields) -> ScoreRequest:
        tokenizer, rubric = load_tokenizer(self.source), self._settings.rubric
        answers = examples.completions_of(fields)
        prompt = _question(fields, self.layout.column, None)
        options = {"tools": examples.template_options_of(fields)["tools"]}
        limit = self._max_positions
        parts: list[examples.Content] = [prompt, *answers]
        if limit and any(tokens.is_far_past(tokenizer, part, limit) for part in parts):
            raise BadRowError(f"the row is too long: it exceeds the model's {limit:,} positions")
        rating_ids: list[int] = []
        if rubric is None and is_raw(fields):
            text = examples.as_plain_text(prompt)
            sequences = [tokens.plain_ids(tokenizer, text + each) for each in answers]
        elif rubric is None:
            sequences = [ratings.reward_ids(tokenizer, prompt, each, options) for each in answers]
        else:
            rating_ids = ratings.rating_ids(tokenizer)
            sequences = [ratings.judge_ids(tokenizer, rubric, prompt, each) for each in answers]
        shared = min(tokens.shared_length(sequences), min(map(len, sequences)) - 1)
        rests = [ids[shared:] for ids in sequences]
        request = ScoreRequest(row, sequences[0][:shared], rests, rating_ids)
        if tokenizer.chat_template and rubric is None and not is_raw(fields):
            request.doubts = tuple(doubts.of_conversation(tokenizer.chat_template, prompt, options))
        self._refuse_past_positions(request, "an answer", "score it with a model that has more")
        return request

    def _refuse_past_positions(self, request: Request, what: str, way_out: str) -> None:
        if self._max_positions and length_tokens(request) > self._max_positions:
            raise BadRowError(
                f"{what} is too long: {length_tokens(request):,} tokens exceed the model's "
                f"{self._max_positions:,} positions; {way_out}"
            )


def pair_doubts(
    tokenizer: Any, fields: Fields, pair: examples.Pair, request: PairRequest
) -> Iterator[str]:
    yield from doubts.of_pair(fields, pair)
    said = pair.prompt + pair.chosen + pair.rejected
    yield from doubts.of_conversation(tokenizer.chat_template, said, pair.template_options)
    if request.chosen_ids == request.rejected_ids:
        yield doubts.SAME_TOKENS


def _question(fields: Fields, column: str | None, system: str | None) -> list[dict[str, Any]]:
    messages = examples.conversation_of(fields, column, system)
    if messages[-1]["role"] in ("assistant", "system"):
        raise BadRowError(f"nothing to answer: the last message is the {messages[-1]['role']}'s")
    return messages


def _own_cap(fields: Fields) -> int | None:
    value = examples.value_of(fields, "max_tokens", "max_new_tokens")
    try:
        return None if value in (None, "") else whole()(value)
    except (ValueError, OverflowError) as error:
        raise BadRowError(f"max_tokens is {value!r:.40}: {error}") from None


def _too_long(length: str, positions: int) -> BadRowError:
    return BadRowError(
        f"the prompt is too long: {length} tokens leave none of the model's {positions:,} "
        "positions for an answer; shorten it"
    )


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
    encode_all = Encoder(job).encode_all
    for chunk, encoded in with_tokenizer(job, encode_all, chunks_of(rows), num_workers):
        yield from zip(chunk, encoded, strict=True)


def fingerprint(job: Job) -> dict[str, Any]:
    """What must be unchanged for the same rows to give the same ids."""
    [(_, digests)] = with_tokenizer(job, _digests, [TokenizerSource.of(job)])
    return digests | ({"max_length": job.settings.max_length} if job.kind in PAIR_JOBS else {})


def _digests(source: TokenizerSource) -> dict[str, Any]:
    return tokens.tokenizer_digests(load_tokenizer(source))
