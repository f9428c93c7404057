"""How one model is split over several GPUs for training, and how its passes save memory."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import RL, TRAINING, choice, flag, names, number, setting, whole

_keyed = partial(setting, jobs=TRAINING, shared=False)
_tuned = partial(_keyed, tunable=True)
_size = whole(1, 2**16)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ParallelSettings:
    train_tp_size: int = _tuned(1, _size, "GPUs that split each layer's matrices in training.")
    tp_sequence_parallel: bool = _tuned(
        False, flag, "Split the residual stream and the norms over those GPUs too."
    )
    train_cp_size: int = _tuned(1, _size, "GPUs that split each sequence (context parallelism).")
    train_ep_size: int = _tuned(1, _size, "GPUs that share out a layer's experts in training.")
    train_etp_size: int | None = _tuned(
        None, _size, "Megatron: GPUs that split each expert. Default: `train_tp_size`."
    )
    train_pp_size: int = _tuned(1, _size, "Megatron: stages of the pipeline.")
    train_vpp_size: int | None = _tuned(
        None, _size, "Megatron: interleaved chunks of layers on each stage. Default: one."
    )
    first_stage_layers: int | None = _tuned(
        None, _size, "Megatron: layers on the pipeline's first stage. Default: an even share."
    )
    last_stage_layers: int | None = _tuned(
        None, _size, "Megatron: layers on the pipeline's last stage. Default: an even share."
    )
    pipeline_counts_embedding: bool = _tuned(
        False, flag, "Megatron: the embedding takes a layer's place on the first stage."
    )
    pipeline_counts_loss: bool = _tuned(
        False, flag, "Megatron: the loss takes a layer's place on the last stage."
    )
    fsdp_replicas: int = _tuned(
        1, _size, "Groups of GPUs that each hold a whole sharded copy of the training state."
    )

    distributed_optimizer: bool = _tuned(
        True, flag, "Megatron: shard the optimizer's state over the GPUs that hold a weight."
    )
    precision_aware_optimizer: bool = _keyed(
        False, flag, "Megatron: keep only what a bf16 weight lacks of its fp32 master copy."
    )
    fp32_gradients: bool = _keyed(True, flag, "Megatron: add up and reduce gradients in fp32.")
    optimizer_cpu_fraction: float = _tuned(
        0.0, number(0, 1), "Megatron: the share of the optimizer that lives and steps on the CPU."
    )
    recompute_modules: tuple[str, ...] | None = _tuned(
        None,
        names,
        "Megatron: what `gradient_checkpointing` recomputes (core_attn, layernorm, mlp, moe, "
        "moe_act, ...). Default: whole layers.",
    )
    recompute_layers: int | None = _tuned(
        None, whole(0), "Megatron: how many layers of a stage's chunk it recomputes. Default: all."
    )
    fp8_training: bool = _keyed(False, flag, "Megatron: multiply in fp8, beside bf16 weights.")
    foreach_optimizer: bool = _keyed(
        True, flag, "torch's AdamW updates all tensors at once, through a temporary of their size."
    )

    token_batching: str = _tuned(
        "none",
        choice("none", "packing", "dynamic"),
        "Fill each pass up to a token budget: with sequences joined into a row, or of like length.",
    )
    logprob_chunk_size: int | None = _tuned(
        None, whole(), "Tokens whose logits become log-probs at once. Default: all of a pass."
    )
    defer_fp32_logits: bool = _tuned(
        False, flag, "Megatron: leave the logits in 16 bits until the loss takes them."
    )
    allows_batch_variance: bool = _keyed(
        False,
        flag,
        "The environment lets training and log-probs differ in micro-batch under any layout.",
        jobs=RL,
    )
    max_positions: int | None = _keyed(
        None, whole(), "The model's context, where the launch overrides it.", jobs=RL
    )
