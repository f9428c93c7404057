"""The trainer formula against the tensor memory of TRL's real trainers, on the CPU.

Each case trains a random model for two steps while torch's profiler records every allocation.
The formula has no fitted coefficient, but its terms were found by studying the cases of
DEVELOPMENT_SEED, so the score comes from another seed.
"""

import gc
import io
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.harness import Options, Result
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.units import MIB
from vramplan.devices import local_hardware
from vramplan.frameworks.trainer.batch import step_examples
from vramplan.frameworks.trl.memory import tensor_stages
from vramplan.launch.command import command_of

DEVELOPMENT_SEED = 0
SCORED_SEED = 20
CASES = 48
ARCHITECTURES = ("llama", "qwen3", "phi3", "gemma2")
KINDS = ("dpo", "sft", "rm", "grpo")
COMPLETION_TOKENS = 12

# Hidden sizes, layers, vocabularies and row lengths at which each part of the formula is large.
REGIMES = {
    "activations": ((96, 128), (8, 10, 12), (256, 512), (128, 192, 256)),
    "weights": ((384, 512), (3, 4, 5), (2000, 8000), (16, 24)),
    "head": ((64, 128), (2, 3), (12000, 24000, 40000), (32, 48, 64)),
}


@dataclass(frozen=True)
class Case:
    kind: str
    architecture: str
    regime: str
    config: dict[str, Any]
    settings: dict[str, Any]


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
    _save_model(case, folder)
    job = Job(case.kind, folder, "trl", **case.settings)
    hardware = local_hardware("cpu")
    predicted = max(sum(terms.values()) for terms in tensor_stages(job, hardware).values())
    return predicted, _measured_peak_bytes(job, hardware)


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


def _save_model(case: Case, folder: Path) -> None:
    import tokenizers
    import transformers

    config = transformers.AutoConfig.for_model(
        case.architecture, pad_token_id=0, eos_token_id=1, bos_token_id=None, **case.config
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = {word: index for index, word in enumerate(["<pad>", "<eos>", "a", "b", "c"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="c"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
    ).save_pretrained(folder)


def _rows(job: Job, count: int) -> list[dict[str, str]]:
    """A word is a token. Rows differ a little in length, so that batches need a padding mask."""
    length = job.settings.max_length
    if job.kind == "grpo":
        return [{"prompt": "a " * (job.settings.max_prompt_length - i % 2)} for i in range(count)]
    if job.kind == "sft":
        return [{"text": "a " * (length - 1 - i % 2)} for i in range(count)]
    answer = length - length // 2 - 1
    pair = {
        "prompt": "a " * (length // 2),
        "chosen": "b " * answer,
        "rejected": "c " * (answer - 1),
    }
    return [pair] * count


def _measured_peak_bytes(job: Job, hardware: Hardware) -> int:
    """The trainer gets the very arguments that vramplan writes."""
    import datasets
    import transformers
    import trl

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    name = {"dpo": "DPO", "sft": "SFT", "rm": "Reward", "grpo": "GRPO"}[job.kind]
    arguments = [
        *command_of(job).overrides(job, hardware),
        *("--output_dir", f"{job.model}/output", "--max_steps", "2", "--save_strategy", "no"),
        *("--train_sampling_strategy", "sequential"),
    ]
    parser = trl.TrlParser((getattr(trl, f"{name}Config"), trl.ModelConfig))
    config, model = parser.parse_args_and_config(arguments)
    config.model_init_kwargs = {
        "dtype": model.dtype,
        "attn_implementation": model.attn_implementation,
    }
    extras = {}
    if job.kind == "grpo":
        config.generation_kwargs = {"min_new_tokens": COMPLETION_TOKENS}
        extras["reward_funcs"] = _reward_by_position

    others_bytes, peaks = _live_bytes(), []

    class Measured(getattr(trl, f"{name}Trainer")):
        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            return _recording(peaks, super()._precompute_ref_logps, *arguments)

    with redirect_stdout(io.StringIO()):
        trainer = Measured(
            model=job.model,
            args=config,
            train_dataset=datasets.Dataset.from_list(_rows(job, 4 * step_examples(job, hardware))),
            processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(job.model),
            peft_config=trl.get_peft_config(model),
            **extras,
        )
        _recording(peaks, trainer.train)
    return max(peaks) - others_bytes


def _reward_by_position(completions: list[str], **_: Any) -> list[float]:
    return [float(position) for position in range(len(completions))]


def _live_bytes() -> int:
    import torch

    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _recording(peaks: list[int], function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it, and append the most bytes that tensors held meanwhile."""
    from torch.profiler import ProfilerActivity, profile

    held = peak = _live_bytes()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        result = function(*arguments)
    events = recorded.profiler.kineto_results.events()
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    peaks.append(peak)
    return result
