"""For each kind of failure: why it happens, and which settings to move in which direction."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from vramplan.core import spelling
from vramplan.core.framework import framework_named

UTILIZATION = "vllm_gpu_memory_utilization"
# What the other processes hold varies a little from one launch to the next.
_HEADROOM_GIB = 1.0
# The log does not give the card. This is what vLLM's usual utilization leaves of one of 80 GB.
_MOST_SPARE_GIB = 8.0


@dataclass(frozen=True)
class Change:
    setting: str
    direction: str
    """`lower`, `raise`, `on` or `off`."""
    key: str
    """The setting as the framework of the log spells it."""
    detail: str = ""


CAUSES = {
    "startup_refusal": "vLLM refused to start: it wants its whole share of the GPU, and less than "
    "that was free. A trainer in the same job, or another process, holds the rest.",
    "empty_kv_pool": "The engine's share of the GPU is used up by weights and activations, and "
    "nothing is left for the KV cache.",
    "too_few_state_blocks": "A hybrid model needs a block of state for each sequence, and vLLM's "
    "pool holds fewer than max_num_seqs.",
    "weights_do_not_fit": "Even quantised, the weights do not fit the GPUs' free memory, so "
    "transformers put some on the CPU, which bitsandbytes refuses.",
    "context_too_long": "vLLM's KV cache is too small for one request of the longest length.",
    "warmup_oom": "vLLM ran out of GPU memory while it tried its widest batch at start-up.",
    "wakeup_oom": "The engine could not take its memory back on waking: the trainer holds some.",
    "device_oom": "The GPU ran out of memory.",
    "host_oom": "The host ran out of RAM, not the GPU, and a process was killed for it.",
    "host_allocation": "An allocation in host RAM failed; this is not GPU memory.",
    "killed": "A process was killed with SIGKILL. That is most often the host's out-of-memory "
    "killer, but this log does not prove it: see `dmesg` or the scheduler's record of the job.",
    "length_above_model": "This is not about memory: max_model_len is above the model's context.",
    "neighbour": "This is not a lack of memory: another process on the GPU changed its usage "
    "while vLLM was measuring. Start them one after the other, or on separate GPUs.",
    "shared_memory": "This is not about GPU memory: /dev/shm is too small for the data loader. "
    "Enlarge it (Docker: --shm-size).",
    "time_limit": "This is not about memory: the scheduler ended the job at its time limit.",
    "disk_full": "This is not about memory: the disk, or your quota on it, is full.",
    "unknown_memory": "This line speaks of memory running out, in words that are not known.",
    "error": "This is not about memory: the run ended with another error.",
    "none": "The log shows no failure, of memory or of any other kind that vramplan knows.",
}

_LESS_OFFLOAD = (
    ("parameter_offload", "off"),
    ("optimizer_offload", "off"),
    ("activation_offload", "off"),
    ("dataloader_num_workers", "lower"),
)
_ROOM_FOR_VLLM = ((UTILIZATION, "lower"), ("parameter_offload", "on"), ("optimizer_offload", "on"))
_BY_KIND = {
    "startup_refusal": _ROOM_FOR_VLLM[:2],
    "empty_kv_pool": ((UTILIZATION, "raise"), ("rollout_tp_size", "raise")),
    "context_too_long": ((UTILIZATION, "raise"), ("max_model_len", "lower")),
    "too_few_state_blocks": (("max_num_seqs", "lower"), (UTILIZATION, "raise")),
    "weights_do_not_fit": (("gpu_count", "raise"),),
    "warmup_oom": (("max_num_seqs", "lower"), (UTILIZATION, "lower")),
    "wakeup_oom": _ROOM_FOR_VLLM,
    "host_oom": _LESS_OFFLOAD,
    "host_allocation": (*_LESS_OFFLOAD, ("actor_micro_batch", "lower")),
    "killed": _LESS_OFFLOAD,
    "length_above_model": (("max_model_len", "lower"),),
    "shared_memory": (("dataloader_num_workers", "lower"),),
}
_DEVICE_OOM_BY_STAGE = {
    "startup": (("gpu_count", "raise"), ("rollout_tp_size", "raise"), ("parameter_offload", "on")),
    "rollout": (
        (UTILIZATION, "lower"),
        ("max_num_batched_tokens", "lower"),
        ("max_num_seqs", "lower"),
    ),
    "log_prob": (
        ("rollout_logprob_micro_batch", "lower"),
        ("ref_logprob_micro_batch", "lower"),
        ("log_prob_max_token_len_per_gpu", "lower"),
        ("precompute_ref_batch_size", "lower"),
    ),
    "update": (
        ("actor_micro_batch", "lower"),
        ("ppo_max_token_len_per_gpu", "lower"),
        ("gradient_checkpointing", "on"),
        ("free_cache_engine", "on"),
    ),
    "optimizer_step": (("gpu_count", "raise"), ("free_cache_engine", "on")),
    "checkpoint": (
        ("parameter_offload", "on"),
        ("optimizer_offload", "on"),
        ("gpu_count", "raise"),
    ),
    "validation": (
        ("per_device_eval_batch_size", "lower"),
        (UTILIZATION, "lower"),
        ("max_num_seqs", "lower"),
    ),
    "critic": (("critic_micro_batch", "lower"), ("parameter_offload", "on")),
    "weight_sync": (
        (UTILIZATION, "lower"),
        ("update_weights_bucket_mib", "lower"),
        *_ROOM_FOR_VLLM[1:],
    ),
}
_DEVICE_OOM_ANYWHERE = (("actor_micro_batch", "lower"), (UTILIZATION, "lower"))
_OF_AN_ENGINE = {
    *(UTILIZATION, "free_cache_engine", "rollout_tp_size"),
    *("max_num_seqs", "max_num_batched_tokens"),
}
_TRAINER_WITHOUT_ENGINE = re.compile(r"/(?:dpo|sft|reward)(?:_trainer|/trainer)\.py")
_SGLANG_FLAGS = {
    UTILIZATION: "--mem-fraction-static",
    "rollout_tp_size": "--tp-size",
    "max_model_len": "--context-length",
    "max_num_batched_tokens": "--chunked-prefill-size",
}


def changes_for(
    kind: str,
    stage: str | None,
    framework: str | None,
    figures: Mapping[str, str],
    switches: Mapping[str, set[bool]],
    traceback: str,
) -> list[Change]:
    """The most promising first: only settings that the framework has, and that can still move."""
    moves = _BY_KIND.get(kind, ())
    if kind == "device_oom":
        moves = _DEVICE_OOM_BY_STAGE.get(stage or "", _DEVICE_OOM_ANYWHERE)
    if _TRAINER_WITHOUT_ENGINE.search(traceback):
        moves = tuple(each for each in moves if each[0] not in _OF_AN_ENGINE)
    if re.search("(?i)data_?worker|reward", culprit := figures.get("process", "")):
        # Offloads are held by the trainer's own process.
        moves = () if "reward" in culprit.lower() else (("dataloader_num_workers", "lower"),)
    details = _details(kind, figures)
    is_sglang = framework is None and "/sglang/" in traceback
    spell = _SGLANG_FLAGS.get if is_sglang else partial(_key, framework=framework)
    spelled = ((name, direction, spell(name)) for name, direction in moves)
    return [
        Change(name, way, key, detail)
        for name, way, key in spelled
        if key and (detail := details.get(name, "")) is not None
        if way not in ("on", "off") or switches.get(key.rpartition(".")[2]) != {way == "on"}
    ]


def _key(setting: str, framework: str | None) -> str | None:
    if framework is None or setting == "gpu_count":
        return setting
    tables = (spelling.keys(kind, framework) for kind in framework_named(framework).kinds)
    return next((key for table in tables if setting in table for key in table[setting].names), None)


def _details(kind: str, figures: Mapping[str, str]) -> Mapping[str, str | None]:
    """By setting: how far to move it, or None where that is out of reach."""
    if kind == "too_few_state_blocks":
        return {"max_num_seqs": f"from {figures['sequences']} to {figures['blocks']} or less"}
    if kind == "startup_refusal":
        free_gib, total_gib = float(figures["free"]), float(figures["total"])
        highest = math.floor(100 * (free_gib - _HEADROOM_GIB) / max(total_gib, 1)) / 100
        advice = f"to {highest:g} or less" if highest > 0 else "but first free the GPU"
        return {UTILIZATION: f"from {figures['asked']} {advice}"}
    if kind == "context_too_long":
        details: dict[str, str | None] = {
            "max_model_len": f"from {figures['length']} to the longest request you need"
        }
        if "fitting_length" in figures:
            details["max_model_len"] = (
                f"from {figures['length']}; {figures['fitting_length']} would fit"
            )
        if figures["need"]:
            lacking_gib = float(figures["need"]) - float(figures["free"])
            is_within_reach = lacking_gib <= _MOST_SPARE_GIB
            by = f"by at least {lacking_gib:.2f} GiB, if the card has that left"
            details[UTILIZATION] = by if is_within_reach else None
        return details
    return {}
