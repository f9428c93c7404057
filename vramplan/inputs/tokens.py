"""Text and conversations to token ids, exactly as transformers and TRL produce them."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any

from vramplan.inputs.examples import Content, Pair, as_plain_text
from vramplan.inputs.messages import Messages
from vramplan.inputs.rows import BadRowError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_CHARACTERS_PER_TOKEN_AT_MOST = 8  # An estimate.
"""The most for ordinary text. Only a shortcut rests on it, and that checks itself."""
_QUIET = {"verbose": False}
"""Options that keep transformers from warning of each text past the model's context."""
_FINGERPRINT_TEXT = (
    " Two  spaces,\ttabs\n\nand CAPS; naïve café, 1234567.89, don't x_y(z)[0] += 1 "
    "Здравствуйте 你好 مرحبا 🙂 internationalisation"
)


def text_ids(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    try:
        return list(tokenizer(text, add_special_tokens=add_special_tokens, **_QUIET)["input_ids"])
    except (TypeError, UnicodeError) as error:  # Half of a surrogate pair, in a Python string.
        raise BadRowError(f"the tokenizer refuses the text: {error}") from None


def content_ids(tokenizer: Tokenizer, content: Content, options: dict[str, Any]) -> list[int]:
    """The ids, as TRL's: plain text gets special tokens added, and a template writes its own."""
    if isinstance(content, str):
        return text_ids(tokenizer, content, add_special_tokens=True)
    if not tokenizer.chat_template and "chat_template" not in options:
        raise BadRowError("the row is a conversation, but the model has no chat template")
    try:
        encoding = tokenizer.apply_chat_template(
            content, tokenize=True, return_dict=True, **{"tokenizer_kwargs": _QUIET, **options}
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise BadRowError(f"the chat template refuses the row: {error}") from None
    return list(encoding["input_ids"])


def prompt_ids(tokenizer: Tokenizer, messages: Messages, options: dict[str, Any]) -> list[int]:
    """The ids to continue from."""
    if tokenizer.chat_template or "chat_template" in options:
        return content_ids(tokenizer, messages, options | {"add_generation_prompt": True})
    return plain_ids(tokenizer, as_plain_text(messages))


def plain_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text that no template wraps, with one BOS at most."""
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return text_ids(tokenizer, text, add_special_tokens=not has_bos)


def is_far_past(tokenizer: Tokenizer, prompt: Content, limit_tokens: int) -> bool:
    """Whether a start of the prompt has twice the limit, which spares tokenising the rest."""
    # A template may leave out parts of earlier messages.
    text = prompt if isinstance(prompt, str) else prompt[-1].get("content")
    start_characters = 2 * limit_tokens * _CHARACTERS_PER_TOKEN_AT_MOST
    if not isinstance(text, str) or len(text) <= start_characters:
        return False
    start = text_ids(tokenizer, text[:start_characters], add_special_tokens=False)
    return len(start) >= 2 * limit_tokens


def with_eos(tokenizer: Tokenizer, content: Content) -> Content:
    if not isinstance(content, str):
        return content
    if tokenizer.eos_token is None:
        raise BadRowError("the tokenizer has no end-of-text token to end a plain answer with")
    return content if content.endswith(tokenizer.eos_token) else content + tokenizer.eos_token


def pair_ids(tokenizer: Tokenizer, pair: Pair) -> tuple[list[int], list[int], list[int]]:
    """(prompt, chosen, rejected) before truncation, as in TRL 1.20's `DPOTrainer`.

    Tokens can merge across the end of the prompt, so prompt and answer are tokenised together
    and the answer starts where the prompt's own tokens stop matching.
    """
    options = pair.template_options
    prompt = content_ids(tokenizer, pair.prompt, options | {"add_generation_prompt": True})
    chosen, rejected = (
        content_ids(tokenizer, pair.prompt + with_eos(tokenizer, answer), options)
        for answer in (pair.chosen, pair.rejected)
    )
    shared = shared_length([prompt, chosen, rejected])
    return prompt[:shared], chosen[shared:], rejected[shared:]


def shared_length(sequences: list[list[int]]) -> int:
    """Tokens that all start with: those of the first and the last in sorted order."""
    first, last = min(sequences), max(sequences)
    return next((place for place, token in enumerate(first) if token != last[place]), len(first))


def tokenizer_digests(tokenizer: Tokenizer) -> dict[str, str]:
    """Digests of what decides the ids. They survive `save_pretrained` and a new pad token."""
    behaviour = [
        sorted(tokenizer.get_vocab().items()),
        tokenizer.bos_token,
        tokenizer.eos_token,
        text_ids(tokenizer, _FINGERPRINT_TEXT, add_special_tokens=True),
    ]
    return {"tokenizer": digest_of(behaviour), "chat_template": digest_of(tokenizer.chat_template)}


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
