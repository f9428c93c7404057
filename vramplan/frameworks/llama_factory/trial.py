"""A short worst-case run of LLaMA-Factory, and the evidence that it really was one.

No field pads its rows, so a trial trains on rows of its own that fill `cutoff_len`.
"""

import json
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, Hardware, Job
from vramplan.frameworks.trainer import batch, recipe
from vramplan.launch.command import TimedStep

STEPS = 2
"""The optimizer's state is made in the first step, so only the second holds everything."""

_DATA_FOLDER, _OUTPUT_FOLDER, _DATASET = "llama-factory-data", "llama-factory-output", "trial"
_OFF = (
    *("do_eval", "do_predict", "predict_with_generate", "eval_on_start", "load_best_model_at_end"),
    *("push_to_hub", "use_swanlab", "plot_loss", "streaming"),
)
_UNSET = (
    *("eval_dataset", "tokenized_path", "max_samples", "interleave_probs"),
    *("resume_from_checkpoint", "early_stopping_steps"),
)
_TOTALS = ("train_runtime", "num_input_tokens_seen")
# Packed pretraining rows are a token short of `cutoff_len`, and a template may drop a few.
_FULL_ENOUGH = 0.95


def config(job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
    """What a trial changes. Its effective batch is cut: two passes already accumulate."""
    if job.settings.v1_trainer:
        raise CannotJudgeError("No trial is written for LLaMA-Factory's v1 trainer.")
    passes = min(2, batch.accumulation_steps(job, hardware))
    _write_rows(job, scratch / _DATA_FOLDER, STEPS * passes * hardware.gpu_count)
    return {
        "do_train": True,
        "output_dir": str(scratch / _OUTPUT_FOLDER),
        "dataset_dir": str(scratch / _DATA_FOLDER),
        "dataset": _DATASET,
        "mix_strategy": "concat",
        "val_size": 0,
        "disable_shuffling": True,
        "preprocessing_num_workers": 1,
        "cutoff_len": recipe.sequence_tokens(job),
        "gradient_accumulation_steps": passes,
        "max_steps": STEPS,
        "include_num_input_tokens_seen": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "eval_strategy": "no",
        "report_to": "none",
        **dict.fromkeys(_OFF, False),
        **dict.fromkeys(_UNSET),
    }


def doubt(job: Job, log: Path, scratch: Path) -> str | None:
    try:
        state = json.loads((scratch / _OUTPUT_FOLDER / "trainer_state.json").read_bytes())
        steps, tokens = int(state["global_step"]), int(state["num_input_tokens_seen"])
    except (OSError, ValueError, KeyError, TypeError):
        return (
            "The trainer left no state in the trial's output_dir, so the overrides never reached "
            "it. The command must pass its arguments on to LLaMA-Factory."
        )
    if steps != STEPS:
        return f"The trainer made {steps} steps, where the trial asked for {STEPS}."
    if tokens < _FULL_ENOUGH * STEPS * recipe.training_tokens(job):
        return (
            f"Its {STEPS} steps held {tokens:,} tokens, fewer than a pass of "
            f"{recipe.training_tokens(job):,} in each. The program sets the batch or the lengths "
            "itself."
        )
    return None


def timed(job: Job, hardware: Hardware, log: Path, scratch: Path) -> TimedStep | None:
    """Each step's entry has the tokens and the time since training began."""
    state = json.loads((scratch / _OUTPUT_FOLDER / "trainer_state.json").read_bytes())
    steps = [each for each in state.get("log_history", ()) if {"loss", *_TOTALS} <= each.keys()]
    if len(steps) != STEPS:
        return None
    seconds, tokens = (steps[-1][name] - steps[-2][name] for name in _TOTALS)
    passes = min(2, batch.accumulation_steps(job, hardware))
    short = job.replace(
        train_batch_size=passes * job.settings.actor_micro_batch * hardware.gpu_count,
        gradient_accumulation_steps=passes,
        mean_length=recipe.sequence_tokens(job),
    )
    return TimedStep(short, seconds, tokens) if seconds > 0 else None


def _write_rows(job: Job, folder: Path, passes: int) -> None:
    """A word is at least a token. One row of a pass is short, so that it needs a padding mask."""
    length, examples = recipe.sequence_tokens(job), job.settings.actor_micro_batch
    long, short = "a " * length, "b " * max(1, length // 4)
    if job.kind == "sft":
        # Pretraining reads only the instruction.
        texts = [long] * max(1, examples - 1) + [short] * (examples > 1)
        rows = [{"instruction": text, "input": "", "output": text} for text in texts]
        layout: dict[str, Any] = {}
    else:
        rows = [{"instruction": "a", "input": "", "chosen": long, "rejected": short}] * examples
        columns = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
        layout = {"ranking": True, "columns": columns}
    folder.mkdir(parents=True, exist_ok=True)
    lines = "".join(f"{json.dumps(row)}\n" for row in rows)
    # Twice over, since packing joins the short rows.
    (folder / "rows.jsonl").write_text(lines * 2 * passes, encoding="utf-8")
    listing = json.dumps({_DATASET: {"file_name": "rows.jsonl", **layout}})
    (folder / "dataset_info.json").write_text(listing, encoding="utf-8")
