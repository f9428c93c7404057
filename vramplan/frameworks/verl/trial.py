"""A few steps of the user's own verl command, and the proof that they were ours."""

import math
import re
from pathlib import Path
from typing import Any

from vramplan.core import DECLARATIONS, Hardware, Job
from vramplan.core.yaml_files import load_yaml
from vramplan.frameworks.verl import export
from vramplan.frameworks.verl.settings import ROLLOUT
from vramplan.frameworks.verl.tokens import sequence_split, step_lengths
from vramplan.launch.command import TimedStep
from vramplan.launch.hydra import override
from vramplan.launch.hydra_config import flattened
from vramplan.launch.logs.stream import finished_steps, matching_lines

STEPS = 2
"""The second step is the first that runs with optimizer state and after a trained weight sync."""

# The legacy trainer splits a step's samples evenly over this many agent workers.
_AGENT_WORKERS = 8
_METRIC = re.compile(r"([\w/]{1,80}):(?:np\.\w{1,9}\()?(\d{1,18}(?:\.\d{1,30})?)(?![\de.])")
_NO_SIDE_EFFECTS = {
    "trainer.logger": ["console"],
    "trainer.resume_mode": "disable",
    "trainer.val_before_train": False,
    "trainer.val_only": False,
    "trainer.save_freq": -1,
    "trainer.test_freq": -1,
    "trainer.rollout_data_dir": None,
    "trainer.validation_data_dir": None,
    "trainer.default_hdfs_dir": None,
    f"{ROLLOUT}.trace.backend": None,
    "global_profiler.steps": None,
}


def config(job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
    """What a trial changes. Responses get the planned length; verl cannot lengthen prompts."""
    values = _NO_SIDE_EFFECTS | {
        "data.train_batch_size": _smallest_batch(job, hardware),
        "data.gen_batch_size": None,
        "data.max_response_length": _forced_response_tokens(job, hardware),
        f"{ROLLOUT}.ignore_eos": True,
        "trainer.total_training_steps": STEPS,
        "trainer.total_epochs": STEPS,
        "trainer.critic_warmup": 0,
        "trainer.default_local_dir": str(scratch / "checkpoints"),
        "hydra.run.dir": str(scratch / "hydra"),
    }
    if job.settings.rollout_gpus:  # verl wants one sync for each batch.
        values["data.train_batch_size"] = job.settings.train_batch_size
    if job.kind == "ppo":
        mini_batch = job.settings.ppo_mini_batch_size or job.settings.train_batch_size
        values["critic.ppo_mini_batch_size"] = mini_batch
    return values


def doubt(job: Job, log: Path, scratch: Path) -> str | None:
    # The keys that depend on hardware are not settings, so any card does.
    return doubt_of_run(job, log, scratch, export.config(job, Hardware("80GiB")))


def doubt_of_run(job: Job, log: Path, scratch: Path, planned: dict[str, Any]) -> str | None:
    """The run must stop at our step limit, and Hydra's record of it must hold our values.

    That record is missing where the driver ran on another machine, as under `ray job submit`.
    """
    steps = finished_steps(log)
    if steps == 0:
        return "the log has no `step:N` line, so no training step is known to have run"
    if steps > STEPS:
        return (
            f"it ran {steps} steps, not the {STEPS} that were asked for, so the overrides "
            'did not reach the trainer; end its command with "$@"'
        )
    if steps < STEPS:
        return f"it ended after {steps} of {STEPS} steps"
    record = scratch / "hydra" / ".hydra" / "config.yaml"
    return _overruled(job, load_yaml(record), planned) if record.is_file() else None


def timed(job: Job, hardware: Hardware, log: Path) -> TimedStep | None:
    lines = list(matching_lines(log, ["perf/time_per_step:"]))
    metrics = {name: float(value) for line in lines[-1:] for name, value in _METRIC.findall(line)}
    if not metrics.get("perf/time_per_step"):
        return None
    short = job.replace(
        train_batch_size=config(job, hardware, log.parent)["data.train_batch_size"],
        mean_prompt_length=metrics.get("prompt_length/mean", job.settings.mean_prompt_length),
        mean_response_length=_forced_response_tokens(job, hardware),
    )
    return TimedStep(short, metrics["perf/time_per_step"], metrics.get("perf/total_num_tokens"))


def _overruled(job: Job, composed: Any, planned: dict[str, Any]) -> str | None:
    """A key that the record lacks is not of that release, and was not appended."""
    recorded = dict(flattened(composed)) if isinstance(composed, dict) else {}
    for key in (own.names[0] for name, own in job.keys.items() if DECLARATIONS[name].tunable):
        found = recorded.get(key)
        if (
            key in planned
            and key in recorded
            and override(key, found) != override(key, planned[key])
        ):
            return (
                f"verl ran with {override(key, found)}, not {planned[key]}: a later argument "
                'overrules it; put "$@" last'
            )
    return None


def _forced_response_tokens(job: Job, hardware: Hardware) -> int:
    """The response length that makes every micro-batch as full as the plan's fullest."""
    settings = job.settings
    lengths = step_lengths(job, hardware.gpu_count)
    sequences = min(settings.actor_micro_batch, lengths.mini_batch_sequences)
    fullest = lengths.update_tokens * sequence_split(settings) / sequences
    tokens = fullest - lengths.prompt_tokens
    if settings.use_dynamic_bsz:  # A token budget fills its passes whatever the lengths.
        tokens = lengths.response_tokens
    return min(math.ceil(tokens), settings.max_response_length)


def _smallest_batch(job: Job, hardware: Hardware) -> int:
    """One mini-batch, or the fewest that the log-prob micro-batches still divide."""
    settings = job.settings
    mini_batch = settings.ppo_mini_batch_size or settings.train_batch_size
    replicas = int(step_lengths(job, hardware.gpu_count).ranks)
    micro_batches = (settings.rollout_logprob_micro_batch, settings.ref_logprob_micro_batch)
    samples_multiple = math.lcm(
        math.gcd(_AGENT_WORKERS, settings.train_batch_size * settings.rollout_n),
        *(replicas * size for size in micro_batches if size and not settings.use_dynamic_bsz),
    )
    mini_samples = mini_batch * settings.rollout_n
    mini_batches = samples_multiple // math.gcd(samples_multiple, mini_samples)
    return min(settings.train_batch_size, mini_batch * mini_batches)
