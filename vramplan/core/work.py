"""What goes into the built-in engines and what comes out. `row` is an input row's number."""

import msgspec


class PromptRequest(msgspec.Struct, tag="prompt"):
    row: int
    token_ids: list[int]


class PairRequest(msgspec.Struct, tag="pair"):
    """Already cut to `max_length`. Log-probs are summed over `chosen_ids` and `rejected_ids`."""

    row: int
    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]


class Completions(msgspec.Struct, tag="completions"):
    row: int
    texts: list[str]
    token_counts: list[int]
    """Tokens generated for each sample, an end token included."""
    finish_reasons: list[str]
    """`stop` (an end token or a stop string) or `length`."""


class PairLogps(msgspec.Struct, tag="logps"):
    row: int
    chosen: float
    rejected: float


class RowError(msgspec.Struct, tag="error"):
    row: int
    message: str


Request = PromptRequest | PairRequest
Result = Completions | PairLogps | RowError
