"""TRL's real trainers on a random model, and the bytes that their tensors hold."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.frameworks.trainer.batch import step_examples
from vramplan.frameworks.trl.memory import tensor_stages

COMPLETION_TOKENS = 12
_TRAINERS = {"dpo": "DPO", "sft": "SFT", "rm": "Reward", "grpo": "GRPO"}


@dataclass(frozen=True)
class Case:
    kind: str
    architecture: str
    regime: str
    config: dict[str, Any]
    settings: dict[str, Any]


def predicted_peak_bytes(job: Job, hardware: Hardware) -> float:
    return max(sum(terms.values()) for terms in tensor_stages(job, hardware).values())


def save_model(case: Case, folder: Path) -> None:
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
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


def training_rows(job: Job, count: int) -> list[dict[str, str]]:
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


def trainer_class(job: Job) -> type:
    import trl

    return getattr(trl, f"{_TRAINERS[job.kind]}Trainer")


def trainer_arguments(job: Job, hardware: Hardware, flags: Sequence[str]) -> dict[str, Any]:
    """What TRL's script would pass to the trainer for these flags, to run two steps."""
    import datasets
    import huggingface_hub
    import transformers
    import trl

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer built.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    flags = [
        *flags,
        *("--output_dir", f"{job.model}/output", "--max_steps", "2", "--save_strategy", "no"),
        *("--train_sampling_strategy", "sequential"),
    ]
    parser = trl.TrlParser((getattr(trl, f"{_TRAINERS[job.kind]}Config"), trl.ModelConfig))
    config, model = parser.parse_args_and_config(flags)
    config.model_init_kwargs = {
        "dtype": model.dtype,
        "attn_implementation": model.attn_implementation,
    }
    arguments = {
        "model": job.model,
        "args": config,
        "train_dataset": datasets.Dataset.from_list(
            training_rows(job, 4 * step_examples(job, hardware))
        ),
        "processing_class": transformers.PreTrainedTokenizerFast.from_pretrained(job.model),
        "peft_config": trl.get_peft_config(model),
        "quantization_config": trl.get_quantization_config(model),
    }
    if job.kind == "grpo":
        config.generation_kwargs = {"min_new_tokens": COMPLETION_TOKENS}
        arguments["reward_funcs"] = reward_by_position
    return arguments


def reward_by_position(completions: list[str], **_: Any) -> list[float]:
    return [float(position) for position in range(len(completions))]


def live_bytes() -> int:
    """Of every tensor that Python can reach. A sharded tensor only wraps its local one."""
    import torch
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    plain = (each for each in tensors if not (each.is_meta or is_traceable_wrapper_subclass(each)))
    storages = (tensor.untyped_storage() for tensor in plain)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def recorded(function: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """Its result, and the profiler's events of this thread in order."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        result = function()
    events = profiled.profiler.kineto_results.events()
    return result, sorted(events, key=lambda event: event.start_ns())


def peak_bytes(held_bytes: int, events: Iterable[Any]) -> int:
    """The most that tensors held through these events, given what they held before."""
    peak = held_bytes
    for event in events:
        if event.name() == "[memory]":
            held_bytes += event.nbytes()
            peak = max(peak, held_bytes)
    return peak
