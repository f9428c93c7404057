"""Plain text: a prompt on each line."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from vramplan.inputs.rows import TOO_LONG, BadRowError
from vramplan.inputs.source import Source


def filled_lines(source: Source) -> Iterator[tuple[int, str | None]]:
    return ((number, line) for number, line in source.lines() if line is None or line.strip())


class TextLines:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.columns = ["prompt"]

    def records(self) -> Iterator[tuple[int, str | None]]:
        return filled_lines(self._source)

    def size(self, record: str | None) -> int:
        return len(record or "")

    def parse(self, record: str | None) -> dict[str, Any]:
        if record is None:
            raise BadRowError(TOO_LONG)
        return {"prompt": record.strip()}
