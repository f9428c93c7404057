"""Finding columns by their usual names, and reading numbers as spreadsheets write them."""

import re
from collections.abc import Collection, Iterable

from vramplan.inputs.rows import BadRowError

PROMPT_NAMES = ("prompt", "question", "instruction", "messages")
"""Columns that may hold the prompt, in order of preference."""
CONVERSATION_NAMES = (*PROMPT_NAMES, "chosen", "rejected", "conversations")
"""Columns that may hold a list of messages."""
KNOWN_NAMES = frozenset({*CONVERSATION_NAMES, "model", "completions"})
"""Names by which a header is told from a title above it."""

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?")
_COMMA_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def column_key(name: str) -> str:
    """A header without its letter case and spacing: ` GPU Count` is `gpu_count`."""
    return "_".join(name.replace("-", " ").casefold().split())


def find_column(columns: Collection[str], names: Iterable[str]) -> str | None:
    """The column, as the file spells it, that has the first of `names` to occur."""
    for name in names:
        if name in columns:
            return name
        key = column_key(name)
        matches = [column for column in columns if column_key(str(column)) == key]
        if len(matches) > 1:
            raise BadRowError(f"both {matches[0]!r} and {matches[1]!r} could be {name}; rename one")
        if matches:
            return matches[0]
    return None


def list_columns(columns: Iterable[str]) -> str:
    return f"{', '.join(map(repr, columns)):.300}" or "none"


def plain_number(text: str) -> str:
    """`0,6` as `0.6`; any other text as it is. Raises ValueError where a comma could be either."""
    number = text.strip()
    if _COMMA_OR_THOUSANDS.fullmatch(number):
        whole, decimal = number.replace(",", ""), number.replace(",", ".")
        raise ValueError(f"{number!r} could be {whole} or {decimal}; write it without the comma")
    return number.replace(",", ".") if _DECIMAL_COMMA.fullmatch(number) else text
