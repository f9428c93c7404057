"""What must be unchanged for a run to be resumed: everything that a result depends on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramplan.core import DECLARATIONS, Job
from vramplan.frameworks.builtin.engines import uses_vllm
from vramplan.inputs import Table, fingerprint

# They describe the input to the planner, or name a file whose content is compared instead.
_NOT_IN_RESULTS = {
    "adapter",
    "eval_data",
    "input_rows",
    "longest_length",
    "longest_prompt_length",
    "longest_response_length",
    "mean_answers",
    "mean_length",
    "mean_prompt_length",
    "mean_response_length",
    "shared_prefix_length",
    "trust_remote_code",
}
_WEIGHT_SUFFIXES = {".safetensors", ".bin"}


def run_identity(job: Job, tables: Mapping[str, Table]) -> dict[str, Any]:
    """What the results depend on. Not tunable settings or devices: a resumed run may differ."""
    settings = {
        name: value
        for name, value in job.to_dict().items()
        if not DECLARATIONS[name].tunable and name not in _NOT_IN_RESULTS
    }
    if not uses_vllm(job):  # As in the journals from before there was a choice.
        settings.pop("engine", None)
    adapter = job.settings.adapter
    return {
        "job": job.kind,
        "model": _revision(job.model, "config.json"),
        "adapter": adapter and _revision(adapter, "adapter_config.json"),
        **{name: table.digest() for name, table in tables.items()},
        **settings,
        **fingerprint(job),
    }


def _revision(model: str, config_name: str) -> object:
    """A folder's weights by size and time, since hashing takes minutes; a hub id by its commit."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return [
            [file.name, file.stat().st_size, file.stat().st_mtime_ns]
            for file in sorted(folder.iterdir())
            if file.suffix in _WEIGHT_SUFFIXES
            or file.name in (config_name, "generation_config.json")
        ]

    from huggingface_hub import hf_hub_download

    try:
        return f"{model.lower()}@{Path(hf_hub_download(model, config_name)).parent.name}"
    except Exception:  # The worker that loads it says what is wrong.
        return model
