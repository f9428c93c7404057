"""A short worst-case run of a TRL trainer, and the evidence that it really was one."""

import re
from pathlib import Path
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.frameworks.trainer import batch, recipe
from vramplan.frameworks.trl.export import in_release
from vramplan.launch.logs import matching_lines

STEPS = 2
"""The optimizer's state is made in the first step, so only the second holds everything."""

_OUTPUT_FOLDER = "trl-output"
_STEP_LINE = "{'loss': "
_TOKENS_SEEN = re.compile(r"'num_input_tokens_seen': '?(\d{1,18})")


def config(job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
    """What a trial changes. Its effective batch is cut: two passes already accumulate."""
    few_steps = without_side_effects(scratch) | {
        "max_steps": STEPS,
        "logging_strategy": "steps",
        "logging_steps": 1,
        "report_to": "none",
    }
    if job.kind == "grpo":
        return in_release(job, few_steps | longest_completions(job))
    length = recipe.sequence_tokens(job)
    longest_rows = {
        "gradient_accumulation_steps": min(2, batch.accumulation_steps(job, hardware)),
        "max_length": length,
        "pad_to_multiple_of": length,
        "include_num_input_tokens_seen": True,
    }
    return in_release(job, few_steps | longest_rows)


def without_side_effects(scratch: Path) -> dict[str, Any]:
    return {
        "output_dir": str(scratch / _OUTPUT_FOLDER),
        "save_strategy": "no",
        "eval_strategy": "no",
        "eval_on_start": False,
        "load_best_model_at_end": False,
        "push_to_hub": False,
    }


def longest_completions(job: Job) -> dict[str, Any]:
    """Fields that force full lengths. TRL pads prompts and completions to the same multiple."""
    prompt, completion = recipe.prompt_tokens(job), job.settings.max_response_length
    never_stop = {"min_tokens" if job.settings.use_vllm else "min_new_tokens": completion}
    padding = {} if completion % prompt else {"pad_to_multiple_of": prompt}
    return {
        "max_completion_length": completion,
        "generation_kwargs": never_stop,
        "log_completions": False,
        **padding,
    }


def doubt(job: Job, log: Path, scratch: Path) -> str | None:
    steps = list(matching_lines(log, [_STEP_LINE]))
    if not (scratch / _OUTPUT_FOLDER).is_dir():
        return (
            "The trainer did not use the trial's --output_dir, so the overrides never reached it. "
            "The command must pass its arguments on to TRL."
        )
    if len(steps) != STEPS:
        return (
            f"The log shows {len(steps)} training steps, where the trial asked for {STEPS}. "
            "If the config sets resume_from_checkpoint, take it out: no flag can."
        )
    if job.kind == "grpo":
        is_forced = "generation_kwargs" in in_release(job, longest_completions(job))
        return None if is_forced else "This release of TRL cannot force completions to their cap."
    rows = job.settings.actor_micro_batch * recipe.example_rows(job)
    length = recipe.sequence_tokens(job)
    # SFT's packing joins the rows of a pass, and pads only the whole.
    fewest_rows = rows if job.kind != "sft" else rows // 2 + 1
    tokens = int(seen[1]) if (seen := _TOKENS_SEEN.search(steps[0])) else 0
    if tokens < fewest_rows * length:
        return (
            f"The first step held {tokens:,} tokens, fewer than one pass of {rows} rows of "
            f"{length:,}. Either the script sets the batch or the lengths itself, or the data has "
            "too few rows, or this release of TRL cannot pad them."
        )
    return None


def timed(job: Job, hardware: Hardware, log: Path, scratch: Path) -> None:
    """Its steps are timed inside the process, where that can be reached."""
