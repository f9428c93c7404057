"""JSON Lines, and JSON documents read one row at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import ijson

from vramplan.inputs.columns import CONVERSATION_NAMES, column_key
from vramplan.inputs.formats.text import Lines
from vramplan.inputs.rows import (
    MAX_ROW_CHARACTERS,
    MAX_ROW_NESTING,
    TOO_DEEP,
    TOO_LONG,
    BadRowError,
    fields_of,
    is_conversation,
)
from vramplan.inputs.source import InputFile

_READ_CHARACTERS = 1 << 16  # ijson's own default.
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_BRACKETS = {"start_map": "{", "end_map": "}", "start_array": "[", "end_array": "]"}
# ijson refuses the NaN and Infinity that Python writes, and reads half a surrogate pair as "?".
# So these pass through it as arbitrary numbers and an inert escape, and are put back afterwards.
_DISGUISES = {"NaN": "7" + "4815162342" * 3, "Infinity": "9" + "4815162342" * 3, "\\u": "\\u0000"}
_CUT_DISGUISE = re.compile(r"(Na?|I[nfity]{0,6}|\\)?\Z")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise BadRowError(f"the key {repeated!r:.40} occurs twice; keep one")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=float)  # ijson's fractions are Decimals.


def parse_json(text: str) -> Any:
    """One JSON value, refused unless it can be tokenised and written back as it came."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") > MAX_ROW_NESTING and _is_deeper(value):
            raise BadRowError(TOO_DEEP)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise BadRowError(f"not valid JSON: {error.msg} (character {error.pos + 1})") from None
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except UnicodeEncodeError:
        raise BadRowError("a \\u escape is half of a character (a lone surrogate)") from None
    except ValueError:
        raise BadRowError("a number has too many digits; quote it") from None
    return value


def _is_deeper(value: Any, levels: int = MAX_ROW_NESTING) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)


class JsonLines(Lines):
    """JSON with a value on each line, so a broken line spoils only its own row."""

    def parse(self, record: str) -> dict[str, Any]:
        return fields_of(parse_json(record.strip()))


class JsonDocument(JsonLines):
    """An array of rows, objects one after another, or an object around one array of rows."""

    def records(self) -> Iterator[tuple[int, str]]:
        values = _values(self._source)
        head = list(islice(values, 2))
        for line, text, is_item in chain(head, values):
            wrapped = _wrapped_rows(text) if len(head) == 1 and not is_item else []
            yield from [(line, json.dumps(row)) for row in wrapped] or [(line, text)]


def _wrapped_rows(text: str) -> list[Any]:
    """The rows in `{"version": 1, "data": [rows]}`; none where the object is itself a row."""
    try:
        fields = fields_of(parse_json(text))
    except BadRowError:
        return []
    lists = [item for item in fields.values() if isinstance(item, list) and item]
    is_row = any(column_key(key) in CONVERSATION_NAMES for key in fields)
    return [] if is_row or len(lists) != 1 or is_conversation(lists[0]) else lists[0]


def _values(source: InputFile) -> Iterator[tuple[int, str, bool]]:
    """(line, text, whether it is in an array) of each outermost value, or of its items.

    Rows go on as text, so that `parse_json` gives them the values and errors of JSON Lines.
    """
    parts: list[str] = []
    first_line, depth, is_item, held_characters = 1, 0, False, 0
    for line, characters, events in _events(source):
        held_characters += characters
        for event, value in events:
            if not parts:
                first_line = line
                if event == ("end_array" if is_item else "start_array"):
                    is_item = not is_item
                    continue
            if event.startswith("start"):
                depth += 1
                parts.append(_BRACKETS[event])
            elif event.startswith("end"):
                depth -= 1
                parts[-1] = parts[-1].removesuffix(",") + _BRACKETS[event] + ","
            else:
                text = str(value) if type(value) is int else _ENCODER.encode(value)  # for speed
                parts.append(text + (":" if event == "map_key" else ","))
            if not depth:
                text, parts, held_characters = "".join(parts)[:-1], [], 0
                for plain, disguise in _DISGUISES.items():
                    text = text.replace(disguise, plain)
                yield first_line, text, is_item
        if held_characters > MAX_ROW_CHARACTERS + _READ_CHARACTERS:
            raise source.error(f"{TOO_LONG}; save the rows as JSON Lines", first_line)


def _events(source: InputFile) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """(line, length, ijson's events) for each piece of the file."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    line, rest = 1, ""
    try:
        for line, piece in source.pieces(_READ_CHARACTERS):
            text = rest + piece
            for plain, disguise in _DISGUISES.items():
                text = text.replace(plain, disguise)
            rest = "" if piece.endswith("\n") else _CUT_DISGUISE.findall(text[-8:])[0]
            if whole := text.removesuffix(rest):  # To ijson, no bytes are the file's end.
                parser.send(whole.encode())
            yield line, len(piece), events
            events.clear()
        parser.send(f"{rest}\n".encode())
        parser.close()
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise source.error(f"not valid JSON ({cause})", line) from None
    except (ValueError, ArithmeticError, SystemError):  # The last is how its C code says so.
        raise source.error("a number has too many digits; quote it", line) from None
    yield line, 0, events
