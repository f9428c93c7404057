"""A generated row's answers as a reward model or a judge reads them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from vramplan.core import InputError
from vramplan.core.work import RATINGS
from vramplan.inputs.examples import as_plain_text
from vramplan.inputs.messages import Messages
from vramplan.inputs.tokens import content_ids, plain_ids, shared_length, text_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# What varies comes last, so that the rubric and each question pass through the model once.
_QUESTION = """{rubric}

Rate the answer below by these criteria, from {worst} (worst) to {best} (best).

[Question]
{question}

[Answer]
{answer}

[End of answer]
Reply with one digit from {worst} to {best}."""
_REPLY_START = "Rating: "


def reward_ids(
    tokenizer: Tokenizer, prompt: Messages, answer: str, options: dict[str, Any]
) -> list[int]:
    if not tokenizer.chat_template:
        return plain_ids(tokenizer, as_plain_text(prompt) + answer)
    return content_ids(tokenizer, [*prompt, {"role": "assistant", "content": answer}], options)


def judge_ids(tokenizer: Tokenizer, rubric: str, prompt: Messages, answer: str) -> list[int]:
    """The judge's input, up to the rating's token. It has no system message of the policy's."""
    turns = [message for message in prompt if message["role"] != "system"]
    said = (f"{each['role']}: {each.get('content') or each.get('tool_calls')}" for each in turns)
    question = turns[0]["content"] if len(turns) == 1 else "\n\n".join(said)
    # A tokenizer may join the space to the digit, so the text is cut after tokenising.
    return _rated(tokenizer, rubric, question, answer, RATINGS[0])[:-1]


@functools.lru_cache(maxsize=2)
def rating_ids(tokenizer: Tokenizer) -> list[int]:
    """The token of each rating."""
    if not tokenizer.chat_template:
        raise InputError("A judge must be a chat model, and this one has no chat template.")
    replies = [_rated(tokenizer, "", "", "", rating) for rating in RATINGS]
    if {len(reply) for reply in replies} != {shared_length(replies) + 1}:
        raise InputError("This model cannot judge: a digit is not one token of its vocabulary.")
    return [reply[-1] for reply in replies]


def _rated(tokenizer: Tokenizer, rubric: str, question: str, answer: str, rating: int) -> list[int]:
    content = _QUESTION.format(
        rubric=rubric.strip(), question=question, answer=answer, worst=RATINGS[0], best=RATINGS[-1]
    )
    opening = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    return text_ids(tokenizer, f"{opening}{_REPLY_START}{rating}", add_special_tokens=False)
