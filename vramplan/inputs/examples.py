"""What a row says, before any tokenizer: its prompt, or its preference pair."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vramplan.inputs.columns import PROMPT_NAMES, find_column, list_columns
from vramplan.inputs.formats.delimited import list_in_cell
from vramplan.inputs.formats.json_rows import parse_json
from vramplan.inputs.messages import Messages
from vramplan.inputs.rows import BadRowError, is_conversation

Content = str | Messages
"""Plain text, or a conversation."""


@dataclass(frozen=True, slots=True)
class Pair:
    """A preference pair in TRL's explicit form: three plain texts, or three conversations."""

    prompt: Any
    chosen: Any
    rejected: Any
    template_options: dict[str, Any]
    shares_start: bool = True
    """False where the prompt had to be found in the answers, and they begin differently."""


def column_with_value(fields: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """The first of the named columns that is not null, which is how tables store a gap."""
    return find_column([name for name, value in fields.items() if value is not None], names)


def value_of(fields: Mapping[str, Any], *names: str) -> Any:
    column = column_with_value(fields, names)
    return None if column is None else fields[column]


def content_of(fields: Mapping[str, Any], *names: str) -> Content:
    """The text or conversation in the first column that has one of the names."""
    column = column_with_value(fields, names)
    if column is None:
        raise BadRowError(f"no value for {names[0]}; the row has {list_columns(fields)}")
    value = fields[column]
    if isinstance(value, str):
        return value
    if not is_conversation(value):
        raise BadRowError(
            f"{column} is {value!r:.40}, not text or a list of messages with a role and content"
        )
    for message in value:
        _check_message(message, column)
    return list(value)


def _check_message(message: dict[str, Any], column: str) -> None:
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise BadRowError(f"a message in {column} has no content")
    parts = content if isinstance(content, list) else []
    if any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts):
        raise BadRowError(f"a message in {column} holds more than text, which is not supported")


def prompt_names(column: str | None) -> tuple[str, ...]:
    return (column,) if column else PROMPT_NAMES


def conversation_of(fields: Mapping[str, Any], column: str | None, system: str | None) -> Messages:
    """The messages to answer. `system`, else the row's `system` field, is the system message."""
    prompt = content_of(fields, *prompt_names(column))
    if isinstance(prompt, str) and not prompt.strip():
        raise BadRowError("the prompt is empty")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is None:
        system = value_of(fields, "system") or None
    if not isinstance(system, str):
        return messages
    turns = messages[1:] if messages[0]["role"] == "system" else messages
    return [{"role": "system", "content": system}, *turns]


def as_plain_text(messages: Messages) -> str:
    """The prompt for a model without a chat template: the system text, a blank line, the rest."""
    roles = [message["role"] for message in messages]
    texts = [message["content"] for message in messages]
    if roles not in (["user"], ["system", "user"]) or not all(isinstance(t, str) for t in texts):
        raise BadRowError("a conversation of several turns needs a model with a chat template")
    return "\n\n".join(texts)


def template_options_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The row's `tools` and `chat_template_kwargs`, as arguments of the chat template."""
    tools, options = (
        parse_json(value) if isinstance(value, str) and value else value
        for value in (fields.get("tools"), fields.get("chat_template_kwargs"))
    )
    if options and not isinstance(options, dict):
        raise BadRowError(f"chat_template_kwargs is {options!r:.40}, not an object")
    # An empty list of tools would make Llama's template write its tool instructions.
    return {"tools": tools or None, **(options or {})}


def pair_of(fields: Mapping[str, Any], column: str | None = None) -> Pair:
    """The pair in any of TRL's four forms: plain or conversational, explicit or implicit prompt."""
    chosen, rejected = content_of(fields, "chosen"), content_of(fields, "rejected")
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise BadRowError("one of chosen and rejected is text and the other a list of messages")
    prompt = _explicit_prompt(fields, column, chosen, rejected)
    shares_start = prompt is not None or chosen[:1] == rejected[:1]
    if prompt is None:
        start = _answers_start(chosen, rejected)
        prompt, chosen, rejected = chosen[:start], chosen[start:], rejected[start:]
    if isinstance(chosen, str):
        return Pair(prompt, chosen, rejected, {}, shares_start)
    if not prompt:
        raise BadRowError("there is no prompt, and chosen and rejected share no first message")
    return Pair(prompt, chosen, rejected, template_options_of(fields))


def with_system(pair: Pair, fields: Mapping[str, Any]) -> Pair:
    """The pair after the row's `system` field, if it is a conversation without such a message."""
    system = value_of(fields, "system")
    if not isinstance(system, str) or isinstance(pair.prompt, str):
        return pair
    is_missing = system and pair.prompt[0]["role"] != "system"
    first = [{"role": "system", "content": system}] if is_missing else []
    return replace(pair, prompt=[*first, *pair.prompt])


def completions_of(fields: Mapping[str, Any]) -> list[str]:
    """The texts of a generated row."""
    completions = list_field(fields, "completions")
    if not completions:
        failure = value_of(fields, "error")
        raise BadRowError(f"its generation failed: {failure}" if failure else "no completions")
    if not all(isinstance(completion, str) for completion in completions):
        raise BadRowError("completions must be a list of texts")
    return completions


def list_field(fields: Mapping[str, Any], name: str) -> list[Any] | None:
    value = value_of(fields, name)
    if value is None or value == "":
        return None
    parsed = list_in_cell(value) if isinstance(value, str) else value
    if not isinstance(parsed, list):
        raise BadRowError(f"{name} is {value!r:.40}, not a list")
    return parsed


def _explicit_prompt(
    fields: Mapping[str, Any], column: str | None, chosen: Content, rejected: Content
) -> Content | None:
    """The row's prompt; None where the answers carry it, even if a column repeats it."""
    # In preference data, `messages` is a copy of the chosen conversation.
    names = [name for name in prompt_names(column) if column or name != "messages"]
    found = column_with_value(fields, names)
    if found is None and column is None:
        return None
    prompt = content_of(fields, *names)
    if isinstance(chosen, str):
        if not isinstance(prompt, str):
            raise BadRowError("the prompt is a list of messages, but chosen and rejected are text")
        repeated = chosen.startswith(prompt) and str(rejected).startswith(prompt)
        return None if repeated and found != "prompt" and not column else prompt
    if not isinstance(prompt, str):
        return prompt
    repeated = chosen[0]["role"] in ("system", "user")
    return None if repeated else [{"role": "user", "content": prompt}]


def _answers_start(chosen: Content, rejected: Content) -> int:
    """Where `trl.extract_prompt` splits: at the first difference, or before the space ahead of it.

    Where one answer is the start of the other, TRL leaves it its last character or message.
    """
    if not chosen or not rejected:
        raise BadRowError("there is no prompt, and chosen or rejected is empty")
    for place, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return place - 1 if chosen[place - 1] == " " else place
    return min(len(chosen), len(rejected)) - 1
