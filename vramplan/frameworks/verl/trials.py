"""The trial of the RL trainer or of the SFT trainer, as the job's kind says."""

from pathlib import Path
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.frameworks.verl import trial
from vramplan.frameworks.verl.sft import trial as sft_trial
from vramplan.launch.command import TimedStep

STEPS = trial.STEPS


def config(job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
    return (sft_trial.config if job.kind == "sft" else trial.config)(job, hardware, scratch)


def doubt(job: Job, log: Path, scratch: Path) -> str | None:
    return (sft_trial.doubt if job.kind == "sft" else trial.doubt)(job, log, scratch)


def timed(job: Job, hardware: Hardware, log: Path, scratch: Path) -> TimedStep | None:
    return None if job.kind == "sft" else trial.timed(job, hardware, log)
