"""What goes into the built-in engines and what comes out. `row` is an input row's number."""

import msgspec

RATINGS = range(1, 6)
"""A judge's scale."""


class _RowWork(msgspec.Struct, kw_only=True):
    doubts: tuple[str, ...] = ()
    """What the row may have lost on its way here, to tell the user."""


class PromptRequest(_RowWork, tag="prompt"):
    row: int
    token_ids: list[int]
    max_tokens: int | None = None
    """The row's own cap on a completion."""


class PairRequest(_RowWork, tag="pair"):
    """Already cut to `max_length`. Log-probs are summed over `chosen_ids` and `rejected_ids`."""

    row: int
    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]


class ScoreRequest(_RowWork, tag="score"):
    """The tokens that all of a row's answers start with, and the rest of each: one at least."""

    row: int
    prompt_ids: list[int]
    answers: list[list[int]]
    rating_ids: list[int] = []
    """For a judge, the token of each of `RATINGS`."""


class Completions(msgspec.Struct, tag="completions", omit_defaults=True):
    row: int
    texts: list[str]
    token_counts: list[int]
    """Tokens generated for each sample, an end token included."""
    finish_reasons: list[str]
    """`stop` (an end token or a stop string) or `length`."""
    token_ids: list[list[int]] | None = None
    logprobs: list[list[float]] | None = None
    """Of each of those tokens, where they are asked for."""


class PairLogps(msgspec.Struct, tag="logps"):
    row: int
    chosen: float
    rejected: float


class Scores(msgspec.Struct, tag="scores"):
    row: int
    scores: list[float]


class RowError(msgspec.Struct, tag="error"):
    row: int
    message: str


Request = PromptRequest | PairRequest | ScoreRequest
Result = Completions | PairLogps | Scores | RowError


def parts_of(request: Request) -> tuple[list[int], list[list[int]]]:
    """The prompt's tokens, and each answer's."""
    if isinstance(request, PromptRequest):
        return request.token_ids, []
    if isinstance(request, PairRequest):
        return request.prompt_ids, [request.chosen_ids, request.rejected_ids]
    return request.prompt_ids, request.answers


def length_tokens(request: Request) -> int:
    """Tokens in the request's longest sequence."""
    prompt, answers = parts_of(request)
    return len(prompt) + max(map(len, answers), default=0)
