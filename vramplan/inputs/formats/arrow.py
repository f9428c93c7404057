"""Parquet files, and the Arrow files that `datasets` saves. Columns keep their types."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vramplan.inputs.formats import Format
from vramplan.inputs.formats.json_rows import parse_json
from vramplan.inputs.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRowError, without_nulls
from vramplan.inputs.source import InputFile

_BATCH_ROWS = 256  # Chosen, as is the buffer, to keep little of a file in memory.
_READ_BUFFER_BYTES = 1 << 20
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # A character is at most 4 bytes of UTF-8.
_PARQUET_MAGIC = b"PAR1"  # This and the next are from the formats' specifications.
_ARROW_FILE_MAGIC = b"ARROW1"


class ArrowFiles(Format):
    """Shards with one schema, read in order."""

    def __init__(self, shards: Sequence[InputFile], keeps_nulls: bool) -> None:
        self._shards = shards
        self.schema: pa.Schema = next(_read(shards[0])).schema
        self.columns = list(self.schema.names)
        if len(set(self.columns)) < len(self.columns):
            raise shards[0].error("two columns have the same name; rename one")
        self._json_fields = [field for field in self.schema if "arrow.json" in str(field.type)]
        self._filled = [] if keeps_nulls else list(filter(_reaches_a_template, self.schema))

    def batches(self) -> Iterator[pa.RecordBatch]:
        for shard in self._shards:
            for batch in _read(shard):
                if not batch.schema.equals(self.schema):
                    raise shard.error(f"its columns differ from those of {self._shards[0].name}")
                for start in range(0, batch.num_rows, _BATCH_ROWS):
                    yield batch.slice(start, _BATCH_ROWS)

    def records(self) -> Iterator[tuple[int, tuple[pa.RecordBatch, int]]]:
        rows = ((batch, place) for batch in self.batches() for place in range(batch.num_rows))
        return enumerate(rows, 1)

    def size(self, record: tuple[pa.RecordBatch, int]) -> int:
        batch, place = record
        return int(batch.slice(place, 1).nbytes)

    def parse(self, record: tuple[pa.RecordBatch, int]) -> dict[str, Any]:
        batch, place = record
        row = batch.slice(place, 1)
        if batch.get_total_buffer_size() > _MAX_ROW_BYTES and row.nbytes > _MAX_ROW_BYTES:
            raise BadRowError(TOO_LONG)
        try:
            fields: dict[str, Any] = row.to_pylist()[0]
        except (ValueError, OverflowError) as error:
            raise BadRowError(f"a value cannot be read ({error})") from None
        for field in self._filled:
            fields[field.name] = without_nulls(fields[field.name])
        for field in self._json_fields:
            fields[field.name] = _with_json_parsed(fields[field.name], field.type)
        return fields


def _reaches_a_template(field: pa.Field) -> bool:
    """Whether the column holds messages, tools or a request."""
    return field.name in ("tools", "body", "chat_template_kwargs") or "role: " in str(field.type)


def _read(shard: InputFile) -> Iterator[pa.RecordBatch]:
    """The shard's batches, after an empty one that carries its schema."""
    with shard.open() as file:
        magic = file.read(len(_ARROW_FILE_MAGIC))
        file.seek(0)
        try:
            if magic.startswith(_PARQUET_MAGIC):
                parquet = pq.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
                schema = parquet.schema_arrow
                batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
            elif magic == _ARROW_FILE_MAGIC:
                reader = pa.ipc.open_file(file)
                schema = reader.schema
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            yield pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)
            yield from batches
        except pa.ArrowException as error:
            raise shard.error(f"not a complete Parquet or Arrow file ({error})") from None


def _with_json_parsed(value: Any, kind: pa.DataType) -> Any:
    """The value with its JSON text parsed: that is how `datasets` stores irregular values."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return parse_json(value)
    if pa.types.is_struct(kind):
        return {
            field.name: _with_json_parsed(value[field.name], field.type)
            for field in kind
            if field.name in value
        }
    if isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value
