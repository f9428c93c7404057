"""Generation from Python, with prompts and results in memory."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vramplan.core import Job
from vramplan.core.units import parse_size_mib
from vramplan.devices import local_hardware
from vramplan.inputs import rows_of
from vramplan.runner.local import LocalPool
from vramplan.runner.outputs import written_fields
from vramplan.workflow.run import run_batch

Prompt = str | Mapping[str, Any] | list[dict[str, Any]]


def generate(
    prompts: Iterable[Prompt],
    model: str | os.PathLike[str],
    *,
    devices: str | None = None,
    memory: str | None = None,
    probe: bool = True,
    **settings: Any,
) -> list[dict[str, Any]]:
    """`generate(["Why is the sky blue?"], model="...", n=4, max_new_tokens=120, system="...")`.

    A prompt is a text, a list of messages, or a mapping like a row of an input file. The result
    has a dict for each, in order, like a line of `vramplan run generate`'s output: its fields
    with `completions`, `completion_tokens` and `finish_reasons`, or with `error`. `settings`
    are those of `vramplan settings generate`. The model runs in other processes, which end
    before this returns.
    """
    job = Job("generate", model, None, **settings)
    hardware = local_hardware(devices, None if memory is None else parse_size_mib(memory))
    rows = rows_of([prompts] if isinstance(prompts, str | Mapping) else prompts)
    if not rows:
        return []
    with tempfile.TemporaryDirectory(prefix="vramplan-") as folder:
        data, out = Path(folder, "prompts.jsonl"), Path(folder, "generated.jsonl")
        with data.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row.fields, default=_plain) + "\n" for row in rows)
        run_batch(job, data, out, lambda: (LocalPool(hardware), hardware), probe=probe)
        with out.open(encoding="utf-8") as file:
            lines = [json.loads(line) for line in file]
    ours = written_fields(job.settings.system)
    for row, line in zip(rows, lines, strict=True):
        # The caller's own objects, not what JSON made of them.
        line |= {name: value for name, value in row.fields.items() if name not in ours}
        if row.error:
            line["error"] = row.error
    return lines


def _plain(value: Any) -> object:
    """A value that JSON can hold. pandas gives a list of messages as an array."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
