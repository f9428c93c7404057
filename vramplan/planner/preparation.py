"""Filling in what planning needs and the user did not say: lengths, the batch, workers."""

import math
import os
from pathlib import Path

from vramplan.core.errors import InputError
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.settings import Tuning
from vramplan.core.settings.declare import OFFLINE, RL, TRAINING
from vramplan.core.trainer_batch import pin_batch
from vramplan.planner.batches import round_up

_MOST_DATALOADER_WORKERS = 8
_USUAL_MICRO_BATCH = 8


def prepare(job: Job, hardware: Hardware, data: str | os.PathLike[str] | None = None) -> Job:
    """The job as it is planned. Whatever it already gives stays."""
    job = with_data(job, data)
    known: Tuning = {}
    if job.kind in RL:
        known["assume_lengths"] = "cap"
    if job.kind in TRAINING:
        job = _with_effective_batch(job, hardware)
        known["dataloader_num_workers"] = _dataloader_workers(hardware)
    return _unless_given(job, known)


def with_data(job: Job, data: str | os.PathLike[str] | None) -> Job:
    """The job with the token lengths of its input."""
    return job if data is None else _unless_given(job, _from_data(job, Path(data)))


def assumptions(job: Job, prepared: Job) -> list[str]:
    """What the plan rests on that the user did not give, as sentences."""
    names = ["train_batch_size"] if job.kind in TRAINING else []
    if job.kind in RL:
        names += ["rollout_n", "max_prompt_length", "max_response_length"]
    elif job.kind in OFFLINE:
        names += ["max_length", "dtype"]
    if job.given.keys() >= {"actor_micro_batch", "gradient_accumulation_steps"}:
        names.remove("train_batch_size")
    values = prepared.to_dict()
    assumed = [f"{name}={values[name]}" for name in names if name in values.keys() - job.given]
    return [f"Assumed {', '.join(assumed)}. Give your own with --set."] if assumed else []


def _unless_given(job: Job, known: Tuning) -> Job:
    return job.replace(**{name: value for name, value in known.items() if name not in job.given})


def _from_data(job: Job, data: Path) -> Tuning:
    from vramplan import inputs

    if job.kind == "dpo" and (provenance := inputs.read_provenance(data)):
        if job.framework != "trl":
            raise InputError(f"{data} holds reference log-probs, which only TRL takes: --for trl.")
        if job.given.get("max_length", provenance.max_length) != provenance.max_length:
            raise InputError(
                f"{data} was computed with max_length={provenance.max_length}, not "
                f"{job.settings.max_length}. Use that length, or precompute again."
            )
        reused = {"ref_logps_given": True, "max_length": provenance.max_length}
        return reused | inputs.measure_lengths(job.replace(**reused), data / "train.parquet")
    return dict(inputs.measure_lengths(job, data))


def _with_effective_batch(job: Job, hardware: Hardware) -> Job:
    """Fixed, so that the search cannot move it. A default is rounded up to split over the GPUs."""
    settings = job.settings
    if settings.train_batch_size and "train_batch_size" not in job.given:
        samples = settings.rollout_n if job.kind in RL else 1
        one_pass = hardware.gpu_count * job.given.get("actor_micro_batch", 1)
        multiple = math.lcm(one_pass, samples) // samples
        if settings.train_batch_size % multiple and job.framework == "verl":
            multiple = math.lcm(multiple, hardware.gpu_count * _USUAL_MICRO_BATCH)
        multiple = settings.ppo_mini_batch_size or multiple
        job = job.replace(train_batch_size=round_up(settings.train_batch_size, multiple))
    return job if job.framework == "verl" else pin_batch(job, hardware)


def _dataloader_workers(hardware: Hardware) -> int | None:
    """The cores that each GPU has, less one for its trainer. On the CPU they are all busy."""
    if hardware.is_cpu:
        return 0
    if hardware.cpus is None:
        return None
    spare_cores = hardware.cpus // hardware.gpus_per_node - 1
    return max(0, min(_MOST_DATALOADER_WORKERS, spare_cores))
