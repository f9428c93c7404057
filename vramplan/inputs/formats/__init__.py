"""One module for each file format; `detect` chooses among them."""

from collections.abc import Iterator
from typing import Any

from vramplan.inputs.rows import BadRowError


class Format:
    """A file's rows. Finding them is apart from parsing, so that counting parses none."""

    columns: list[str] | None = None
    """The columns' names, where the file declares them ahead of its rows."""

    def records(self) -> Iterator[tuple[int, Any]]:
        """(line, unparsed record or its BadRowError) for each row. A bad file raises InputError."""
        raise NotImplementedError

    def size(self, record: Any) -> int:
        """The room that the record takes: roughly, in characters."""
        return len(record)

    def parse(self, record: Any) -> dict[str, Any]:
        """The record's fields. Raises BadRowError when only this row is unusable."""
        raise NotImplementedError


class Joined(Format):
    """Several files, one after another."""

    def __init__(self, parts: list[Format]) -> None:
        self.parts = parts
        is_uniform = all(part.columns == parts[0].columns for part in parts)
        self.columns = parts[0].columns if is_uniform else None

    def records(self) -> Iterator[tuple[int, Any]]:
        for part in self.parts:
            for line, record in part.records():
                yield line, record if isinstance(record, BadRowError) else (part, record)

    def size(self, record: tuple[Format, Any]) -> int:
        return record[0].size(record[1])

    def parse(self, record: tuple[Format, Any]) -> dict[str, Any]:
        return record[0].parse(record[1])
