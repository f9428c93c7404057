"""Keys that verl has renamed, or that say the same as another, by today's names."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.frameworks.verl.settings import ACTOR, MODEL, REF, ROLLOUT, VLLM_ARGUMENTS
from vramplan.frameworks.verl.tokens import step_lengths

_RECOMPUTE = "megatron.override_transformer_config.recompute"
_CHECKPOINT = "gradient_checkpointing_kwargs.activations_checkpoint"
_ENGINE_ARGUMENTS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("gpu_memory_utilization", "enforce_eager"),
)
_RL = {
    "critic.model.fsdp_config.": "critic.fsdp.",
    "critic.ulysses_sequence_parallel_size": "critic.fsdp.ulysses_sequence_parallel_size",
    f"{REF}.param_offload": f"{REF}.megatron.param_offload",
    f"{MODEL}.{_CHECKPOINT}_": f"{ACTOR}.{_RECOMPUTE}_",
    f"critic.model.{_CHECKPOINT}_": f"critic.{_RECOMPUTE}_",
    f"{ROLLOUT}.update_weights_bucket_megabytes": (
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"
    ),
    "reward_model.model.path": "reward.reward_model.model_path",
    **{
        f"reward_model.{name}": f"reward.reward_model.{name}"
        for name in ("enable", "enable_resource_pool", "n_gpus_per_node", "nnodes", "rollout.")
    },
    # The asynchronous trainers copy these.
    "rollout.nnodes": f"{ROLLOUT}.nnodes",
    "rollout.n_gpus_per_node": f"{ROLLOUT}.n_gpus_per_node",
    # These follow the other key, and win where they are set.
    f"{ROLLOUT}.response_length": "data.max_response_length",
    **{f"{VLLM_ARGUMENTS}.{name}": f"{ROLLOUT}.{name}" for name in _ENGINE_ARGUMENTS},
    **{f"{VLLM_ARGUMENTS}.{n.replace('_', '-')}": f"{ROLLOUT}.{n}" for n in _ENGINE_ARGUMENTS},
}
_OLD_SFT = {
    "model.partial_pretrain": "model.path",
    "model.strategy": "engine.strategy",
    "model.fsdp_config.model_dtype": "engine.model_dtype",
    "model.fsdp_config.wrap_policy.": "engine.wrap_policy.",
    "ulysses_sequence_parallel_size": "engine.ulysses_sequence_parallel_size",
    "use_remove_padding": "model.use_remove_padding",
}
OLD_SFT_KEYS = {new: old for old, new in _OLD_SFT.items()}
_RENAMED = {"rl": _RL, "rl_megatron": _RL, "old_sft": _OLD_SFT}
"""By tree. What ends in `.` or `_` is the start of several keys."""

OVER_ALL_GPUS = {
    f"{ACTOR}.ppo_micro_batch_size": "actor_micro_batch",
    f"{ROLLOUT}.log_prob_micro_batch_size": "rollout_logprob_micro_batch",
    f"{REF}.log_prob_micro_batch_size": "ref_logprob_micro_batch",
    "critic.ppo_micro_batch_size": "critic_micro_batch",
}
"""Micro-batches that count over all GPUs, and the setting of each one's `_per_gpu` key."""


def old_spellings(tree: str, values: Mapping[str, Any], stated: Collection[str]) -> dict[str, str]:
    """By today's key, the one that decides it in this config."""
    return {
        new: old
        for old, new in _pairs(tree, values)
        if new not in values or (old in stated and values[old] is not None)
    }


def _pairs(tree: str, keys: Collection[str]) -> Iterator[tuple[str, str]]:
    for old, new in _RENAMED.get(tree, {}).items():
        if old.endswith((".", "_")):
            yield from ((key, new + key[len(old) :]) for key in keys if key.startswith(old))
        elif old in keys:
            yield old, new


def data_parallel_ranks(job: Job, hardware: Hardware) -> int:
    """What a micro-batch over all GPUs is divided by."""
    return int(step_lengths(job, hardware.gpu_count).ranks)
