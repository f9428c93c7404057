"""Finishing a precompute folder: its provenance, and how to train from it."""

import datetime
import shlex
from importlib.metadata import version
from pathlib import Path

import msgspec

from vramplan.core import Job
from vramplan.core.files import atomic_path
from vramplan.inputs import Provenance, fingerprint, train_argv
from vramplan.inputs.pretrained import model_name
from vramplan.inputs.provenance import PROVENANCE_FILE
from vramplan.version import __version__


def write_provenance(folder: Path, job: Job) -> None:
    """Write provenance.json, after the splits. The job has the dtype that ran, not `auto`."""
    settings = job.settings
    provenance = Provenance(
        model=model_name(job.model),
        adapter=settings.adapter and model_name(settings.adapter),
        dtype=settings.dtype,
        quantization=settings.quantization or job.shape.quantization,
        column=settings.column,
        has_eval=(folder / "eval.parquet").is_file(),
        computed_on=datetime.date.today(),
        packages={"vramplan": __version__}
        | {name: version(name) for name in ("torch", "transformers")},
        **fingerprint(job),
    )
    with atomic_path(folder / PROVENANCE_FILE) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(provenance)) + b"\n")


def training_hint(folder: Path, job: Job) -> str:
    return (
        f"To train from these values, with max_length {job.settings.max_length}, "
        "put this in place of `trl dpo`:\n"
        f"  {shlex.join(train_argv(folder))} --config dpo.yaml\n"
        "or change two lines of your script:\n"
        "  from vramplan.handoff import DPOTrainer\n"
        f"  trainer = DPOTrainer(..., precomputed={str(folder)!r})"
    )
