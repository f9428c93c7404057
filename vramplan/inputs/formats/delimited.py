"""CSV and TSV, as programs and spreadsheets save them. Cells stay text: `007` is not a number."""

import ast
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any, NamedTuple

from vramplan.inputs.columns import CONVERSATION_NAMES, column_key
from vramplan.inputs.formats import Format
from vramplan.inputs.formats.json_rows import parse_json
from vramplan.inputs.messages import is_talk
from vramplan.inputs.rows import (
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    BadRowError,
)
from vramplan.inputs.source import InputFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # ASCII's unit separator.
"""The delimiter of a file of one column, whose commas are all text."""
_HEADER_SEARCH_LINES = 50  # Chosen.
_MAX_HEADER_CHARACTERS = 1_000_000  # Chosen: 100 for each of MAX_COLUMNS.
_MAX_PYTHON_LITERAL_CHARACTERS = 1_000_000  # Chosen: `literal_eval` builds a whole syntax tree.
_TURNS = re.compile(r"\s*\[?\s*\{")


class Header(NamedTuple):
    delimiter: str
    cells: list[str]
    last_line: int
    text: str  # of that line
    recognised: bool
    """Whether one of the cells is a name that was looked for."""


def find_header(source: InputFile, names: Collection[str]) -> Header | None:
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
    return best._replace(delimiter=_NO_DELIMITER) if best and len(best.cells) == 1 else best


def _header_with(delimiter: str, lines: list[str], names: Collection[str]) -> Header | None:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # A title is narrower than the header, so nothing below a record as wide can be the header.
    widening: list[Header] = []
    for cells in filter(_filled, reader):
        recognised, line = any(column_key(cell) in names for cell in cells), reader.line_num
        is_comment = cells[0].startswith("# ") and not recognised
        if not is_comment and (not widening or _filled(cells) > _filled(widening[-1].cells)):
            widening.append(Header(delimiter, cells, line, lines[line - 1], recognised))
    return max(
        widening, key=lambda record: (record.recognised, _filled(record.cells) > 1), default=None
    )


def _filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


class Delimited(Format):
    def __init__(self, source: InputFile, header: Header, column: str | None) -> None:
        self._source = source
        self._header = header
        names = [cell.strip() for cell in header.cells]
        while not names[-1]:
            names.pop()
        self.columns: list[str] = [name or f"column_{place}" for place, name in enumerate(names, 1)]
        if len(self.columns) > MAX_COLUMNS:
            raise source.error(f"more columns than the limit of {MAX_COLUMNS:,}", header.last_line)
        repeated, times = Counter(self.columns).most_common(1)[0]
        if times > 1:
            raise source.error(f"two columns are named {repeated!r}; rename one", header.last_line)
        keys = {*CONVERSATION_NAMES, column_key(column or "prompt")}
        self._conversation_columns = [name for name in self.columns if column_key(name) in keys]
        # `id, prompt` is typed with a space after each comma; elsewhere such a space is text.
        self._padded = f"{header.delimiter} " in header.text

    def records(self) -> Iterator[tuple[int, list[str] | BadRowError]]:
        taken: list[str] = []
        delimiter, lines = self._header.delimiter, self._feed(taken)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=self._padded, strict=True)
        while True:
            line = self._header.last_line + reader.line_num + 1
            taken.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                yield line, self._misquoted(taken, line)
                continue
            # Files that were joined with `cat` repeat their header.
            is_header = cells == self._header.cells and len(self.columns) > 1
            if any(map(str.strip, cells)) and not is_header:
                yield line, cells

    def _feed(self, taken: list[str]) -> Iterator[str]:
        """The lines below the header. Each is added to `taken`, the lines of the current record."""
        characters = 0
        for number, line in islice(self._source.lines(), self._header.last_line, None):
            characters = len(line or "") + (characters if taken else 0)
            if line is None or characters > MAX_ROW_CHARACTERS:
                cause = f"{TOO_LONG}; a quote may be left open"
                raise self._source.error(cause, number - len(taken))
            taken.append(line)
            yield line

    def _misquoted(self, lines: list[str], first_line: int) -> list[str] | BadRowError:
        cause = 'a quote does not close at the end of its cell; write "" for a quote inside one'
        if len(lines) > 1:
            # Where this row ends, and so where the next ones begin, is unknown.
            raise self._source.error(cause, first_line)
        if self._header.delimiter in ("\t", _NO_DELIMITER):
            return lines[0].removesuffix("\n").split(self._header.delimiter)
        return BadRowError(cause)

    def size(self, record: list[str]) -> int:
        return sum(map(len, record))

    def parse(self, record: list[str]) -> dict[str, Any]:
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
            cell = fields[name]  # Messages are JSON, or Python's notation where pandas wrote them.
            if _TURNS.match(cell) and is_talk(messages := list_in_cell(cell)):
                fields[name] = messages
        return fields


def list_in_cell(cell: str) -> Any:
    """The value that a cell spells in JSON or in Python's notation; None if it spells none."""
    with suppress(BadRowError):
        return parse_json(cell)
    if len(cell) <= _MAX_PYTHON_LITERAL_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    return None
