"""Settings that several families of jobs share."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import (
    ALL_JOBS,
    BUILTIN,
    OFFLINE,
    RL,
    TRAINING,
    WITH_VLLM,
    choice,
    flag,
    names,
    number,
    setting,
    whole,
)

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_DTYPE_ALIASES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16"}
dtype_name = choice(*DTYPE_BYTES, "auto", also=_DTYPE_ALIASES | {"half": "float16"})
_QUANTIZATION_ALIASES = {"awq": "int4", "gptq": "int4", "4bit": "nf4", "8bit": "int8"}

_PROMPTED = RL | {"generate"}
_WHOLE_SEQUENCES = OFFLINE | {"precompute"}
_tuned = partial(setting, jobs=TRAINING, tunable=True)
_training = partial(setting, jobs=TRAINING)
_fact = partial(setting, describes=True)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class CommonSettings:
    dtype: str = setting(
        "auto",
        dtype_name,
        "Precision in which the model's weights are stored. `auto` is the checkpoint's own; for "
        "the built-in jobs, bf16 on a GPU (fp16 where the card lacks it) and fp32 on a CPU.",
        jobs=ALL_JOBS,
    )
    quantization: str | None = _fact(
        None,
        choice("none", "fp8", "int8", "int4", "nf4", also=_QUANTIZATION_ALIASES),
        "Quantised weights (`nf4` with LoRA is QLoRA). Default: the checkpoint's own.",
        jobs=ALL_JOBS,
    )
    trust_remote_code: bool = _fact(
        False, flag, "Allow code that comes with the model to run.", jobs=ALL_JOBS
    )

    max_prompt_length: int = _fact(512, whole(), "Cap on a prompt, in tokens.", jobs=RL)
    max_response_length: int = setting(
        512, whole(), "Cap on a response, in tokens.", jobs=_PROMPTED
    )
    mean_prompt_length: float | None = _fact(
        None,
        number(0, open_low=True),
        "Real tokens in a prompt, on average. `--data` measures it.",
        jobs=ALL_JOBS,
    )
    longest_prompt_length: int | None = _fact(
        None, whole(), "Real tokens in the longest prompt. `--data` measures it.", jobs=_PROMPTED
    )
    mean_response_length: float | None = _fact(
        None,
        number(0, open_low=True),
        "Real tokens in a response, on average.",
        jobs=_PROMPTED | {"serve"},
    )
    max_length: int = setting(
        1024, whole(2), "Cap on prompt plus answer, in tokens.", jobs=_WHOLE_SEQUENCES
    )
    mean_length: float | None = _fact(
        None,
        number(0, open_low=True),
        "Real tokens in prompt plus answer, on average. `--data` measures it.",
        jobs=_WHOLE_SEQUENCES | {"score"},
    )
    longest_length: int | None = _fact(
        None,
        whole(),
        "Real tokens in the longest prompt plus answer. `--data` measures it.",
        jobs=_WHOLE_SEQUENCES | {"score"},
    )
    assume_lengths: str = _fact(
        "typical",
        choice("typical", "cap"),
        "What stands in for a mean length that is not given: lengths typical of the measured "
        "runs (`predict`), or the cap (`suggest` and `check`).",
        jobs=RL,
    )
    rollout_n: int = setting(5, whole(), "Samples for each prompt.", jobs=_PROMPTED)
    max_num_seqs: int = setting(
        256,
        whole(),
        "Most sequences in flight on one engine or worker.",
        jobs=WITH_VLLM | {"generate"},
        tunable=True,
    )
    max_num_batched_tokens: int = setting(
        8192,
        whole(),
        "Most tokens in one forward pass of an engine.",
        jobs=WITH_VLLM | BUILTIN,
        tunable=True,
    )

    train_batch_size: int = _training(
        1024,
        whole(),
        "The effective batch over all GPUs: prompts for GRPO and PPO, pairs for DPO and RM, "
        "examples for SFT.",
    )
    actor_micro_batch: int = _tuned(
        4, whole(), "Sequences (pairs for DPO and RM) in one training pass on one GPU."
    )
    total_training_steps: int = _training(500, whole(), "Training steps; peaks grow over a run.")
    lora_rank: int = _training(0, whole(0), "LoRA rank; 0 trains every weight.")
    lora_target_modules: tuple[str, ...] | None = _training(
        None, names, "Modules that get an adapter. Default: all linear layers."
    )
    use_kl_reference: bool = setting(
        True, flag, "Whether a reference policy scores every sample.", jobs=RL
    )
    gradient_checkpointing: bool = _tuned(True, flag, "Recompute activations in the backward pass.")
    strategy: str = _tuned(
        "fsdp",
        choice("ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3", "megatron"),
        "How training state is spread over the GPUs.",
    )
    sequence_parallel_size: int = _tuned(1, whole(), "GPUs that share each sequence.")
    parameter_offload: bool = _tuned(False, flag, "Keep idle weights in host RAM.")
    optimizer_offload: bool = _tuned(False, flag, "Keep idle optimizer state in host RAM.")
    activation_offload: bool = _tuned(False, flag, "Keep saved activations in host RAM.")
    dataloader_num_workers: int | None = _tuned(
        None, whole(0), "Data-loader processes. Default: chosen from the CPU cores for each GPU."
    )
