"""What every input format is read into, and the limits on one row."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 16_000_000  # These three are chosen.
MAX_ROW_NESTING = 32
MAX_COLUMNS = 10_000

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_ROW_NESTING} levels"


class BadRowError(Exception):
    """One row cannot be used, for the reason given; the rest of the file still can."""


@dataclass(frozen=True, slots=True)
class Row:
    """One record of an input. A row that could not be read has an `error` and no fields."""

    index: int
    """Position among the rows, from 0. Blank lines, titles and headers are not rows."""
    line: int
    """Line on which the row starts, from 1; the row's number in a format without lines."""
    fields: dict[str, Any]
    error: str | None = None


def fields_of(value: object) -> dict[str, Any]:
    """The fields of a row given as an object, a bare prompt or a bare conversation."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return {"prompt": value}
    if is_conversation(value):
        return {"messages": value}
    raise BadRowError(f"a row is an object, a prompt or a list of messages, not {value!r:.40}")


def is_conversation(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(message, dict) and "role" in message for message in value)
    )


def without_nulls(value: Any) -> Any:
    """The value less its null keys, with which Arrow gives all objects of a column one form."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def parsed_row(index: int, line: int, record: Any, parse: Callable[[Any], dict[str, Any]]) -> Row:
    """The record's row, which has an error if the record is a BadRowError or gives one."""
    try:
        if isinstance(record, BadRowError):
            raise record
        return Row(index, line, parse(record))
    except BadRowError as error:
        return Row(index, line, {}, str(error))


def rows_of(values: Iterable[object]) -> list[Row]:
    """Rows from prompts that are already in memory."""
    return [parsed_row(index, index + 1, value, fields_of) for index, value in enumerate(values)]
