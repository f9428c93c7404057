"""What a format gives the table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol


class Format(Protocol):
    """Finding rows is apart from parsing them, so that counting and sampling parse few or none."""

    @property
    def columns(self) -> list[str] | None:
        """The columns, where the file declares them ahead of its rows."""

    def records(self) -> Iterator[tuple[int, Any]]:
        """(line, unparsed record) for each row. Raises InputError when the file is unusable."""

    def size(self, record: Any) -> int:
        """Roughly, in characters."""

    def parse(self, record: Any) -> dict[str, Any]:
        """The record's fields. Raises BadRowError when only this row is unusable."""
