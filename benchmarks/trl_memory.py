"""The trainer formula against the tensor memory of TRL's real trainers, on the CPU.

Each case trains a random model for two steps while torch's profiler records every allocation.
The formula has no fitted coefficient, but its terms were found by studying the cases of
DEVELOPMENT_SEED, so the score comes from another seed.
"""

import io
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.harness import Options, Result
from benchmarks.trainers import (
    COMPLETION_TOKENS,
    Case,
    live_bytes,
    peak_bytes,
    predicted_peak_bytes,
    recorded,
    save_model,
    trainer_arguments,
    trainer_class,
)
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.units import MIB
from vramplan.devices import local_hardware
from vramplan.launch.command import command_of

DEVELOPMENT_SEED = 0
SCORED_SEED = 20
CASES = 48
ARCHITECTURES = ("llama", "qwen3", "phi3", "gemma2")
KINDS = ("dpo", "sft", "rm", "grpo")

# Hidden sizes, layers, vocabularies and row lengths at which each part of the formula is large.
REGIMES = {
    "activations": ((96, 128), (8, 10, 12), (256, 512), (128, 192, 256)),
    "weights": ((384, 512), (3, 4, 5), (2000, 8000), (16, 24)),
    "head": ((64, 128), (2, 3), (12000, 24000, 40000), (32, 48, 64)),
}


def draw_cases(seed: int, count: int) -> list[Case]:
    """Every trainer meets every architecture and regime; the rest is drawn."""
    rng = random.Random(seed)
    regimes = list(REGIMES)
    return [
        _draw_case(
            rng,
            KINDS[index % len(KINDS)],
            ARCHITECTURES[index // len(KINDS) % len(ARCHITECTURES)],
            regimes[index % len(regimes)],
        )
        for index in range(count)
    ]


def _draw_case(rng: random.Random, kind: str, architecture: str, regime: str) -> Case:
    hidden, layers, vocabulary, length = map(rng.choice, REGIMES[regime])
    heads = rng.choice((4, 8))
    config = {
        "hidden_size": hidden,
        "intermediate_size": hidden * rng.choice((11, 14, 21)) // 4,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // rng.choice((1, 2, 4)),
        "head_dim": hidden // heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": rng.random() < 0.5,
    }
    dtype, bf16 = rng.choice((("float32", False), ("float32", True), ("bfloat16", True)))
    settings = {
        "dtype": dtype,
        "bf16": bf16,
        "actor_micro_batch": 1 if kind in ("dpo", "rm") else 2,
        "gradient_accumulation_steps": rng.choice((1, 2)),
        "gradient_checkpointing": rng.random() < 0.5,
    }
    if rng.random() < 0.5:
        some = "qkv_proj" if architecture == "phi3" else "q_proj,v_proj"
        settings["lora_rank"] = rng.choice((4, 16))
        settings["lora_target_modules"] = rng.choice((some, "all-linear"))
    if kind == "dpo" and rng.random() < 0.4:
        settings |= {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 4}
    if kind == "grpo":
        settings |= {
            "max_prompt_length": length - COMPLETION_TOKENS,
            "max_response_length": COMPLETION_TOKENS,
            "rollout_n": 2,
            "actor_micro_batch": 4 if regime == "head" else 2,
            "use_kl_reference": rng.random() < 0.5,
        }
    else:
        settings["max_length"] = length
    return Case(kind, architecture, regime, config, settings)


def compare(case: Case, folder: Path) -> tuple[float, float]:
    """The predicted and the measured peak, in bytes."""
    save_model(case, folder)
    job = Job(case.kind, folder, "trl", **case.settings)
    hardware = local_hardware("cpu")
    return predicted_peak_bytes(job, hardware), _measured_peak_bytes(job, hardware)


def measure(options: Options) -> Iterator[Result]:
    errors = []
    for case in draw_cases(SCORED_SEED, 4 if options.quick else CASES):
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            predicted, measured = compare(case, Path(folder))
        errors.append(100 * abs(predicted / measured - 1))
        print(
            f"{case.kind:4} {case.architecture:6} {case.regime:11} {measured / MIB:7.1f} MiB "
            f"{predicted / measured - 1:+7.1%}  {case.settings}",
            file=sys.stderr,
        )
    yield Result("trl-memory-mean", (mean(errors),), "% error", 5, higher_is_better=False)
    yield Result("trl-memory-worst", (max(errors),), "% error", 10, higher_is_better=False)


def _measured_peak_bytes(job: Job, hardware: Hardware) -> int:
    """The trainer gets the very arguments that vramplan writes."""
    others_bytes, peaks = live_bytes(), []

    def measuring(function: Callable[[], Any]) -> Any:
        held_bytes = live_bytes()
        result, events = recorded(function)
        peaks.append(peak_bytes(held_bytes, events))
        return result

    class Measured(trainer_class(job)):
        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            return measuring(partial(super()._precompute_ref_logps, *arguments))

    flags = command_of(job).overrides(job, hardware)
    with redirect_stdout(io.StringIO()):
        measuring(Measured(**trainer_arguments(job, hardware, flags)).train)
    return max(peaks) - others_bytes
