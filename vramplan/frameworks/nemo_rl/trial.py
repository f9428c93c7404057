"""A short worst-case run of NeMo RL, and the evidence that it really was one."""

import re
from pathlib import Path
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.core.settings.declare import RL
from vramplan.frameworks.nemo_rl import layout
from vramplan.frameworks.nemo_rl.settings import PADDING, Parts
from vramplan.frameworks.trainer import recipe
from vramplan.launch.command import TimedStep
from vramplan.launch.logs.stream import matching_lines

STEPS = 2

_TRACKERS = ("wandb", "tensorboard", "mlflow", "swanlab")
_LOG_FOLDER = "nemo-logs"
_STEP_LINE = re.compile(r"=+ Step (\d{1,9})/(\d{1,9}) =")
_STEP_TIME = re.compile(r"Total step time: (\d{1,9}\.\d\d)s")


def config(job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
    """What a trial changes. Rows are padded to the planned length; nothing lengthens RL's."""
    algorithm = Parts.of(job).algorithm
    trial: dict[str, Any] = {
        f"{algorithm}.max_num_steps": STEPS,
        f"{algorithm}.val_period": 0,
        f"{algorithm}.val_at_start": False,
        "checkpointing.enabled": False,
        # A run resumes from whatever this folder holds, even with checkpointing off.
        "checkpointing.checkpoint_dir": str(scratch / "nemo-checkpoints"),
        "logger.log_dir": str(scratch / _LOG_FOLDER),
        **{f"logger.{tracker}_enabled": False for tracker in _TRACKERS},
    }
    if job.kind not in RL:
        sizes = layout.parallel_layout(job, hardware)
        passes = min(max(2, sizes.pipeline), layout.micro_batches(job, hardware))
        examples = passes * job.settings.actor_micro_batch * sizes.data
        trial["policy.train_global_batch_size"] = examples
        trial[PADDING] = job.settings.max_length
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


def timed(job: Job, hardware: Hardware, log: Path, scratch: Path) -> TimedStep | None:
    times = list(filter(None, map(_STEP_TIME.search, matching_lines(log, ["Total step time"]))))
    if not times or not (seconds := float(times[-1][1])):
        return None
    if job.kind in RL:
        return TimedStep(job, seconds)
    examples = config(job, hardware, scratch)["policy.train_global_batch_size"]
    length = job.settings.max_length
    short = job.replace(train_batch_size=examples, mean_length=length, longest_length=length)
    return TimedStep(short, seconds, examples * recipe.example_rows(job) * length)
