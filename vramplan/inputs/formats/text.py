"""Plain text: a prompt on each line."""

from collections.abc import Iterator
from typing import Any

from vramplan.inputs.formats import Format
from vramplan.inputs.rows import TOO_LONG, BadRowError
from vramplan.inputs.source import InputFile


class Lines(Format):
    """A record on each line that is not blank."""

    def __init__(self, source: InputFile) -> None:
        self._source = source

    def records(self) -> Iterator[tuple[int, str | BadRowError]]:
        for number, line in self._source.lines():
            if line is None or line.strip():
                yield number, line or BadRowError(TOO_LONG)


class TextLines(Lines):
    columns = ["prompt"]  # noqa: RUF012

    def parse(self, record: str) -> dict[str, Any]:
        return {"prompt": record.strip()}
