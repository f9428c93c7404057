"""What a plan rests on that its command, or its user, did not say."""

import shlex

from vramplan.core import DECLARATIONS, Job, Tuning
from vramplan.core.carriage import described
from vramplan.launch.command import Command

# They follow from other settings, or say nothing until another one is given.
_NOT_ASSUMED = (
    "total_training_steps",
    "trust_remote_code",
    "ref_logps_given",
    "use_peft",
    "load_in_4bit",
    "load_in_8bit",
)
_NEEDS = {
    "lora_target_modules": "lora_rank",
    "lora_dropout": "lora_rank",
    "layered_summon": "lora_rank",
    "vllm_mode": "use_vllm",
}


def assumed(job: Job, prepared: Job) -> Tuning:
    """The values that decide the result and that the user left to their defaults."""
    if job.tool.runs_here:
        return {}
    values, said = prepared.to_dict(), {*job.given, *job.tool.implied(job.given), *_NOT_ASSUMED}
    if job.given.keys() >= {"actor_micro_batch", "gradient_accumulation_steps"}:
        said.add("train_batch_size")
    if job.applies("ppo_mini_batch_size"):
        values.setdefault("ppo_mini_batch_size", values["train_batch_size"])
    return {
        name: value
        for name, value in values.items()
        if name not in said and not DECLARATIONS[name].tunable
        if name in job.keys or name == "max_prompt_length"
        if values.get(_NEEDS.get(name, ""), True)
        and not (name in job.keys and job.keys[name].fills_in)
    }


def assumption_notes(job: Job, prepared: Job) -> list[str]:
    listing = ", ".join(_assignments(assumed(job, prepared)))
    if not listing:
        return []
    return [
        f"Assumed {listing}. Give your own with --set; "
        "`probe` and `run` take them from your command."
    ]


def check_arguments(job: Job) -> list[str]:
    """What `check` needs beside the job's command, to judge the same job."""
    if not isinstance(job.tool, Command):
        return []
    facts = described(job) | job.tool.unsaid(job)
    facts.pop("column", None)
    if facts.pop("assume_lengths", None) is None and job.applies("assume_lengths"):
        facts["assume_lengths"] = job.settings.assume_lengths  # `check` assumes the cap.
    return [word for each in _assignments(facts) for word in ("--set", each)]


def check_notes(job: Job) -> list[str]:
    arguments = check_arguments(job)
    if not arguments:
        return []
    return [
        "The command does not carry these facts of the job. To `vramplan check` it, add: "
        + shlex.join(arguments)
    ]


def _assignments(settings: Tuning) -> list[str]:
    return [
        f"{name}={','.join(value) if isinstance(value, tuple) else value}"
        for name, value in settings.items()
    ]
