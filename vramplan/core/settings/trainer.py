"""Settings of the trainers of TRL, NeMo RL and LLaMA-Factory."""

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
    text,
    version,
    whole,
)

_keyed = partial(setting, jobs=TRAINING, shared=False)
_dpo = partial(_keyed, jobs={"dpo"})
_grpo = partial(_keyed, jobs={"grpo"})
_packed = partial(_keyed, jobs={"sft", "grpo"})
_version = partial(_keyed, None, version, describes=True)

OPTIMIZERS = {
    "adamw_torch_fused": (2, None),
    "adamw_torch": (2, None),
    "paged_adamw_32bit": (2, 4),
    "adamw_bnb_8bit": (2, 1),
    "adamw_8bit": (2, 1),
    "adamw_torch_8bit": (2, 1),
    "paged_adamw_8bit": (2, 1),
    "paged_lion_32bit": (1, 4),
    "paged_lion_8bit": (1, 1),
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


@dataclass(frozen=True, init=False, repr=False, eq=False)
class TrainerSettings:
    trl_version: str | None = _version("TRL's version. Default: the installed one, else 1.20.0.")
    transformers_version: str | None = _version(
        "transformers' version. Default: the installed one, else 5.27.0."
    )
    nemo_rl_version: str | None = _version("NeMo RL's. Default: the installed one, else 0.7.0.")
    llamafactory_version: str | None = _version(
        "LLaMA-Factory's. Default: the installed one, else 0.9.5."
    )
    torch_version: str | None = _version("torch's. Default: the installed one, else 2.13.0.")
    peft_version: str | None = _version("PEFT's. Default: the installed one, else 0.22.0.")
    accelerate_version: str | None = _version(
        "accelerate's. Default: the installed one, else 1.16.0."
    )

    gradient_accumulation_steps: int | None = _keyed(
        None,
        whole(),
        "Passes for each optimizer step. Default: what keeps `train_batch_size`.",
        tunable=True,
    )
    per_device_eval_batch_size: int | None = _keyed(
        None, whole(), "Examples in one evaluation pass. Default: no evaluation.", jobs=OFFLINE
    )
    configured_sharding: tuple[str, ...] | None = _keyed(
        None,
        names,
        "The strategy and offloads that your own FSDP or DeepSpeed config sets up; `check` fills "
        "it in. While the plan asks for just those, no override replaces that config.",
        describes=True,
    )
    sync_each_batch: bool = _keyed(
        True,
        flag,
        "With FSDP, reduce gradients after every pass; otherwise each GPU holds them whole.",
        tunable=True,
    )
    bf16: bool | None = _keyed(
        None, flag, "Compute in bf16. Default: yes, unless `fp16` is set or the card lacks it."
    )
    fp16: bool | None = _keyed(None, flag, "Compute in fp16. Default: where the card lacks bf16.")
    pure_bf16: bool = _keyed(False, flag, "Train the weights in bf16, without a copy in fp32.")
    optim: str = _keyed(
        "adamw_torch_fused",
        choice(*OPTIMIZERS),
        "The optimizer. Before torch 2.8 or transformers 4.54, the default is `adamw_torch`.",
    )
    attn_implementation: str = _keyed("sdpa", choice(*ATTENTION_KERNELS), "The attention kernel.")
    use_peft: bool | None = _keyed(
        None, flag, "Train an adapter, of rank 16 if none is given. Default: if `lora_rank` is set."
    )
    lora_dropout: float = _keyed(0.05, number(0, 1), "Dropout on the adapters' inputs.")
    lora_modules_to_save: tuple[str, ...] | None = _keyed(
        None, names, "Modules trained whole beside the adapter: `embed_tokens`, `lm_head`."
    )
    freeze_trainable_layers: int | None = _keyed(
        None, whole(-1024, 1024), "Train only the last so many layers; if negative, the first."
    )
    load_in_4bit: bool = _keyed(False, flag, "The same as `quantization=nf4`.")
    load_in_8bit: bool = _keyed(False, flag, "The same as `quantization=int8`.")
    double_quant: bool = _keyed(False, flag, "Quantise the scales of `nf4` weights too.")
    use_liger_kernel: bool = _keyed(False, flag, "Run the layers with Liger's kernels.")
    loss_head: str | None = _keyed(
        None,
        choice("full_logits", "chunked_ce_logits_kept", "fused_linear"),
        "How your trainer makes its loss: from all logits in fp32, from kept logits a chunk at a "
        "time, or without ever holding them. Default: as its version does.",
        describes=True,
    )
    packing: bool = _keyed(
        False, flag, "Join examples into rows of `max_length`, without padding.", jobs={"sft"}
    )
    pad_to_multiple_of: int | None = _keyed(
        None, whole(), "Pad the rows of a pass to a multiple of so many tokens.", jobs=OFFLINE
    )
    v1_trainer: bool = _keyed(
        False, flag, "LLaMA-Factory's second trainer, which `USE_V1=1` starts.", jobs={"sft", "dpo"}
    )
    v1_init: str = _keyed(
        "init_on_default",
        choice("init_on_default", "init_on_rank0", "init_on_meta"),
        "Where that trainer builds the model to shard it. By default, whole on every GPU.",
        jobs={"sft", "dpo"},
    )

    pref_loss: str = _dpo(
        "sigmoid",
        choice("sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo"),
        "The preference loss. `orpo` and `simpo` consult no reference.",
    )
    ref_model: str | None = _dpo(
        None, text, "A reference that is a model of its own, counted at the policy's size."
    )
    precompute_ref_log_probs: bool = _dpo(
        False, flag, "Score the pairs with the reference once, before training.", tunable=True
    )
    precompute_ref_batch_size: int | None = _dpo(
        None,
        whole(),
        "Pairs in one pass of that scoring, for train and eval. Default: `actor_micro_batch`.",
        tunable=True,
    )
    ref_logps_given: bool = _dpo(
        False,
        flag,
        "The data holds the reference's log-probs: a folder from `run precompute`.",
        describes=True,
    )

    completions_per_step: int | None = _keyed(
        None,
        whole(),
        "Completions for each optimizer step, over all GPUs. Default: all that are generated "
        "together, `train_batch_size` x `rollout_n`.",
        jobs={"grpo", "ppo"},
    )
    generation_batch_size: int | None = _grpo(
        None, whole(), "Completions generated together: `train_batch_size` x `rollout_n`."
    )
    steps_per_generation: int | None = _grpo(
        None, whole(), "Another way to give `generation_batch_size`: in micro-batches."
    )
    num_iterations: int | None = _grpo(None, whole(), "Uses of each generated batch. Default: 1.")
    beta: float | None = _grpo(
        None, number(0), "Weight of the KL term; above 0 it implies `use_kl_reference`."
    )
    use_vllm: bool = _grpo(False, flag, "Generate with vLLM instead of transformers.")
    vllm_mode: str = _grpo(
        "colocate", choice("colocate", "server"), "Whether vLLM shares the trainer's GPUs."
    )

    train_mb_tokens: int | None = _packed(
        None,
        whole(),
        "Token budget of a packed training pass. Default: sequence length x `actor_micro_batch`.",
    )
    logprob_mb_tokens: int | None = _packed(
        None,
        whole(),
        "Token budget of a packed log-prob pass. Default: sequence length x its micro-batch.",
        jobs={"grpo"},
    )
