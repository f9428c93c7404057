"""JSON Lines, and JSON documents read one row at a time."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vramplan.inputs.columns import CONVERSATION_NAMES, column_key
from vramplan.inputs.formats.text import filled_lines
from vramplan.inputs.rows import (
    MAX_ROW_CHARACTERS,
    MAX_ROW_NESTING,
    TOO_DEEP,
    TOO_LONG,
    BadRowError,
    fields_of,
    is_conversation,
)
from vramplan.inputs.source import Source

_READ_CHARACTERS = 1 << 16
_NOT_SPACE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_DELIMITING_DECODER = json.JSONDecoder(parse_int=str)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise BadRowError(f"the key {repeated!r:.40} occurs twice; keep one")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def parse_json(text: str) -> Any:
    """One JSON value, refused unless it can be tokenised and written back as it came."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") > MAX_ROW_NESTING:
            _check_nesting(value)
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


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_ROW_NESTING + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise BadRowError(TOO_DEEP)


class JsonLines:
    """A value on each line, so a broken line spoils only its own row."""

    columns = None

    def __init__(self, source: Source) -> None:
        self._source = source

    def records(self) -> Iterator[tuple[int, str | None]]:
        return filled_lines(self._source)

    def size(self, record: str | None) -> int:
        return len(record or "")

    def parse(self, record: str | None) -> dict[str, Any]:
        if record is None:
            raise BadRowError(TOO_LONG)
        return fields_of(parse_json(record.strip()))


class JsonDocument(JsonLines):
    """An array of rows, objects one after another, or an object around one array of rows."""

    def records(self) -> Iterator[tuple[int, str]]:
        cursor = _Cursor(self._source)
        while opening := cursor.peek():
            if opening == "[":
                yield from cursor.items()
                continue
            line, text = cursor.value()
            alone = cursor.values_read == 1 and not cursor.peek()
            wrapped = _wrapped_rows(text) if alone else []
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


class _Cursor:
    """Walks a document while holding about one row of it. `json` itself finds where values end."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._pieces = source.pieces(_READ_CHARACTERS)
        self._text = ""
        self._position = 0
        self._line = 1
        self.values_read = 0

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match.group()

    def items(self) -> Iterator[tuple[int, str]]:
        self._advance(self._position + 1)
        while self.peek() != "]":
            yield self.value()
            separator = self.peek()
            if separator == ",":
                self._advance(self._position + 1)
            elif separator != "]":
                raise self._source.error("not valid JSON: a ',' or ']' is missing", self._line)
        self._advance(self._position + 1)

    def value(self) -> tuple[int, str]:
        """(line, text) of the next value."""
        while True:
            try:
                _, end = _DELIMITING_DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                self._read_more_or_refuse(error)
                continue
            except RecursionError:
                raise self._source.error(TOO_DEEP, self._line) from None
            # A number at the end of what was read may go on.
            if len(self._text) - end > len("e+") or not self._read_more():
                break
        line, text = self._line, self._text[self._position : end]
        self._advance(end)
        self.values_read += 1
        return line, text

    def _read_more_or_refuse(self, error: json.JSONDecodeError) -> None:
        line = self._line + self._text.count("\n", self._position, error.pos)
        # No token spans lines, so more text cannot mend an error on a finished line.
        finished = "\n" in self._text[error.pos :]
        if not finished and len(self._text) - self._position > MAX_ROW_CHARACTERS:
            raise self._source.error(f"{TOO_LONG}; save the rows as JSON Lines", self._line)
        if finished or not self._read_more():
            raise self._source.error(f"not valid JSON: {error.msg}", line)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the unread text, so that parsing a long value again stays linear."""
        parts = [self._text[self._position :]]
        missing = max(len(parts[0]), _READ_CHARACTERS)
        for _, piece in self._pieces:
            parts.append(piece)
            missing -= len(piece)
            if missing <= 0:
                break
        if len(parts) == 1:
            return False
        self._text, self._position = "".join(parts), 0
        return True
