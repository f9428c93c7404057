"""Generation from Python, with prompts and results in memory."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from vramplan.core import InputError, Job
from vramplan.core.units import parse_size_mib
from vramplan.devices import local_hardware
from vramplan.inputs import rows_of
from vramplan.inputs.named_models import with_its_model
from vramplan.inputs.rows import without_nulls
from vramplan.runner.local import LocalPool
from vramplan.workflow.run import run_batch

Prompt = str | Mapping[str, Any] | list[dict[str, Any]]


def generate(
    prompts: Iterable[Prompt],
    model: str | os.PathLike[str] = "",
    *,
    devices: str | None = None,
    memory: str | None = None,
    probe: bool = True,
    no_thinking: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """`generate(["Why is the sky blue?"], model="...", n=4, max_new_tokens=120, system="...")`.

    A prompt is a text, a list of messages, a mapping, or a row of a data frame. The result
    has a dict for each, in order, like a line of `vramplan run generate`'s output: its fields
    with `completions`, `completion_tokens` and `finish_reasons`, or with `error`. `settings`
    are those of `vramplan settings generate`. The model runs in other processes, which end
    before this returns.
    """
    job = with_its_model(Job("generate", model, None, **settings), None)
    if no_thinking:
        own = json.loads(job.settings.chat_template_kwargs or "{}")
        job = job.replace(chat_template_kwargs=own | {"enable_thinking": False})
    hardware = local_hardware(devices, None if memory is None else parse_size_mib(memory))
    rows = rows_of(_each_of(prompts))[: job.settings.limit]
    if not rows:
        return []
    with tempfile.TemporaryDirectory(prefix="vramplan-") as folder:
        data, out = Path(folder, "prompts.jsonl"), Path(folder, "generated.jsonl")
        with data.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row.fields, default=_plain) + "\n" for row in rows)
        try:
            run_batch(job, data, out, lambda: (LocalPool(hardware), hardware), probe=probe)
        except InputError as error:
            raise InputError(str(error).replace(str(data), "`prompts`")) from error
        with out.open(encoding="utf-8") as file:
            lines = [json.loads(line) for line in file]
    for row, line in zip(rows, lines, strict=True):
        # The caller's own objects, not what JSON made of them.
        kept = row.fields.keys() - {name for name in row.fields if f"input_{name}" in line}
        line |= {name: row.fields[name] for name in kept}
        if row.error:
            line["error"] = row.error
    return lines


def _each_of(prompts: Any) -> Iterable[object]:
    """Iterating a data frame gives its columns, so its rows are asked for. A gap becomes None."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if hasattr(prompts, "itertuples"):
        records = prompts.astype(object).where(prompts.notna(), None).to_dict("records")
    elif hasattr(prompts, "__arrow_c_stream__") and hasattr(prompts, "columns"):
        import pyarrow as pa

        records = pa.table(prompts).to_pylist()
    else:
        return cast(Iterable[object], prompts)
    return ({str(name): _cell(value) for name, value in row.items()} for row in records)


def _cell(value: Any) -> object:
    """A list of messages or tools, without the nulls that Arrow filled in."""
    is_list = isinstance(value, list) or getattr(value, "ndim", 0) > 0
    return without_nulls(json.loads(json.dumps(value, default=_plain))) if is_list else value


def _plain(value: Any) -> object:
    """A value that JSON can hold. pandas gives a list of messages as an array."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
