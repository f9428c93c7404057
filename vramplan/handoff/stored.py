"""A precompute folder as a tokenised dataset, and the user's rows found in it by their text."""

from __future__ import annotations

import datetime
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets

from vramplan.core import InputError
from vramplan.inputs import Provenance, open_table
from vramplan.inputs.provenance import CHOSEN_COLUMN, REJECTED_COLUMN
from vramplan.inputs.rows import BadRowError, without_nulls
from vramplan.inputs.tokens import digest_of, pair_ids
from vramplan.version import __version__

logger = logging.getLogger(__name__)

_ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_KEY_COLUMN = "pair_key"
_FEATURES = datasets.Features(
    {
        _KEY_COLUMN: datasets.Value("string"),
        **{name: datasets.List(datasets.Value("int32")) for name in _ID_COLUMNS},
        CHOSEN_COLUMN: datasets.Value("float32"),
        REJECTED_COLUMN: datasets.Value("float32"),
    }
)


class StoredPairs:
    """A folder's splits, tokenised by the code that scored them, so ids and values agree."""

    def __init__(
        self, folder: Path, provenance: Provenance, tokenizer: Any, processes: int | None
    ) -> None:
        self._folder = folder
        self._made = provenance
        self._splits = {
            name: _tokenised(folder / f"{name}.parquet", provenance, tokenizer, processes)
            for name in (("train", "eval") if provenance.has_eval else ("train",))
        }

    def split(self, name: str) -> datasets.Dataset:
        return self._scored(self._splits[name], name)

    def matching(self, dataset: datasets.Dataset, name: str) -> datasets.Dataset:
        """The stored rows for `dataset`, in its order: any subset or shuffle of either split."""
        stored = datasets.concatenate_datasets(list(self._splits.values()))
        places = {key: place for place, key in enumerate(stored[_KEY_COLUMN][:])}
        keys = [_key_or_none(fields, self._made) for fields in dataset.with_format(None)]
        unknown = [index for index, key in enumerate(keys) if key and key not in places]
        if unknown:
            raise InputError(
                f"{len(unknown)} of the {len(keys)} rows of the {name} dataset, first row "
                f"{unknown[0]}, have no values in {self._folder}. Precompute the rows exactly as "
                f"the trainer gets them, and the evaluation set with --eval."
            )
        found = stored.select([places[key] for key in keys if key])
        return self._scored(found, name, total=len(keys))

    def _scored(self, rows: datasets.Dataset, name: str, total: int = 0) -> datasets.Dataset:
        kept = [place for place, value in enumerate(rows[CHOSEN_COLUMN][:]) if value is not None]
        total = total or len(rows)
        if not kept:
            raise InputError(
                f"No {name} row has values in {self._folder}. Its `error` column says why."
            )
        if len(kept) < total:
            logger.warning(
                "%d of the %d %s rows are left out: the `error` column in %s says why.",
                *(total - len(kept), total, name, self._folder),
            )
        return rows.select(kept).remove_columns(_KEY_COLUMN)


def _tokenised(
    path: Path, provenance: Provenance, tokenizer: Any, processes: int | None
) -> datasets.Dataset:
    """A split as token ids. `datasets` caches it on disk, so the ranks of a run share one pass."""
    table = open_table(path)
    if not {CHOSEN_COLUMN, REJECTED_COLUMN} <= set(table.columns):
        raise InputError(f"{path} has lost its log-prob columns. Run the precompute again.")
    step = -(-table.count() // (processes or 1))
    ranges = [range(start, start + step) for start in range(0, table.count(), step)]
    return datasets.Dataset.from_generator(
        _examples,
        features=_FEATURES,
        gen_kwargs={"ranges": ranges, "path": path, "made": provenance, "tokenizer": tokenizer},
        num_proc=len(ranges) if len(ranges) > 1 else None,
        fingerprint=digest_of([table.digest(), repr(provenance), __version__])[:32],
    )


def _examples(
    ranges: list[range], path: Path, made: Provenance, tokenizer: Any
) -> Iterator[dict[str, Any]]:
    for indices in ranges:
        for row in islice(
            open_table(path, keeps_nulls=made.version == 1), indices.start, indices.stop
        ):
            values = {name: row.fields.get(name) for name in (CHOSEN_COLUMN, REJECTED_COLUMN)}
            ids: tuple[list[int], ...] = ([], [], [])
            if values[CHOSEN_COLUMN] is not None:
                with _templates_dated(made.computed_on):
                    ids = pair_ids(tokenizer, made.pair_of(row.fields))
            key = _key_or_none(row.fields, made)
            yield {_KEY_COLUMN: key, **dict(zip(_ID_COLUMNS, ids, strict=True)), **values}


def _templates_dated(day: datetime.date) -> AbstractContextManager[Any]:
    """A context in which today is `day`: templates such as Llama 3.2's write the date."""

    class Then(datetime.datetime):
        @classmethod
        def now(cls, tz: datetime.tzinfo | None = None) -> Then:
            return cls(day.year, day.month, day.day, tzinfo=tz)

    return patch("transformers.utils.chat_template_utils.datetime", Then)


def _key_or_none(fields: Mapping[str, Any], made: Provenance) -> str | None:
    """A digest of the row's pair, if it is one. Nulls that Arrow fills in do not change it."""
    try:
        pair = made.pair_of(fields)
    except BadRowError:
        return None
    parts = [pair.prompt, pair.chosen, pair.rejected, pair.template_options]
    return digest_of(without_nulls(parts))[:32]
