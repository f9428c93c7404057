"""Settings of TRL's and NeMo RL's trainers."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import (
    OFFLINE,
    TRAINING,
    choice,
    flag,
    names,
    number,
    setting,
    whole,
)

_both = partial(setting, jobs=TRAINING, frameworks={"trl", "nemo-rl"})
_trl = partial(setting, jobs=TRAINING, frameworks={"trl"})
_trl_dpo = partial(setting, jobs={"dpo"}, frameworks={"trl"})
_trl_grpo = partial(setting, jobs={"grpo"}, frameworks={"trl"})
_nemo = partial(setting, jobs={"sft", "grpo"}, frameworks={"nemo-rl"})

OPTIMIZERS = {
    "adamw_torch_fused": (2, None),
    "adamw_torch": (2, None),
    "paged_adamw_32bit": (2, 4),
    "adamw_bnb_8bit": (2, 1),
    "adamw_8bit": (2, 1),
    "adamw_torch_8bit": (2, 1),
    "paged_adamw_8bit": (2, 1),
    "lion_32bit": (1, 4),
    "lion_8bit": (1, 1),
    "rmsprop": (1, None),
    "adagrad": (1, None),
    "adafactor": (0, None),
    "sgd": (0, None),
}
"""Tensors of state for each weight, and their bytes an element (None: the weight's own)."""

ATTENTION_KERNELS = (
    "sdpa",
    "eager",
    "flash_attention_2",
    "flash_attention_3",
    "flex_attention",
    "kernels-community/flash-attn2",
    "kernels-community/flash-attn3",
    "kernels-community/vllm-flash-attn3",
)


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    gradient_accumulation_steps: int | None = _trl(
        None,
        whole(),
        "Passes for each optimizer step. Default: what keeps `train_batch_size`.",
        tunable=True,
    )
    per_device_eval_batch_size: int | None = _trl(
        None, whole(), "Examples in one evaluation pass. Default: no evaluation.", jobs=OFFLINE
    )
    configured_sharding: tuple[str, ...] | None = _trl(
        None,
        names,
        "The strategy and offloads that your own FSDP or DeepSpeed config sets up; `check` fills "
        "it in. While the plan asks for just those, no override replaces that config.",
    )
    sync_each_batch: bool = _trl(
        True,
        flag,
        "With FSDP, reduce gradients after every pass; otherwise each GPU holds them whole.",
        tunable=True,
    )
    bf16: bool | None = _both(
        None, flag, "Compute in bf16. Default: yes, unless `fp16` is set or the card lacks it."
    )
    fp16: bool | None = _both(None, flag, "Compute in fp16. Default: where the card lacks bf16.")
    optim: str = _trl("adamw_torch_fused", choice(*OPTIMIZERS), "The optimizer.")
    attn_implementation: str = _trl("sdpa", choice(*ATTENTION_KERNELS), "The attention kernel.")
    use_peft: bool | None = _trl(
        None, flag, "Train an adapter, of rank 16 if none is given. Default: if `lora_rank` is set."
    )
    lora_dropout: float = _both(0.05, number(0, 1), "Dropout on the adapters' inputs.")
    load_in_4bit: bool = _trl(False, flag, "The same as `quantization=nf4`.")
    load_in_8bit: bool = _trl(False, flag, "The same as `quantization=int8`.")

    precompute_ref_log_probs: bool = _trl_dpo(
        False, flag, "Score the pairs with the reference once, before training.", tunable=True
    )
    precompute_ref_batch_size: int | None = _trl_dpo(
        None,
        whole(),
        "Pairs in one pass of that scoring, for train and eval. Default: `actor_micro_batch`.",
        tunable=True,
    )
    ref_logps_given: bool = _trl_dpo(
        False, flag, "The data holds the reference's log-probs: a folder from `run precompute`."
    )

    completions_per_step: int | None = _both(
        None,
        whole(),
        "Completions for each optimizer step, over all GPUs. Default: all that are generated "
        "together, `train_batch_size` x `rollout_n`.",
        jobs={"grpo"},
    )
    generation_batch_size: int | None = _trl_grpo(
        None, whole(), "Completions generated together: `train_batch_size` x `rollout_n`."
    )
    steps_per_generation: int | None = _trl_grpo(
        None, whole(), "Another way to give `generation_batch_size`: in micro-batches."
    )
    beta: float | None = _trl_grpo(
        None, number(0), "Weight of the KL term; above 0 it implies `use_kl_reference`."
    )
    use_vllm: bool = _trl_grpo(False, flag, "Generate with vLLM instead of transformers.")
    vllm_mode: str = _trl_grpo(
        "colocate", choice("colocate", "server"), "Whether vLLM shares the trainer's GPUs."
    )

    train_mb_tokens: int | None = _nemo(
        None,
        whole(),
        "Token budget of a packed training pass. Default: sequence length x `actor_micro_batch`.",
    )
    logprob_mb_tokens: int | None = _nemo(
        None,
        whole(),
        "Token budget of a packed log-prob pass. Default: sequence length x its micro-batch.",
        jobs={"grpo"},
    )
