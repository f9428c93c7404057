"""NeMo RL (v0.7.0): a job as overrides of its example configs. NeMo RL itself was never run."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramplan.core import dialects, trainer_batch
from vramplan.core import trainer_recipe as recipe
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.frameworks.base import Reading
from vramplan.frameworks.launch_text import shell_text
from vramplan.launch.hydra import override

TRIAL_STEPS = 2

_EXAMPLES = {"dpo": "dpo", "rm": "rm", "sft": "sft", "grpo": "grpo_math_1B"}
_ALWAYS = (
    "actor_micro_batch",
    "train_batch_size",
    "max_length",
    "rollout_n",
    "gradient_checkpointing",
    "parameter_offload",
    "vllm_gpu_memory_utilization",
    "rollout_tp_size",
)
_LORA = "policy.dtensor_cfg.lora_cfg"
# The config is closed, and not every example has these: `++` sets a key or adds it.
_MAY_BE_ABSENT = (_LORA, "policy.sequence_packing.", "policy.dtensor_cfg._v2", "logger.")
_TRACKERS = ("wandb", "tensorboard", "mlflow", "swanlab")
_LOG_FOLDER = "nemo-logs"
_STEP_LINE = re.compile(r"=+ Step (\d{1,9})/(\d{1,9}) =")
_LONGEST_LINE = 65536


def read(
    path: Path | None,
    env: Mapping[str, str],
    overrides: Mapping[str, Any] | None = None,
    kind: str | None = None,
) -> Reading:
    """`overrides` are what a launch script passes after the YAML, and win over it."""
    from vramplan.frameworks.nemo_rl import read as nemo_reading

    return nemo_reading.read(path, env, overrides or {}, kind)


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    settings = job.settings
    written: dict[str, Any] = {
        "policy.model_name": job.model,
        "cluster.gpus_per_node": hardware.gpus_per_node,
        "cluster.num_nodes": hardware.nodes,
    }
    for name, (key,) in dialects.keys(job.kind, "nemo-rl").items():
        if (name in _ALWAYS or name in job.given) and (settings.lora_rank or _LORA not in key):
            written[key] = getattr(settings, name)
    if job.kind == "grpo":
        written |= {
            "policy.train_global_batch_size": trainer_batch.step_examples(job, hardware),
            "policy.max_total_sequence_length": recipe.sequence_tokens(job),
            "policy.logprob_batch_size": (
                settings.rollout_logprob_micro_batch or settings.actor_micro_batch
            ),
        }
    precision = recipe.mixed_precision(job, hardware)
    if precision != "bf16":
        written["policy.precision"] = "float16" if precision else "float32"
    if settings.lora_rank:
        written |= {"policy.dtensor_cfg._v2": True, f"{_LORA}.enabled": True}
        targets = settings.lora_target_modules
        if targets and "all-linear" not in targets:
            written[f"{_LORA}.match_all_linear"] = False
            written[f"{_LORA}.target_modules"] = [f"*.{name}" for name in targets]
    return written


def overrides(job: Job, hardware: Hardware) -> list[str]:
    return _arguments(config(job, hardware))


def launch_text(job: Job, hardware: Hardware) -> str:
    example = f"examples/configs/{_EXAMPLES[job.kind]}.yaml"
    head = ["python", f"examples/run_{job.kind}.py", "--config", example]
    return shell_text(head, overrides(job, hardware))


def trial_overrides(job: Job, hardware: Hardware, scratch: Path) -> list[str]:
    """Rows are padded to the planned length; GRPO's are not, as nothing makes them longer."""
    trial: dict[str, Any] = {
        f"{job.kind}.max_num_steps": TRIAL_STEPS,
        f"{job.kind}.val_period": 0,
        f"{job.kind}.val_at_start": False,
        "checkpointing.enabled": False,
        # A run resumes from whatever this folder holds, even with checkpointing off.
        "checkpointing.checkpoint_dir": str(scratch / "nemo-checkpoints"),
        "logger.log_dir": str(scratch / _LOG_FOLDER),
        **{f"logger.{tracker}_enabled": False for tracker in _TRACKERS},
    }
    if job.kind != "grpo":
        passes = min(2, trainer_batch.accumulation_steps(job, hardware))
        examples = passes * job.settings.actor_micro_batch * hardware.gpu_count
        trial["policy.train_global_batch_size"] = examples
        trial["policy.make_sequence_length_divisible_by"] = job.settings.max_length
    return _arguments(config(job, hardware) | trial)


def trial_doubt(job: Job, log: Path, scratch: Path) -> str | None:
    if not (scratch / _LOG_FOLDER).is_dir():
        return (
            "NeMo RL did not use the trial's logger.log_dir, so the overrides never reached it. "
            "The command must pass its arguments on."
        )
    started, finished = None, 0
    with log.open(encoding="utf-8", errors="replace") as file:
        while line := file.readline(_LONGEST_LINE):
            started = _STEP_LINE.search(line) or started
            finished += "Training Results" in line
    if started is None or int(started[2]) != TRIAL_STEPS or finished < TRIAL_STEPS:
        return f"The log does not show a run of {TRIAL_STEPS} steps that finished them."
    return None


def _arguments(values: dict[str, Any]) -> list[str]:
    return [
        ("++" if key.startswith(_MAY_BE_ABSENT) else "") + override(key, value)
        for key, value in values.items()
    ]
