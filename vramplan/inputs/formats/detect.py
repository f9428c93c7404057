"""Choosing the format of a file: by its name, and failing that by how it begins."""

import re
from itertools import islice
from pathlib import Path

from vramplan.inputs.columns import KNOWN_NAMES, column_key
from vramplan.inputs.formats import Format, Joined
from vramplan.inputs.formats.delimited import Delimited, find_header
from vramplan.inputs.formats.json_rows import JsonDocument, JsonLines
from vramplan.inputs.formats.text import TextLines
from vramplan.inputs.source import InputFile

_ARROW_MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # Parquet; Arrow's file; its stream.
_ZIP_MAGIC = b"PK\x03\x04"  # A zip's first entry; an .xlsx is a zip.
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_OPENING = re.compile(r'[\s\[]*\{\s*"|\s*\[\s*"')
_HEAD_CHARACTERS = 1 << 16  # This and the next are chosen to reach past a file's first row.
_HEAD_LINES = 20


def detect(files: list[InputFile], column: str | None, keeps_nulls: bool) -> Format:
    """The format that reads the files one after another."""
    if _is_arrow(files[0]):
        from vramplan.inputs.formats.arrow import ArrowFiles

        return ArrowFiles(files, keeps_nulls)
    formats = [_format_of(file, column) for file in files]
    return formats[0] if len(formats) == 1 else Joined(formats)


def _suffix(source: InputFile) -> str:
    return Path(source.name.lower().removesuffix(".gz")).suffix


def _magic(source: InputFile) -> bytes:
    with source.open() as file:
        return file.read(8)


def _is_arrow(source: InputFile) -> bool:
    suffix, has_magic = _suffix(source), _magic(source).startswith(_ARROW_MAGICS)
    return suffix in (".parquet", ".arrow") or (suffix != ".txt" and has_magic)


def _format_of(source: InputFile, column: str | None) -> Format:
    suffix = _suffix(source)
    if _magic(source).startswith(_ZIP_MAGIC):
        raise source.error("a workbook or zip archive cannot be read; save it as CSV, or unpack it")
    if suffix == ".txt" and column is None:
        return TextLines(source)
    is_table = suffix in (".csv", ".tsv")
    head = _first_lines(source)
    if suffix in _JSON_SUFFIXES or (not is_table and _JSON_OPENING.match("".join(head)[:1000])):
        return JsonLines(source) if _is_one_row_a_line(head, suffix) else JsonDocument(source)
    header = find_header(source, KNOWN_NAMES | {column_key(column or "prompt")})
    if header and (is_table or (header.recognised and _could_head(header.cells, header.last_line))):
        return Delimited(source, header, column)
    return TextLines(source)


def _first_lines(source: InputFile) -> list[str]:
    """The starts of the first lines that are not blank."""
    filled = (piece for piece in source.pieces(_HEAD_CHARACTERS) if piece[1].strip())
    starts: dict[int, str] = {}
    for number, piece in islice(filled, _HEAD_LINES):
        starts.setdefault(number, piece)
    return list(starts.values())


def _could_head(cells: list[str], line: int) -> bool:
    """Whether the cells look like a header: a line with `question` in it may be a prompt."""
    is_sentence = any(len(cell.split()) > 3 or cell.endswith(("?", ".")) for cell in cells)
    return not is_sentence and (len(cells) > 1 or line == 1)


def _is_one_row_a_line(head: list[str], suffix: str) -> bool:
    """Whether it is JSON Lines, by content: each kind is often saved under the other's suffix."""
    lines = [line.strip() for line in head]
    if not lines or lines[0] in ("{", "["):
        return not lines
    if lines[0].startswith("["):
        return len(lines) > 1 and lines[0].endswith("]")
    return suffix in (".jsonl", ".ndjson") or any(line.startswith("{") for line in head[1:])
