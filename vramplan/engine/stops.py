"""When a completion ends, and its text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vramplan.core.work import Completions
from vramplan.engine.backend import Bools, Ints
from vramplan.engine.sampling import NO_TOKEN

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# Decoding from the middle of a text can garble the first character (4 bytes) or drop a space.
_LEAD_IN_TOKENS = 5


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    reason: str
    logps: list[float]

    @property
    def tokens(self) -> int:
        return len(self.token_ids)


def completions(row: int, samples: Sequence[Completion], *, with_logps: bool) -> Completions:
    texts, reasons = [each.text for each in samples], [each.reason for each in samples]
    result = Completions(row, texts, [each.tokens for each in samples], reasons)
    if with_logps:
        result.token_ids = [each.token_ids for each in samples]
        result.logprobs = [each.logps for each in samples]
    return result


class Stops:
    """End tokens and stop strings. Neither is part of the text; both count as tokens."""

    def __init__(
        self, configs: Sequence[Any], vocab_size: int, tokenizer: Any, strings: Sequence[str]
    ) -> None:
        """`configs` are the model's and its generation config, which name end tokens too."""
        self._tokenizer = tokenizer
        self._strings = [string for string in strings if string]
        self._tail_tokens = _LEAD_IN_TOKENS + max((len(s.encode()) for s in strings), default=0)
        declared = (getattr(source, "eos_token_id", None) for source in (*configs, tokenizer))
        # The text leaves special tokens out, so a stop string that is one must go by its id.
        added = tokenizer.added_tokens_decoder.items()
        named = [index for index, token in added if token.special and token.content in strings]
        listed = (np.ravel(ids) for ids in declared if ids is not None)
        self.end_ids = np.concatenate([named, *listed]).astype(np.int64)
        self._is_classified = np.zeros(vocab_size, bool)
        self._may_end_string = np.zeros(vocab_size, bool)

    def have_ended(self, tokens: Ints, rows: Ints, counts: Ints) -> Bools:
        """Which of these rows of `tokens` [any, most tokens], each `counts` long, just ended."""
        last = tokens[rows, counts - 1]
        ended: Bools = np.isin(last, self.end_ids) | (last == NO_TOKEN)
        if self._strings:
            self._classify(last[~ended & ~self._is_classified[last]])
            for index in np.flatnonzero(~ended & self._may_end_string[last]):
                tail = tokens[rows[index], : counts[index]][-self._tail_tokens :]
                ended[index] = self._find(self._decode(tail)) is not None and (
                    self._find(self._decode(tokens[rows[index], : counts[index]])) is not None
                )
        return ended

    def completion(self, tokens: Ints, logps: Sequence[float] = ()) -> Completion | None:
        """The tokens' text and why it ended; None where the logits were not finite."""
        if tokens[-1] == NO_TOKEN:
            return None
        has_end_token = tokens[-1] in self.end_ids
        text = self._decode(tokens[:-1] if has_end_token else tokens)
        stop = self._find(text)
        reason = "stop" if has_end_token or stop is not None else "length"
        return Completion(text[:stop], tokens.tolist(), reason, list(logps))

    def _classify(self, new_tokens: Ints) -> None:
        """Mark the tokens that can end a stop string: with its last character, or a part of one."""
        endings = {_REPLACEMENT, *(string[-1] for string in self._strings)}
        for token in np.unique(new_tokens):
            # Twice over, because some tokenizers drop the space that a text starts with.
            self._may_end_string[token] = not endings.isdisjoint(self._decode(token.repeat(2)))
        self._is_classified[new_tokens] = True

    def _find(self, text: str) -> int | None:
        return min((text.index(string) for string in self._strings if string in text), default=None)

    def _decode(self, tokens: Ints) -> str:
        return str(self._tokenizer.decode(tokens.tolist(), skip_special_tokens=True))
