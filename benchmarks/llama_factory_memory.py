"""The formula against the tensor memory of LLaMA-Factory's real trainers, on the CPU.

Run it in an environment that has LLaMA-Factory. Each case trains a random model with the arguments
and the rows of a probe's trial, while torch's profiler records every allocation.
"""

import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

from benchmarks.harness import MissingInputError, Options, Result
from benchmarks.trainers import Case, live_bytes, peak_bytes, recorded, save_model
from vramplan import Hardware, Job
from vramplan.core.units import MIB
from vramplan.core.versions import installed
from vramplan.devices import local_hardware
from vramplan.frameworks.llama_factory import export, trial
from vramplan.frameworks.llama_factory.memory import tensor_stages

# Hidden size, layers, vocabulary and row length at which each part of the formula is large.
REGIMES = {
    "activations": (96, 8, 256, 128),
    "weights": (384, 4, 4000, 16),
    "head": (64, 2, 12000, 48),
}
METHODS: dict[str, dict[str, Any]] = {
    "full": {},
    "full, nothing recomputed": {"gradient_checkpointing": False},
    "pure bf16": {"pure_bf16": True},
    "LoRA": {"lora_rank": 8},
    "LoRA, no autocast": {"lora_rank": 8, "bf16": False},
    "LoRA and the tables": {"lora_rank": 8, "lora_modules_to_save": "embed_tokens,lm_head"},
    "freeze": {"freeze_trainable_layers": 2},
}
KINDS = ("sft", "dpo", "rm")


def measure(options: Options) -> Iterator[Result]:
    if not installed("llamafactory"):
        raise MissingInputError("llama_factory_memory needs LLaMA-Factory installed.")
    cases = [(kind, regime, method) for kind in KINDS for regime in REGIMES for method in METHODS]
    errors = []
    for kind, regime, method in cases[:: 20 if options.quick else 1]:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            predicted, measured = compare(kind, regime, METHODS[method], Path(folder))
        errors.append(100 * abs(predicted / measured - 1))
        line = f"{measured / MIB:7.1f} MiB {predicted / measured - 1:+7.1%}"
        print(f"{kind:4} {regime:11} {line}  {method}", file=sys.stderr)
    yield Result("llama-factory-memory-mean", (mean(errors),), "% error", 5, False)
    yield Result("llama-factory-memory-worst", (max(errors),), "% error", 10, False)


def compare(kind: str, regime: str, settings: dict[str, Any], folder: Path) -> tuple[float, float]:
    """The predicted and the measured peak, in bytes."""
    hidden, layers, vocabulary, length = REGIMES[regime]
    config = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": vocabulary}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2}
    save_model(Case(kind, "llama", regime, config | {"dtype": "bfloat16"}, {}), folder / "model")
    job = Job(kind, folder / "model", "llama-factory", max_length=length, **settings)
    job = job.replace(actor_micro_batch=2 if kind == "sft" else 1, gradient_accumulation_steps=2)
    hardware = local_hardware("cpu")
    predicted = max(sum(terms.values()) for terms in tensor_stages(job, hardware).values())
    return predicted, _measured_peak_bytes(job, hardware, folder)


def _measured_peak_bytes(job: Job, hardware: Hardware, folder: Path) -> int:
    sys.modules.setdefault("kernels", None)  # Today's needs a newer hub than LLaMA-Factory has.
    import transformers
    from llamafactory.train.tuner import run_exp

    others_bytes, peaks, train = live_bytes(), [], transformers.Trainer.train

    def measured(trainer: Any, **arguments: Any) -> Any:
        held_bytes = live_bytes()
        result, events = recorded(partial(train, trainer, **arguments))
        peaks.append(peak_bytes(held_bytes, events))
        return result

    own = folder / "own.yaml"
    own.write_text(f"stage: {job.kind}\ntemplate: empty\ndisable_tqdm: true\n")
    words = export.arguments(export.config(job, hardware) | trial.config(job, hardware, folder))
    with (
        mock.patch.object(transformers.Trainer, "train", measured),
        mock.patch.object(sys, "argv", ["llamafactory-cli", str(own), *words]),
        # It allows pure_bf16 on a GPU only.
        mock.patch("llamafactory.hparams.parser.is_torch_bf16_gpu_available", return_value=True),
        redirect_stdout(io.StringIO()),
    ):
        run_exp()
    if doubt := trial.doubt(job, folder / "log", folder):
        raise RuntimeError(doubt)
    return max(peaks) - others_bytes
