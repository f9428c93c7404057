"""One module for each file format; `detect` chooses among them."""

from collections.abc import Iterator
from typing import Any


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
