"""The model that an adapter or a precompute folder names, so that nobody has to type it again."""

import os
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import InputError, Job
from vramplan.core.files import read_text
from vramplan.inputs.provenance import read_provenance

ADAPTER_CONFIG = "adapter_config.json"


def with_its_model(job: Job, data: str | os.PathLike[str] | None) -> Job:
    """The job, where its model is an adapter's folder or is left to its adapter or its input."""
    folder, known = Path(job.model).expanduser(), {}
    is_adapter = (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists()
    if job.model and is_adapter:
        config = adapter_config(job.model)
        model = _base_of(job.model, config)
        known = {"adapter": job.model, "lora_rank": config.get("r")}
    elif job.model:
        return job
    elif adapter := job.settings.adapter:
        model = _base_of(adapter, adapter_config(adapter))
    elif data and (made := read_provenance(Path(data))):
        model, known = made.model, {"adapter": made.adapter, "dtype": made.dtype}
    else:
        raise InputError("Say which model: --model takes a hub id or a folder.")
    named = Job(job.kind, model, job.framework, **job.given)
    return named.unless_given({name: known[name] for name in known if named.applies(name)})


def adapter_config(adapter: str) -> dict[str, Any]:
    file = Path(adapter).expanduser() / ADAPTER_CONFIG
    try:
        if not file.parent.is_dir():
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(adapter, ADAPTER_CONFIG))
        return msgspec.json.decode(read_text(file), type=dict)
    except Exception as error:  # The hub's HTTP client, and so its errors, differ by version.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"Cannot load the adapter {adapter}: {cause}") from error


def _base_of(adapter: str, config: dict[str, Any]) -> str:
    if base := config.get("base_model_name_or_path"):
        return str(base)
    raise InputError(
        f"The adapter {adapter} names no base model. Give that as --model, and it as --adapter."
    )
