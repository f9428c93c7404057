"""The two outputs. Each is written whole, from the input and the journal, at the run's end."""

import json
import logging
import shutil
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import InputError, Job, guard
from vramplan.core.files import atomic_path, refuse_existing
from vramplan.core.work import Completions, Result, RowError, Scores
from vramplan.inputs import RowLayout, Table
from vramplan.inputs.columns import PROMPT_NAMES
from vramplan.inputs.examples import column_with_value, template_options_of
from vramplan.inputs.layouts import PROMPT_COLUMN, RAW_PROMPT
from vramplan.inputs.provenance import PROVENANCE_FILE
from vramplan.runner.journal import Journal

logger = logging.getLogger(__name__)

_GENERATED = frozenset({"completions", "completion_tokens", "finish_reasons", "error"})
_OF_COMPLETIONS = frozenset({"scores", "ranking", "completion_ids", "completion_logprobs"})
_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".gz"}
_SPLIT_FILES = ("train.parquet", "eval.parquet")
_JOURNAL_IN_FOLDER = "precompute.journal"
_STAGING_IN_FOLDER = ".unfinished"
# Parquet's dates and decimals as text, and its bytes as base64.
_plain = partial(msgspec.to_builtins, enc_hook=str)


class RowsFile:
    """JSON lines: each input row with its completions, or with its scores."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal_path = Path(f"{path}.journal")

    def check(self, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.path} is not a plain file. Give --out a name like out.jsonl.")
        if self.path.suffix.lower() in _OTHER_FORMATS:
            raise InputError(f"The output is JSON lines. End --out {self.path} in .jsonl.")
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
                line, in_the_way = output_row(job, row.fields, result)
                renamed |= in_the_way
                file.write(json.dumps(line, ensure_ascii=False, default=_plain) + "\n")
        for name in sorted(renamed):
            logger.warning("The input's own `%s` is kept as `input_%s`.", name, name)


class PrecomputeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal_path = path / _JOURNAL_IN_FOLDER

    def check(self, overwrite: bool) -> None:
        """Refuse a path that is taken. An empty folder will do, or one with an unfinished run."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(
                f"{self.path} is a file, and precompute writes a folder. Name another."
            )
        for name in _SPLIT_FILES:
            guard.will_replace(self.path / name)
        has_others_splits = any((self.path / name).exists() for name in _SPLIT_FILES)
        if has_others_splits and not (self.path / PROVENANCE_FILE).exists():
            raise InputError(
                f"{self.path} holds splits that no precompute wrote, which are never replaced. "
                "Choose another --out."
            )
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


def output_for(job: Job, path: Path) -> RowsFile | PrecomputeFolder:
    if str(path) == "-":
        raise InputError("--out cannot be standard output, since a run resumes from it. Name it.")
    path = path.expanduser()
    if ".." in path.parts:  # Behind a folder that is yet to be made, it would seem not to exist.
        path = path.resolve()
    return (PrecomputeFolder if job.kind == "precompute" else RowsFile)(path)


def output_row(job: Job, fields: dict[str, Any], result: Result) -> tuple[dict[str, Any], set[str]]:
    """The input's fields, then ours; and those in our way, which get the prefix `input_`."""
    ours = _prompt_fields(job, fields, result) | _result_fields(result)
    if job.kind == "score" and isinstance(result, RowError) and "completions" not in fields:
        ours = {} if fields.get("error") else ours  # Its generation failed, and says why.
    stale = _OF_COMPLETIONS if "completions" in fields else frozenset()
    taken = {*ours, *(_GENERATED | stale if job.kind == "generate" else ["scores"])} & fields.keys()
    row = {_free_name(name, fields) if name in taken else name: fields[name] for name in fields}
    return row | ours, taken


def _prompt_fields(job: Job, fields: dict[str, Any], result: Result) -> dict[str, Any]:
    """What the options added to the prompt, so that the next step needs none of them."""
    settings = job.settings
    added: dict[str, Any] = {}
    if settings.template is not None and isinstance(result, Completions):
        added["prompt"] = RowLayout.of(settings).filled(fields)
    if job.kind == "generate" and isinstance(result, Completions):
        usual = next((name for name in PROMPT_NAMES if fields.get(name) is not None), None)
        if settings.column and usual != column_with_value(fields, [settings.column]):
            added[PROMPT_COLUMN] = settings.column
        added |= {RAW_PROMPT: True} if settings.raw else {}
    if settings.system is not None:
        added["system"] = settings.system
    if settings.chat_template_kwargs and isinstance(result, Completions):
        own = template_options_of({"chat_template_kwargs": fields.get("chat_template_kwargs")})
        options = own | json.loads(settings.chat_template_kwargs)
        added["chat_template_kwargs"] = {k: v for k, v in options.items() if k != "tools" or v}
    return added


def _result_fields(result: Result) -> dict[str, Any]:
    if isinstance(result, RowError):
        return {"error": result.message}
    if isinstance(result, Scores):
        return {"scores": result.scores}
    assert isinstance(result, Completions)
    by_token = {"completion_ids": result.token_ids, "completion_logprobs": result.logprobs}
    return {
        "completions": result.texts,
        "completion_tokens": result.token_counts,
        "finish_reasons": result.finish_reasons,
        **(by_token if result.logprobs else {}),
    }


def _free_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
