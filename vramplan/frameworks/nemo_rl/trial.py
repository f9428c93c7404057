"""A short worst-case run of NeMo RL, and the evidence that it really was one."""

import re
from pathlib import Path
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.frameworks.trainer import batch
from vramplan.launch.logs.stream import matching_lines

STEPS = 2

_TRACKERS = ("wandb", "tensorboard", "mlflow", "swanlab")
_LOG_FOLDER = "nemo-logs"
_STEP_LINE = re.compile(r"=+ Step (\d{1,9})/(\d{1,9}) =")


def config(job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
    """What a trial changes. Rows are padded to the planned length; nothing lengthens GRPO's."""
    trial: dict[str, Any] = {
        f"{job.kind}.max_num_steps": STEPS,
        f"{job.kind}.val_period": 0,
        f"{job.kind}.val_at_start": False,
        "checkpointing.enabled": False,
        # A run resumes from whatever this folder holds, even with checkpointing off.
        "checkpointing.checkpoint_dir": str(scratch / "nemo-checkpoints"),
        "logger.log_dir": str(scratch / _LOG_FOLDER),
        **{f"logger.{tracker}_enabled": False for tracker in _TRACKERS},
    }
    if job.kind != "grpo":
        passes = min(2, batch.accumulation_steps(job, hardware))
        examples = passes * job.settings.actor_micro_batch * hardware.gpu_count
        trial["policy.train_global_batch_size"] = examples
        trial["policy.make_sequence_length_divisible_by"] = job.settings.max_length
    return trial


def doubt(job: Job, log: Path, scratch: Path) -> str | None:
    if not (scratch / _LOG_FOLDER).is_dir():
        return (
            "NeMo RL did not use the trial's logger.log_dir, so the overrides never reached it. "
            "The command must pass its arguments on."
        )
    started, finished = None, 0
    for line in matching_lines(log, ("= Step ", "Training Results")):
        started = _STEP_LINE.search(line) or started
        finished += "Training Results" in line
    if started is None or int(started[2]) != STEPS or finished < STEPS:
        return f"The log does not show a run of {STEPS} steps that finished them."
    return None
