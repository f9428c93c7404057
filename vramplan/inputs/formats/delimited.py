"""CSV and TSV, as programs and spreadsheets save them. Cells stay text: `007` is not a number."""

from __future__ import annotations

import ast
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from vramplan.inputs.columns import CONVERSATION_NAMES, column_key
from vramplan.inputs.formats.json_rows import parse_json
from vramplan.inputs.rows import (
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    BadRowError,
    is_conversation,
)
from vramplan.inputs.source import Source

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
"""For a file of one column, whose commas are all text."""
_HEADER_SEARCH_LINES = 50
_MAX_HEADER_CHARACTERS = 1_000_000
_MAX_PYTHON_LITERAL_CHARACTERS = 1_000_000
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{\s*[\"']")


@dataclass(frozen=True, slots=True)
class Header:
    delimiter: str
    cells: list[str]
    last_line: int
    recognised: bool
    """Whether one of the cells is a name that was looked for."""


def find_header(source: Source, names: Collection[str]) -> Header | None:
    """The header and its delimiter, below any title lines; None for an empty file."""
    # The limit is global to the csv module, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = (line for _, line in islice(source.pieces(_MAX_HEADER_CHARACTERS), _HEADER_SEARCH_LINES))
    lines = list(takewhile(lambda line: len(line) < _MAX_HEADER_CHARACTERS, head))
    headers = [_header_with(delimiter, lines, names) for delimiter in _DELIMITERS]
    best = max(
        filter(None, headers),
        key=lambda header: (header.recognised, _filled(header.cells), len(header.cells)),
        default=None,
    )
    if best and len(best.cells) == 1:
        return Header(_NO_DELIMITER, best.cells, best.last_line, best.recognised)
    return best


def _header_with(delimiter: str, lines: list[str], names: Collection[str]) -> Header | None:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records = [
        Header(delimiter, cells, reader.line_num, any(column_key(cell) in names for cell in cells))
        for cells in reader
        if _filled(cells)
    ]
    # A title is narrower than the header, so nothing below a record as wide can be the header.
    widening: list[Header] = []
    for record in records:
        is_comment = record.cells[0].startswith("# ") and not record.recognised
        if not is_comment and (not widening or _filled(record.cells) > _filled(widening[-1].cells)):
            widening.append(record)
    return max(
        widening, key=lambda record: (record.recognised, _filled(record.cells) > 1), default=None
    )


def _filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


class Delimited:
    def __init__(self, source: Source, header: Header, column: str | None) -> None:
        self._source = source
        self._header = header
        names = [cell.strip() for cell in header.cells]
        while not names[-1]:
            names.pop()
        self.columns = [name or f"column_{place}" for place, name in enumerate(names, 1)]
        if len(self.columns) > MAX_COLUMNS:
            raise source.error(f"more columns than the limit of {MAX_COLUMNS:,}", header.last_line)
        repeated, times = Counter(self.columns).most_common(1)[0]
        if times > 1:
            raise source.error(f"two columns are named {repeated!r}; rename one", header.last_line)
        keys = {*CONVERSATION_NAMES, column_key(column or "prompt")}
        self._conversation_columns = [name for name in self.columns if column_key(name) in keys]
        # `id, prompt` is typed with a space after each comma; elsewhere such a space is text.
        self._padded = self._is_padded()

    def _is_padded(self) -> bool:
        lines = islice(self._source.lines(), self._header.last_line - 1, None)
        return f"{self._header.delimiter} " in (next(lines)[1] or "")

    def records(self) -> Iterator[tuple[int, list[str] | BadRowError]]:
        feed = _Feed(self._source, self._header.last_line)
        reader = csv.reader(
            feed, delimiter=self._header.delimiter, skipinitialspace=self._padded, strict=True
        )
        while True:
            feed.start_record()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                yield feed.first_line, self._misquoted(feed)
                continue
            # Files that were joined with `cat` repeat their header.
            is_header = cells == self._header.cells and len(self.columns) > 1
            if any(map(str.strip, cells)) and not is_header:
                yield feed.first_line, cells

    def _misquoted(self, feed: _Feed) -> list[str] | BadRowError:
        cause = 'a quote does not close at the end of its cell; write "" for a quote inside one'
        if len(feed.lines) > 1:
            # Where this row ends, and so where the next ones begin, is unknown.
            raise self._source.error(cause, feed.first_line)
        if self._header.delimiter in ("\t", _NO_DELIMITER):
            return feed.lines[0].removesuffix("\n").split(self._header.delimiter)
        return BadRowError(cause)

    def size(self, record: list[str] | BadRowError) -> int:
        return sum(map(len, record)) if isinstance(record, list) else 0

    def parse(self, record: list[str] | BadRowError) -> dict[str, Any]:
        if isinstance(record, BadRowError):
            raise record
        width = len(self.columns)
        if len(record) < width or _filled(record[width:]):
            advice = (
                f"quote cells that contain {self._header.delimiter!r}"
                if len(record) > width
                else "add the missing ones, even if empty"
            )
            raise BadRowError(f"the header has {width} cells and this row {len(record)}; {advice}")
        fields: dict[str, Any] = dict(zip(self.columns, record, strict=False))
        for name in self._conversation_columns:
            if _LIST_OF_OBJECTS.match(fields[name]):
                fields[name] = _conversation_or_text(fields[name])
        return fields


def _conversation_or_text(cell: str) -> Any:
    """Messages in a cell are JSON, or Python's notation where pandas wrote them."""
    value = list_in_cell(cell)
    return value if is_conversation(value) else cell


def list_in_cell(cell: str) -> Any:
    """The value that a cell spells in JSON or in Python's notation; None if it spells none."""
    with suppress(BadRowError):
        return parse_json(cell)
    if len(cell) <= _MAX_PYTHON_LITERAL_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    return None


class _Feed:
    """Gives `csv.reader` the lines below the header, and remembers those of the current record."""

    def __init__(self, source: Source, header_line: int) -> None:
        self._source = source
        self._remaining = islice(source.lines(), header_line, None)
        self.first_line = header_line + 1
        self.lines: list[str] = []
        self._characters = 0

    def start_record(self) -> None:
        self.first_line += len(self.lines)
        self.lines, self._characters = [], 0

    def __iter__(self) -> _Feed:
        return self

    def __next__(self) -> str:
        _, line = next(self._remaining)
        if line is None or self._characters + len(line) > MAX_ROW_CHARACTERS:
            raise self._source.error(f"{TOO_LONG}; a quote may be left open", self.first_line)
        self._characters += len(line)
        self.lines.append(line)
        return line
