"""What a plan rests on that its command, or its user, did not say."""

import shlex

from vramplan.core import DECLARATIONS, Job, Tuning
from vramplan.core.carriage import described
from vramplan.core.settings.builtin import OF_READING
from vramplan.launch.command import Command

# The job's length, its code, and aliases of other settings.
_NO_ASSUMPTIONS = {"total_training_steps", "trust_remote_code", "ref_logps_given", "use_peft"}
_NO_ASSUMPTIONS |= {"load_in_4bit", "load_in_8bit", "distills"}
_NO_ASSUMPTIONS |= {"allows_batch_variance", "foreach_optimizer"}
_IDLE_WITHOUT = {"lora_rank": ("lora_target_modules", "lora_dropout"), "use_vllm": ("vllm_mode",)}


def assumption_notes(job: Job, prepared: Job) -> list[str]:
    """Names the values that decide the result and that the user left to their defaults."""
    values = prepared.to_dict()
    said = {*job.given, *job.tool.implied(job.given), *_NO_ASSUMPTIONS}
    said |= {name for name, key in job.keys.items() if key.fills_in}
    said = said.union(*(idle for name, idle in _IDLE_WITHOUT.items() if not values.get(name)))
    if job.given.keys() >= {"actor_micro_batch", "gradient_accumulation_steps"}:
        said.add("train_batch_size")
    if job.applies("ppo_mini_batch_size"):
        values.setdefault("ppo_mini_batch_size", values["train_batch_size"])
    deciding = {name for name in (*job.keys, "max_prompt_length") if not DECLARATIONS[name].tunable}
    assumed = {name: values[name] for name in values if name in deciding - said}
    listing = ", ".join(_assignments(assumed))
    advice = "Give your own with --set; `probe` and `run` take them from your command."
    return [f"Assumed {listing}. {advice}"] if listing and not job.tool.runs_here else []


def check_arguments(job: Job) -> list[str]:
    """What `check` needs beside the job's command, to judge the same job."""
    if not isinstance(job.tool, Command):
        return []
    facts = described(job) | job.tool.unsaid(job)
    facts = {name: value for name, value in facts.items() if name not in OF_READING}
    if facts.pop("assume_lengths", None) is None and job.applies("assume_lengths"):
        facts["assume_lengths"] = job.settings.assume_lengths  # `check` assumes the cap.
    return [word for each in _assignments(facts) for word in ("--set", each)]


def check_notes(job: Job) -> list[str]:
    note = "The command does not carry these facts of the job. To `vramplan check` it, add: "
    return [note + shlex.join(arguments)] if (arguments := check_arguments(job)) else []


def _assignments(settings: Tuning) -> list[str]:
    return [
        f"{name}={','.join(value) if isinstance(value, tuple) else value}"
        for name, value in settings.items()
    ]
