"""The two outputs. Each is written whole, from the input and the journal, at the run's end."""

import json
import logging
import shutil
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import InputError, Job
from vramplan.core.files import atomic_path, refuse_existing
from vramplan.core.work import Completions, Result, RowError
from vramplan.inputs import Table
from vramplan.runner.journal import Journal

logger = logging.getLogger(__name__)

_RESULT_FIELDS = frozenset({"completions", "completion_tokens", "finish_reasons", "error"})
_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".gz"}
_SPLIT_FILES = ("train.parquet", "eval.parquet")
_JOURNAL_IN_FOLDER = "precompute.journal"
_STAGING_IN_FOLDER = ".unfinished"
# Parquet's dates and decimals as text, and its bytes as base64.
_plain = partial(msgspec.to_builtins, enc_hook=str)


class GenerationFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal_path = Path(f"{path}.journal")

    def check(self, tables: Sequence[Table], overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.path} is not a plain file. Give --out a name like out.jsonl.")
        if self.path.suffix.lower() in _OTHER_FORMATS:
            raise InputError(f"Generation writes JSON lines. End --out {self.path} in .jsonl.")
        _refuse_inputs([self.path], tables)
        refuse_existing(self.path, overwrite)

    def write(self, job: Job, tables: Sequence[Table], journal: Journal) -> None:
        [table] = tables
        results = journal.results(range(table.count()))
        renamed: set[str] = set()
        # Half of a surrogate pair in a passed-through field goes out as the escape that it was.
        with (
            atomic_path(self.path) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            for row, result in zip(table, results, strict=True):
                renamed |= written_fields(job.settings.system) & row.fields.keys()
                line = generated_row(row.fields, result, job.settings.system)
                file.write(json.dumps(line, ensure_ascii=False, default=_plain) + "\n")
        for name in sorted(renamed):
            logger.warning("The input's own `%s` is kept as `input_%s`.", name, name)


class PrecomputeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal_path = path / _JOURNAL_IN_FOLDER

    def check(self, tables: Sequence[Table], overwrite: bool) -> None:
        """Refuse a path that is taken. An empty folder will do, or one with an unfinished run."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(
                f"{self.path} is a file, and precompute writes a folder. Name another."
            )
        _refuse_inputs([self.path / name for name in _SPLIT_FILES], tables)
        is_unfinished = self.journal_path.exists() and not (self.path / "train.parquet").exists()
        if not is_unfinished and any(self.path.iterdir()):
            refuse_existing(self.path, overwrite)

    def write(self, job: Job, tables: Sequence[Table], journal: Journal) -> None:
        """Write the files aside and then rename them, so old and new ones are never mixed."""
        from vramplan import handoff

        staging = self.path / _STAGING_IN_FOLDER
        shutil.rmtree(staging, ignore_errors=True)
        try:
            first_row = 0
            for name, table in zip(_SPLIT_FILES, tables, strict=False):
                rows = range(first_row, first_row + table.count())
                handoff.write_split(staging / name, table, partial(journal.results, rows))
                first_row = rows.stop
            handoff.write_provenance(staging, job)
            for name in _SPLIT_FILES:
                (self.path / name).unlink(missing_ok=True)
            for file in sorted(staging.iterdir()):  # train.parquet comes last.
                file.replace(self.path / file.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def output_for(job: Job, path: Path) -> GenerationFile | PrecomputeFolder:
    if str(path) == "-":
        raise InputError("--out cannot be standard output, since a run resumes from it. Name it.")
    return (GenerationFile if job.kind == "generate" else PrecomputeFolder)(path.expanduser())


def written_fields(system: str | None) -> frozenset[str]:
    """The names that generation takes for itself in an output row."""
    return _RESULT_FIELDS if system is None else _RESULT_FIELDS | {"system"}


def generated_row(fields: dict[str, Any], result: Result, system: str | None) -> dict[str, Any]:
    """The input's fields, then the result. A field in a result's way gets the prefix `input_`."""
    ours = written_fields(system)
    row = {
        _free_name(name, fields) if name in ours else name: value for name, value in fields.items()
    }
    if system is not None:
        row["system"] = system
    if isinstance(result, RowError):
        return row | {"error": result.message}
    assert isinstance(result, Completions)
    return row | {
        "completions": result.texts,
        "completion_tokens": result.token_counts,
        "finish_reasons": result.finish_reasons,
    }


def _free_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name


def _refuse_inputs(paths: Sequence[Path], tables: Sequence[Table]) -> None:
    for path in filter(Path.exists, paths):
        if any(path.samefile(table.path) for table in tables):
            raise InputError(f"{path} is the input, which is never replaced. Choose another --out.")
