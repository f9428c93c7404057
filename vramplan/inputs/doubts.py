"""What a row may lose or mangle on its way to the model, though it can be used."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vramplan.inputs.columns import column_key
from vramplan.inputs.examples import Content, Pair, value_of
from vramplan.inputs.layouts import request_body
from vramplan.inputs.messages import Messages

logger = logging.getLogger(__name__)

SAME_TOKENS = (
    "chosen and rejected are the same tokens, so the pair teaches nothing. The chat template may "
    "leave out what differs, or max_length cut it off"
)
# The marks of a turn in ChatML and Llama 3, Mistral, Gemma and DeepSeek.
_MARKUP = re.compile(r"<\|\w+\|>|\[INST\]|<start_of_turn>|<\uff5c\w+\uff5c>")
_FLAGS = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "seed",
    "stop",
    "logprobs",
)
_NO_FLAGS = (
    "response_format",
    "logit_bias",
    "presence_penalty",
    "frequency_penalty",
    "tool_choice",
)


def of_conversation(template: Any, messages: Content, options: Mapping[str, Any]) -> Iterator[str]:
    """Of messages that a chat template is about to render."""
    if isinstance(messages, str):
        return
    asked = (str(message.get("content")) for message in messages if message["role"] == "user")
    if any(map(_MARKUP.search, asked)):
        yield (
            "the prompt already holds chat markup, and the chat template adds its own. Take the "
            "markup out, or send the text as it is: `run generate --raw`, `pairs --plain`"
        )
    source = str(options.get("chat_template", template))
    given = {name for name, value in options.items() if value is not None} - {"chat_template"}
    given |= {"tool_calls" for message in messages if message.get("tool_calls")}
    for name in sorted(name for name in given if name not in source):
        yield f"the model's chat template has no `{name}`, so that does not reach the model"
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    functions = (call.get("function", call) for call in calls if isinstance(call, dict))
    are_text = any(isinstance(f, dict) and isinstance(f.get("arguments"), str) for f in functions)
    if are_text and "tool_calls" in source and "arguments is string" not in source:
        yield "a tool call's arguments are JSON text, which the template may quote. Store objects"


def of_prompt(fields: Mapping[str, Any], column: str | None, messages: Messages) -> Iterator[str]:
    if column and column_key(column) == "instruction" and value_of(fields, "input"):
        yield "`input` is not added to `instruction`. Drop --column, and it is"
    if messages[-1]["role"] == "user" and not messages[-1].get("content"):
        yield "the last message is empty"


def of_pair(fields: Mapping[str, Any], pair: Pair) -> Iterator[str]:
    if not pair.shares_start:
        yield (
            "there is no prompt, and chosen and rejected have no common start, so TRL's rule may "
            "leave one character of each. Name the prompt's column with --column"
        )
    system = value_of(fields, "system")
    start = pair.prompt if isinstance(pair.prompt, str) else str(pair.prompt[0].get("content"))
    if system and not start.startswith(str(system)):
        yield "the `system` column is ignored. Make it the start of the prompt"


def of_request(fields: Mapping[str, Any], applied: Mapping[str, Any]) -> Iterator[str]:
    """Of a line of a batch file, given the sampling settings that hold for every row."""
    body = request_body(fields)
    for name in _FLAGS + _NO_FLAGS:
        if body.get(name) not in (None, "auto", applied.get(name, 0)):
            flag = f"--{name.replace('_', '-')}"
            way_out = f". {flag} sets it for all rows" if name in _FLAGS else ""
            yield f"the request's own `{name}` is not applied{way_out}"


class Doubts:
    """Says each doubt at its first row, and at the end how many rows had it."""

    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()

    def are_new(self, doubts: Iterable[str]) -> list[str]:
        distinct = list(dict.fromkeys(doubts))
        self._rows.update(distinct)
        return [doubt for doubt in distinct if self._rows[doubt] == 1]

    def sum_up(self, among: str) -> None:
        for doubt, rows in self._rows.items():
            if rows > 1:
                logger.warning("In %s %s, %s.", f"{rows:,}", among, doubt.partition(". ")[0])
