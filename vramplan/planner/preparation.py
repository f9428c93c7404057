"""Filling in what planning needs and the user did not say: lengths, the batch, workers."""

import os
from pathlib import Path

from vramplan.core import Hardware, InputError, Job, Tuning
from vramplan.core.settings.declare import RL, TRAINING

_MOST_DATALOADER_WORKERS = 8


def prepare(job: Job, hardware: Hardware, data: str | os.PathLike[str] | None = None) -> Job:
    """The job as it is planned. Whatever it already gives stays."""
    job = with_data(job, data)
    known: Tuning = dict(job.tool.chosen(job, hardware))
    if job.kind in RL:
        known["assume_lengths"] = "cap"
    if job.kind in TRAINING:
        job = job.tool.with_fixed_batch(job, hardware)
        known["dataloader_num_workers"] = _dataloader_workers(hardware)
    return job.unless_given(known)


def with_data(job: Job, data: str | os.PathLike[str] | None) -> Job:
    """The job with the token lengths of its input."""
    return job if data is None else job.unless_given(_from_data(job, Path(data)))


def _from_data(job: Job, data: Path) -> Tuning:
    from vramplan import inputs

    if job.kind == "dpo" and (provenance := inputs.read_provenance(data)):
        if not job.applies("ref_logps_given"):
            raise InputError(f"{data} holds reference log-probs, which only TRL takes: --for trl.")
        if job.given.get("max_length", provenance.max_length) != provenance.max_length:
            raise InputError(
                f"{data} was computed with max_length={provenance.max_length}, not "
                f"{job.settings.max_length}. Use that length, or precompute again."
            )
        reused = {"ref_logps_given": True, "max_length": provenance.max_length}
        layout = {name: getattr(provenance, name) for name in inputs.RowLayout.__struct_fields__}
        as_made = job.replace(**reused).unless_given(layout)
        return reused | inputs.measure_lengths(as_made, data / "train.parquet")
    return dict(inputs.measure_lengths(job, data))


def _dataloader_workers(hardware: Hardware) -> int | None:
    """The cores that each GPU has, less one for its trainer. On the CPU they are all busy."""
    if hardware.is_cpu:
        return 0
    if hardware.cpus is None:
        return None
    spare_cores = hardware.cpus // hardware.gpus_per_node - 1
    return max(0, min(_MOST_DATALOADER_WORKERS, spare_cores))
