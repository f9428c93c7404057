"""Conversations as other tools write them, made into the messages that chat templates take."""

from typing import Any

from vramplan.inputs.formats.json_rows import parse_json
from vramplan.inputs.rows import BadRowError

Messages = list[dict[str, Any]]

# ShareGPT's speakers, with those that LLaMA-Factory adds for tools.
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_OWN_ROLES = ("system", "user", "assistant", "tool")


def as_messages(value: Any) -> Any:
    """A conversation, or a lone turn, as a list of plain messages. Anything else as it is."""
    turns = [value] if isinstance(value, dict) else value
    return [_message(turn) for turn in turns] if is_talk(value) else value


def is_talk(value: Any) -> bool:
    """Whether it is a turn, or a list of them."""
    turns = [value] if isinstance(value, dict) else value
    return isinstance(turns, list) and bool(turns) and all(map(_is_turn, turns))


def is_sharegpt(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _is_turn(value[0]) and "from" in value[0]


def as_tools(value: Any) -> Any:
    """Tools in the form that chat templates take. ShareGPT lists the bare functions."""
    tools = parse_json(value) if isinstance(value, str) and value else value
    if not isinstance(tools, list):
        return tools
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "function" not in tool
        else tool
        for tool in tools
    ]


def with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI sends a call's arguments as JSON text, which a template would quote once more."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return message
    functions = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    parsed = [call | _call(function) for call, function in zip(calls, functions, strict=True)]
    return message | {"tool_calls": parsed}


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    if "role" not in turn:
        return _of_sharegpt(turn)
    content = turn.get("content")
    if isinstance(content, list) and (texts := list(map(_text_of, content))) and None not in texts:
        # Many templates take only a string, and some write nothing for a list. vLLM joins so too.
        return turn | {"content": "\n".join(map(str, texts))}
    return turn


def _text_of(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type", "text") == "text":
        part = part.get("text", part.get("value"))  # The second is LLaMA-Factory's.
    return part if isinstance(part, str) else None


def _of_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker, value = str(turn["from"]), turn["value"]
    role = _ROLES.get(speaker.lower(), speaker.lower())
    if role not in _OWN_ROLES:
        raise BadRowError(f"a turn is from {speaker!r:.40}, not one of {', '.join(_ROLES)}, system")
    if speaker != "function_call":
        return {"role": role, "content": value}
    calls = parse_json(value) if isinstance(value, str) else value
    listed = calls if isinstance(calls, list) else [calls]
    return {"role": role, "content": "", "tool_calls": list(map(_call, listed))}


def _call(function: Any) -> dict[str, Any]:
    if not isinstance(function, dict) or "name" not in function:
        raise BadRowError(f"the tool call {function!r:.40} has no name")
    arguments = function.get("arguments", {})
    parsed = parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
    return {"type": "function", "function": {"name": function["name"], "arguments": parsed}}
