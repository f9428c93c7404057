"""The one reader behind every option that takes rows."""

from __future__ import annotations

import functools
import hashlib
import heapq
import os
import random
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vramplan.inputs.formats import Format, Joined
from vramplan.inputs.formats.detect import detect
from vramplan.inputs.rows import MAX_COLUMNS, BadRowError, Row, parsed_row
from vramplan.inputs.shards import find_files
from vramplan.inputs.source import InputFile

if TYPE_CHECKING:
    import pyarrow as pa

_DIGEST_BLOCK_BYTES = 1 << 20  # Arbitrary: the digest does not depend on it.


class Table:
    """The rows of an input, streamed anew each time that it is iterated."""

    def __init__(
        self, source: InputFile, files: list[InputFile], form: Format, limit: int | None
    ) -> None:
        self.path = source.path
        """Where it can be opened again; for a pipe, a copy that lasts as long as this process."""
        self.name = source.name
        self.files = files
        self._source, self._format, self._limit = source, form, limit
        self.arrow_schema: pa.Schema | None = getattr(self._format, "schema", None)
        """The columns' types, where the format has them."""
        self._count, self._digest = 0, ""  # Each takes a pass over the file, so it is kept.
        if next(self._format.records(), None) is None:
            header = self._format.columns not in (None, ["prompt"])
            raise source.error("it has a header but no rows" if header else "it has no rows")

    def __iter__(self) -> Iterator[Row]:
        return self._rows_at(None)

    def where(self, row: Row) -> str:
        """The row's place, to begin a message with."""
        name = self.name
        if isinstance(self._format, Joined):
            ends = accumulate(sum(1 for _ in part.records()) for part in self._format.parts)
            name = next(f.name for f, end in zip(self.files, ends, strict=True) if row.index < end)
        return f"{name}, {'line' if self.arrow_schema is None else 'row'} {row.line}"

    @functools.cached_property
    def columns(self) -> list[str]:
        """Every column, in order of first appearance. For JSON this reads the whole file."""
        if self._format.columns is not None:
            return self._format.columns
        names: dict[str, Any] = {}
        for row in self:
            names.update(dict.fromkeys(row.fields))
            if len(names) > MAX_COLUMNS:
                cause = f"more columns than the limit of {MAX_COLUMNS:,}"
                raise self._source.error(cause, row.line)
        return list(names)

    def arrow_batches(self) -> Iterator[pa.RecordBatch]:
        """The rows as they are stored, for a table that has an `arrow_schema`."""
        left = self.count()
        for batch in getattr(self._format, "batches")():  # noqa: B009
            if left > 0:
                yield batch.slice(0, left)
            left -= batch.num_rows

    def count(self) -> int:
        """The number of rows. Reading to the end also finds whatever makes the file unusable."""
        self._count = self._count or sum(1 for _ in self._records())
        return self._count

    def digest(self) -> str:
        """SHA-256 of the content, whatever its name and compression."""
        self._digest = self._digest or self._digest_now()
        return self._digest

    def has_changed(self) -> bool:
        """Whether the content is another than when `digest` was first asked for."""
        return self.digest() != self._digest_now()

    def sample(self, size: int) -> Iterator[Row]:
        """Up to `size` rows from the whole file, each as likely as another; always the same."""
        picked = random.Random(0).sample(range(self.count()), min(size, self.count()))
        return self._rows_at(set(picked))

    def largest(self, count: int) -> Iterator[Row]:
        """The `count` rows that take the most room in the file."""
        records = enumerate(self._records())
        good = ((index, one) for index, (_, one) in records if not isinstance(one, BadRowError))
        sizes = ((self._format.size(record), index) for index, record in good)
        return self._rows_at({index for _, index in heapq.nlargest(count, sizes)})

    def _digest_now(self) -> str:
        digest = hashlib.sha256()
        for source in self.files:
            with source.open() as file:
                while block := file.read(_DIGEST_BLOCK_BYTES):
                    digest.update(block)
        return digest.hexdigest()

    def _records(self) -> Iterator[tuple[int, Any]]:
        return islice(self._format.records(), self._limit)

    def _rows_at(self, indices: set[int] | None) -> Iterator[Row]:
        for index, (line, record) in enumerate(self._records()):
            if indices is None or index in indices:
                yield parsed_row(index, line, record, self._format.parse)


def open_table(
    path: str | os.PathLike[str],
    column: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    limit: int | None = None,
    keeps_nulls: bool = False,
) -> Table:
    """Open a file, a folder, a glob, a data set of the hub, or standard input for `-`.

    `column` is a name that the header is known to have, which tells it from a title above it.
    `keeps_nulls` leaves in messages and tools the nulls that Arrow fills in.
    """
    source, files = find_files(Path(path), split, subset)
    return Table(source, files, detect(files, column, keeps_nulls), limit)
