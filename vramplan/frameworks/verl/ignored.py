"""What a config sets that moves memory and is not modelled, and the most that each can add."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from vramplan.core import MIB, CannotJudgeError, Hardware, Job
from vramplan.frameworks.verl import from_keys, history, keys, placement_keys, strangers
from vramplan.frameworks.verl.compose import Composed
from vramplan.frameworks.verl.settings import ACTOR, REF, ROLLOUT
from vramplan.frameworks.verl.sft.actor import as_actor
from vramplan.frameworks.verl.tokens import CRITIC_BUDGET_TOKENS, step_lengths
from vramplan.memory.layers import logits_bytes, plain_layer
from vramplan.memory.lengths import cap_tokens
from vramplan.memory.weights import BF16, FP32

Bound = Callable[[Job, Hardware], float]
"""In MiB, on one GPU."""

_TRAINED_BYTES = BF16 + 4 * FP32  # A weight, its gradient, its master copy and two moments.
# Chosen: several times what an engine's CUDA graphs, or one library's buffers, are known to take.
_BUFFERS_MIB = 4096


def _nothing(job: Job, hardware: Hardware) -> float:
    return 0


def _buffers(job: Job, hardware: Hardware) -> float:
    return _BUFFERS_MIB


def _one_layer(job: Job, hardware: Hardware) -> float:
    """One more layer's weights, or its gradients."""
    settings = job.settings
    split = max(settings.train_tp_size, settings.train_ep_size)
    return job.shape.largest_layer_parameters * FP32 / split / MIB


def _gathered_model(job: Job, hardware: Hardware) -> float:
    return job.shape.parameters * BF16 / MIB


def _two_buckets(job: Job, hardware: Hardware) -> float:
    return 2 * float(job.settings.update_weights_bucket_mib)


def _logits_mib(job: Job, tokens: float, *copies: float) -> float:
    return logits_bytes(job.shape, tokens, *copies) / job.settings.train_tp_size / MIB


def _pass_tokens(job: Job, hardware: Hardware) -> float:
    lengths = step_lengths(as_actor(job) if job.kind == "sft" else job, hardware.gpu_count)
    return max(lengths.update_tokens, lengths.log_prob_tokens)


def _softmax_of_logits(job: Job, hardware: Hardware) -> float:
    """The probabilities, and their product with the logits or with themselves."""
    return _logits_mib(job, _pass_tokens(job, hardware), BF16, BF16)


def _teachers_top_k(job: Job, hardware: Hardware) -> float:
    """The student's log-softmax, the gradients on both sides of it, and one working copy."""
    return _logits_mib(job, step_lengths(job, hardware.gpu_count).update_tokens, *[FP32] * 4)


def _draft_layer(job: Job, hardware: Hardware) -> float:
    """Multi-token prediction trains one more layer, and passes the head once more."""
    layer_mib = _one_layer(job, hardware) * _TRAINED_BYTES / FP32
    return layer_mib + _logits_mib(job, _pass_tokens(job, hardware), BF16, FP32, FP32)


def _reference_pass(budget: int, job: Job, hardware: Hardware) -> float:
    extra = max(0, budget - step_lengths(job, hardware.gpu_count).reference_tokens)
    activations = extra * plain_layer(job.shape, BF16).inference_peak / MIB
    return activations + _logits_mib(job, extra, BF16, BF16)


def _critic_pass(budget: int, job: Job, hardware: Hardware) -> float:
    """The activations of the tokens that a pass of `budget` has beyond those counted."""
    lengths, layer = step_lengths(job, hardware.gpu_count), plain_layer(job.shape, BF16)
    longest = lengths.longest_prompt_tokens + lengths.longest_response_tokens
    extra = max(0, min(budget, lengths.mini_batch_sequences * longest) - lengths.critic_tokens)
    is_kept = job.settings.critic_gradient_checkpointing is False
    saved = layer.saved if is_kept else job.shape.hidden_size * BF16
    return extra * (job.shape.layers * saved + layer.backward_peak) / MIB


def _critic_rows(split: int, job: Job, hardware: Hardware) -> float:
    """A micro-batch of rows at their cap, each split over that many GPUs."""
    rows = job.settings.critic_micro_batch or job.settings.actor_micro_batch
    return _critic_pass(rows * cap_tokens(job) // split, job, hardware)


def _padded_critic(job: Job, hardware: Hardware) -> float:
    """Under a budget, rows that are padded can take far more than their tokens."""
    return math.inf if job.settings.use_dynamic_bsz else _critic_rows(1, job, hardware)


_BOUNDS: dict[str, Bound] = {
    # These only save, or take the same room.
    r"(use_liger|tiled_mlp\.enabled|entropy_checkpointing)=": _nothing,
    r"(use_megatron_fsdp|exp_avg\w*_dtype)=": _nothing,
    r"(lora_adapter_path|exclude_modules|enable_chunked_prefill|ppo_mini_batch_size)=": _nothing,
    r"(\w*dtype=(b?f|fp|b?float)16|optimizer=(adamw?(8bit|4bit|fp8)?|_adamw|sgd))$": _nothing,
    r"(\w*(dropout|pdrop)=0(\.0*)?|attn_implementation=flash\w*|freeze_moe_router=\w+)$": _nothing,
    r"(\w+_fusion|persist_layer_norm|deallocate_pipeline_outputs|moe_grouped_gemm)=true": _nothing,
    r"(\w+_loss_coeff|moe_router_(?!topk)\w+|overlap_cpu_optimizer_d2h_h2d)=": _nothing,
    r"(attention_backend=(flash|fused|auto)|moe_\w+=(false|alltoall))$": _nothing,
    # An engine's, which work on the host or inside its budget.
    r"(swap_space|\w*mm_(pre)?processor_\w+|limit_mm_\w+(\.\w+)?)=": _nothing,
    r"(\w*tool_c\w+|\w+_parser)=": _nothing,
    r"(disable_\w+|max_running_requests|\w+_cpu_backup|\w+_scheduler_strategy|seed)=": _nothing,
    r"(enable_memory_saver=true|use_arbitrary_attention_mask=false)": _nothing,
    r"critic\.model\.lora_rank=": _nothing,
    r"(cuda_?graph_\w+|sglang\.attention_backend|rollout\.(data|expert)_parallel_size)=": _buffers,
    r"(rollout|inference)\.enforce_eager=": _buffers,
    r"(moe_enable_deepep|moe_token_dispatcher_type=flex)": _buffers,
    r"(forward_prefetch|\w+_fusion|moe_shared_expert_overlap)=": _one_layer,
    r"reshard_after_forward=": _gathered_model,
    r"checkpoint_engine\.backend=": _two_buckets,
    r"(calculate_entropy|calculate_sum_pi_squared)=": _softmax_of_logits,
    r"distillation_loss\.loss_mode=": _teachers_top_k,
    r"mtp\.enable=": _draft_layer,
    r"critic\.model\.use_remove_padding=": _padded_critic,
}
"""By a pattern for the last parts of `key=value`, in lower case. The first that matches holds."""

_SIZES_SOMETHING = re.compile(
    r"length|_len$|turns|_tokens$|micro_batch|offload|parallel|dtype|lora|quant|memory|precision"
)
_BESIDE_TRAINING = re.compile(r"reward_kwargs|overlong|reward_manager|(?:^|[._])(?:val|eval|test)_")
_PLACES_GPUS = re.compile(r"\.(?:n_gpus_per_node|nnodes|n_gpus)$")


def refuse_other_jobs(composed: Composed, modelled: Collection[str]) -> None:
    """Raises where the config is of a job that the memory model does not describe."""
    for key, (accepted, what) in keys.REQUIRED_VALUES.items():
        value = composed.values.get(key)
        if value is not None and value not in accepted:
            own = composed.spelt(key)
            raise CannotJudgeError(f"The script sets {own}={value}, and {what} are not modelled.")
    has_pool = composed.get(f"{ROLLOUT}.nnodes") or f"{ROLLOUT}.nnodes" in composed.doubts
    if composed.get(hybrid := placement_keys.HYBRID) is False and not has_pool:
        raise CannotJudgeError(f"The script sets {hybrid}=False, and names no GPUs for rollouts.")
    for key in strangers.unknown_keys(composed):
        if _PLACES_GPUS.search(key) and key not in modelled and composed.get(key) != 0:
            raise CannotJudgeError(f"The script shares out GPUs by {key}, which is not modelled.")


def unmodelled(composed: Composed, kind: str, modelled: Collection[str]) -> dict[str, Bound | None]:
    """Each `key=value` in the script's spelling, and its bound if it has one."""
    found: dict[str, Bound | None] = {}
    for key in _departures(composed, kind):
        if key not in modelled and not from_keys.idles(composed, key):
            value = "?" if key in composed.doubts else composed.get(key)
            found[f"{composed.spelt(key)}={value}"] = _bound(f"{key}={value}")
    for key, value in from_keys.departures(kind, composed).items():
        found[f"{composed.spelt(key)}={value}"] = _bound(f"{key}={value}")
    for key, size, bound in _other_passes(composed, kind):
        if key not in modelled:
            is_count = type(size) is int and size > 0
            found[f"{composed.spelt(key)}={size}"] = partial(bound, size) if is_count else None
    return found


def _bound(entry: str) -> Bound | None:
    text = entry.lower().replace("-", "_")
    return next((b for sign, b in _BOUNDS.items() if re.search(rf"(?:^|\.){sign}", text)), None)


def _departures(composed: Composed, kind: str) -> Iterator[str]:
    """The keys that are not at the value which the prediction assumes."""
    assumed = _assumed(composed, kind)
    engines = f"{ROLLOUT}.engine_kwargs"
    others = (REF, f"{ROLLOUT}.checkpoint_engine", "reward", "distillation")
    idle = others if kind == "ppo" else (*others, "critic")
    unknown = strangers.unknown_keys(composed)
    passed_over = {*composed.spellings.values(), *composed.absorbed}
    for key, value in composed.values.items():
        is_other_engine = key.startswith(engines) and f".{composed.get(keys.ENGINE)}" not in key
        if key in passed_over or is_other_engine:
            continue
        if key in assumed:
            moves = value != assumed[key] or key in composed.doubts
        elif strangers.OPEN_GROUPS.search(key):
            usual = None if key in composed.start.own else composed.base.get(key)
            moves = not key.startswith(idle) and (value != usual or key in composed.doubts)
        else:
            is_sized = key in unknown and _SIZES_SOMETHING.search(key.rpartition(".")[2])
            is_set = value or key in composed.doubts
            moves = bool(is_sized and is_set) and not _BESIDE_TRAINING.search(key)
        if moves:
            yield key


def _assumed(composed: Composed, kind: str) -> dict[str, Any]:
    assumed = dict(keys.UNMODELLED)
    is_dynamic = composed.get(f"{ACTOR}.use_dynamic_bsz")
    if composed.is_before(history.ENGINE_WORKERS):  # Later releases refuse another value.
        assumed[f"{ROLLOUT}.log_prob_use_dynamic_bsz"] = is_dynamic
    if composed.has_reference:
        assumed[f"{REF}.log_prob_use_dynamic_bsz"] = is_dynamic
    if kind == "ppo":
        assumed |= keys.UNMODELLED_CRITIC | {"critic.use_dynamic_bsz": is_dynamic}
        assumed["critic.ppo_mini_batch_size"] = composed.get(f"{ACTOR}.ppo_mini_batch_size")
    return assumed


def _other_passes(composed: Composed, kind: str) -> Iterator[tuple[str, Any, Callable[..., float]]]:
    """What sizes a pass of the reference or the critic otherwise than it is counted."""
    is_dynamic = composed.get(f"{ACTOR}.use_dynamic_bsz")
    key = f"{REF}.log_prob_max_token_len_per_gpu"
    counted = composed.get(f"{ROLLOUT}.log_prob_max_token_len_per_gpu")
    if is_dynamic and composed.has_reference and composed.get(key) != counted:
        yield key, composed.get(key) or "?", _reference_pass
    if kind != "ppo":
        return
    if not composed.is_before(history.ENGINE_WORKERS):
        if keys.CRITIC_TOKENS not in composed.values:
            yield keys.CRITIC_TOKENS, CRITIC_BUDGET_TOKENS, _critic_pass
    elif composed.get("critic.use_dynamic_bsz"):
        key = "critic.ppo_max_token_len_per_gpu"
        yield key, composed.get(key) or "?", _critic_pass
    else:
        split = composed.get(key := "critic.fsdp.ulysses_sequence_parallel_size") or 1
        if split != composed.get(f"{ACTOR}.ulysses_sequence_parallel_size"):
            yield key, split, _critic_rows
