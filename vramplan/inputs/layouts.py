"""Rows in other tools' layouts, restated in TRL's, which is the one that the rest reads."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from vramplan.core import Settings
from vramplan.inputs.columns import CONVERSATION_NAMES, column_key, find_column, list_columns
from vramplan.inputs.examples import column_with_value, value_of
from vramplan.inputs.formats.delimited import list_in_cell
from vramplan.inputs.messages import as_messages, as_tools, is_sharegpt, with_parsed_arguments
from vramplan.inputs.rows import BadRowError, is_conversation

Fields = dict[str, Any]

PROMPT_COLUMN, RAW_PROMPT = "prompt_column", "raw_prompt"
"""Where a generated row says that --column or --raw was given."""

# Braces around anything but a name stay, so a template can show JSON or LaTeX's `\boxed{}`.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
_TAKEN_FROM_A_REQUEST = ("messages", "prompt", "tools", "chat_template_kwargs", "max_tokens")


class RowLayout(msgspec.Struct, frozen=True, kw_only=True):
    """Where the user says that a row keeps its parts."""

    column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    template: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> "RowLayout":
        return cls(**{name: getattr(settings, name) for name in cls.__struct_fields__})

    def columns(self) -> list[str]:
        """Those that it names, the prompt's first."""
        in_template = _PLACEHOLDER.findall(self.template or "")
        named = [self.column, *in_template, self.chosen_column, self.rejected_column]
        return list(filter(None, named))

    def restate(self, row: Mapping[str, Any]) -> Fields:
        """The row with its prompt, its answers and its tools under TRL's names and in its forms."""
        fields = _of_request(dict(row))
        for ours, theirs in (("chosen", self.chosen_column), ("rejected", self.rejected_column)):
            if theirs:
                fields[ours] = value_of(row, theirs)
        if self.template is not None:
            fields["prompt"] = self.filled(row)
        elif self.column is None and isinstance(row.get(PROMPT_COLUMN), str):
            fields["prompt"] = value_of(row, row[PROMPT_COLUMN])
        elif self.column is None:
            fields |= _of_nemo_rl(fields) or _of_alpaca(fields) or _of_sharegpt(fields)
        talk = {*CONVERSATION_NAMES, "completion", column_key(self.column or "")}
        fields |= {name: as_messages(fields[name]) for name in fields if column_key(name) in talk}
        if isinstance(fields.get("system"), list):
            (message,) = as_messages({"role": "system", "content": fields["system"]})
            fields["system"] = message["content"]
        return _with_answers_as_messages(fields, self.column)

    def filled(self, row: Mapping[str, Any]) -> str:
        def value(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            column = find_column(row, [match[1]])
            if column is None or row[column] is None:
                raise BadRowError(f"no value for {match[0]}; the row has {list_columns(row)}")
            found = row[column]
            return found if isinstance(found, str) else msgspec.json.encode(found).decode()

        return _PLACEHOLDER.sub(value, self.template or "")


def request_body(fields: Mapping[str, Any]) -> Fields:
    """The request in a line of an OpenAI batch file; empty for any other row."""
    body = fields.get("body")
    return body if isinstance(body, dict) and {"messages", "prompt"} & body.keys() else {}


def is_raw(fields: Mapping[str, Any]) -> bool:
    """Whether the row's prompt is answered as it is, with no chat template."""
    return fields.get(RAW_PROMPT) is True or "prompt" in request_body(fields)


def _of_request(fields: Fields) -> Fields:
    body = request_body(fields)
    taken = {name: body[name] for name in _TAKEN_FROM_A_REQUEST if name in body}
    if body.get("max_completion_tokens"):
        taken["max_tokens"] = body["max_completion_tokens"]
    if is_conversation(taken.get("messages")):
        taken["messages"] = list(map(with_parsed_arguments, taken["messages"]))
    return taken | fields


def _of_nemo_rl(fields: Fields) -> Fields:
    """A `context` with two ranked `completions`, of which the lower rank is preferred."""
    ranked = fields.get("completions")
    if "context" not in fields or not isinstance(ranked, list):
        return {}
    if not all(isinstance(each, dict) and "completion" in each for each in ranked):
        return {"prompt": fields["context"]} if is_conversation(fields["context"]) else {}
    ranks = [each.get("rank") for each in ranked]
    if len(ranks) != 2 or not all(isinstance(rank, int | float) for rank in ranks):
        raise BadRowError("a pair of NeMo RL has two completions, each with a number as its rank")
    if ranks[0] == ranks[1]:
        raise BadRowError("the two completions have the same rank")
    chosen, rejected = (each["completion"] for each in sorted(ranked, key=lambda c: c["rank"]))
    return {"prompt": fields["context"], "chosen": chosen, "rejected": rejected}


def _of_alpaca(fields: Fields) -> Fields:
    """The instruction and, on the next line, its `input`, after any `history`: as LLaMA-Factory."""
    instruction, more = value_of(fields, "instruction"), value_of(fields, "input")
    if not isinstance(instruction, str) or column_with_value(fields, ["prompt", "question"]):
        return {}
    text = "\n".join(str(part) for part in (instruction, more) if part not in ("", None))
    history = value_of(fields, "history")
    history = list_in_cell(history) if isinstance(history, str) else history
    if not history or not isinstance(history, list):
        return {"instruction": text}
    if not all(isinstance(exchange, list | tuple) and len(exchange) == 2 for exchange in history):
        raise BadRowError("history is not a list of [question, answer]")
    said = [*(part for exchange in history for part in exchange), text]
    roles = ("user", "assistant")
    return {"prompt": [{"role": roles[at % 2], "content": part} for at, part in enumerate(said)]}


def _of_sharegpt(fields: Fields) -> Fields:
    """The whole conversation, and as the prompt all but the answer that it may end with."""
    turns = value_of(fields, "conversations", "conversation")
    turns = list_in_cell(turns) if isinstance(turns, str) else turns
    turns = turns or (fields["messages"] if is_sharegpt(fields.get("messages")) else None)
    if not is_conversation(messages := as_messages(turns)):
        return {}
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    has_prompt = column_with_value(fields, ["prompt", "question"]) or not asked
    restated = {"messages": messages, "tools": as_tools(fields.get("tools"))}
    return restated if has_prompt else restated | {"prompt": asked}


def _with_answers_as_messages(fields: Fields, column: str | None) -> Fields:
    """After a conversation, an answer that is text is the assistant's next message."""
    answers = {name: value_of(fields, name) for name in ("chosen", "rejected")}
    if None in answers.values():
        return fields
    prompt, messages = value_of(fields, column or "prompt"), value_of(fields, "messages")
    # Where `messages` ends with an answer, it is a copy of the chosen conversation.
    if prompt is None and is_conversation(messages) and messages[-1]["role"] != "assistant":
        prompt = fields["prompt"] = messages
    if not is_conversation(prompt):
        return fields
    for name, answer in answers.items():
        if isinstance(answer, str):
            fields[name] = [{"role": "assistant", "content": answer}]
        elif is_conversation(answer) and answer[: len(prompt)] == prompt and answer != prompt:
            fields[name] = answer[len(prompt) :]
    return fields
