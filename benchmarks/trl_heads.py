"""The loss head of whichever TRL is installed, against the formula, on the CPU.

Run it once in an environment of each release. The model is all vocabulary, so its tensors' peak is
the head's. It uses only arguments that every release from 0.13 has.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import msgspec

from benchmarks.harness import Options, Result
from benchmarks.trainers import (
    Case,
    peak_bytes,
    predicted_peak_bytes,
    recorded,
    reward_by_position,
    save_model,
    trainer_class,
    training_rows,
)
from vramplan import Job
from vramplan.core.models import catalog
from vramplan.core.shape import Linear
from vramplan.devices import local_hardware

VOCABULARY, WIDTH, ROWS, TOKENS = 3000, 8, 4, 256
PROMPT_TOKENS = 32
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH}


def measure(options: Options) -> Iterator[Result]:
    import trl

    layers = {"num_hidden_layers": 1, "num_attention_heads": 1}
    save_model(Case("sft", "llama", "head", _SIZES | layers, {}), options.scratch)
    can_fill = hasattr(trl, "GRPOConfig") and "generation_kwargs" in str(fields(trl.GRPOConfig))
    errors = []
    for kind in ("sft", "dpo", "grpo")[: 1 if options.quick else 2 + can_fill]:
        job = _job(kind, options.scratch)
        predicted, measured = predicted_peak_bytes(job, local_hardware("cpu")), _measured_bytes(job)
        errors.append(100 * abs(predicted / measured - 1))
        logits = (
            ROWS * VOCABULARY * (job.settings.max_response_length if kind == "grpo" else TOKENS)
        )
        print(
            f"TRL {version('trl')}, transformers {version('transformers')}, {kind}: "
            f"{measured / logits:.1f} bytes a logit, predicted {predicted / logits:.1f}",
            file=sys.stderr,
        )
    yield Result("trl-heads-worst", (max(errors),), "% error", 10, higher_is_better=False)


def _job(kind: str, folder: Path) -> Job:
    """With a shape of its own, which older transformers could not build for vramplan."""
    shape = msgspec.structs.replace(
        catalog()["meta-llama/Llama-2-7b-hf"],
        **_SIZES,
        **dict.fromkeys(("layers", "attention_layers", "attention_heads", "kv_heads"), 1),
        parameters=2 * VOCABULARY * WIDTH + WIDTH**2,
        embedding_parameters=2 * VOCABULARY * WIDTH,
        largest_layer_parameters=WIDTH**2,
        largest_tensor_parameters=VOCABULARY * WIDTH,
        head_dim=WIDTH,
        linears=(Linear("q_proj", WIDTH, WIDTH, 1),),
    )
    job = Job(kind, folder, "trl", shape=shape, dtype="bfloat16", bf16=True)
    job = job.replace(actor_micro_batch=ROWS // (2 if kind == "dpo" else 1))
    if kind != "grpo":
        return job.replace(max_length=TOKENS)
    return job.replace(max_prompt_length=PROMPT_TOKENS, max_response_length=96, rollout_n=2)


def _measured_bytes(job: Job) -> int:
    import datasets
    import transformers
    import trl

    def model() -> transformers.PreTrainedModel:
        return transformers.AutoModelForCausalLM.from_pretrained(job.model).bfloat16()

    config = {"output_dir": job.model, "max_steps": 2, "save_strategy": "no", "report_to": []}
    config |= {"use_cpu": True, "bf16": True, "disable_tqdm": True}
    config["per_device_train_batch_size"] = job.settings.actor_micro_batch
    extras = {"ref_model": model()} if job.kind == "dpo" else {}
    if job.kind == "grpo":
        tokens = job.settings.max_response_length
        config |= {"num_generations": 2, "max_completion_length": tokens, "temperature": 0.9}
        config["generation_kwargs"] = {"min_new_tokens": tokens}
        extras = {"reward_funcs": reward_by_position}
    with redirect_stdout(io.StringIO()):
        trainer = trainer_class(job)(
            model=model(),
            args=getattr(trl, f"{job.kind.upper()}Config")(**config),
            train_dataset=datasets.Dataset.from_list(training_rows(job, 4 * ROWS)),
            processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(
                job.model, model_input_names=["input_ids", "attention_mask"]
            ),
            **extras,
        )
        return peak_bytes(0, recorded(trainer.train)[1])
