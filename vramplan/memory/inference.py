"""A vLLM engine: how it spends its budget, and the checks that it makes at start-up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vramplan.core import MIB, Hardware, Job, ModelShape, format_mib
from vramplan.core.footprint import Admission
from vramplan.memory import inference_parts as parts
from vramplan.memory.inference_cache import paging
from vramplan.memory.inference_release import Release
from vramplan.memory.lengths import cap_tokens
from vramplan.memory.weights import BF16

MAX_LORA_RANK = 512

# Tied models whose vLLM class never builds an output head. The others build one and drop it.
_SHARES_ITS_HEAD = frozenset({"qwen2", "qwen3", "gemma", "gemma2", "olmo2"})
_CONTEXT_WITHOUT_LIMIT_TOKENS = 2048
# CUDA's total moves with the driver.
_TOTAL_ERROR_MIB = 60
# torch reserves more than a pass allocates. vLLM's source reports 25% and more for a first prefill,
# of which torch gives some back before it fails.
_ALLOCATOR_SLACK = 0.15
_EXTENSIBLE_MARGIN_MIB = {"cuda": 1024, "rocm": 3072}
_EXTENSIBLE_MARGIN_SHARE = 0.75
_EXTENSIBLE_PEAK_ERROR_MIB = 150


@dataclass(frozen=True, kw_only=True)
class EngineShare:
    """One GPU's share of an engine."""

    usable_mib: float
    budget_mib: float
    context_mib: float
    weights_mib: float
    activations_mib: float
    """The peak of its busiest pass. An idle engine holds little of it."""
    slack_mib: float
    """What torch reserves and cannot use: around that pass, and between repacked weights."""
    buffers_mib: float
    """cuBLAS, NCCL, workspaces and tables. They stay when the engine sleeps, as the graphs do."""
    graphs_mib: float
    kv_cache_mib: float
    pool_error_mib: float
    """One standard deviation of the pool."""
    peak_error_mib: float
    """One standard deviation of what the budget does not cover, and so of the peak."""
    request_tokens: int
    request_mib: float
    """The KV and the state of one request of `request_tokens`."""
    state_blocks: int
    """Those that a hybrid model must find in the pool: one for each of `max_num_seqs`."""
    block_mib: float
    checks_free_memory: bool
    notes: tuple[str, ...]

    def admissions(self, held_mib: float) -> tuple[Admission, ...]:
        """Its checks. `held_mib` is in use as it looks: all contexts, its own too, any trainer."""
        left_mib = self.usable_mib - self.budget_mib
        free_memory = Admission(
            "startup",
            held_mib,
            left_mib,
            f"vLLM refuses to start: it wants {format_mib(self.budget_mib)} free and finds "
            f"{format_mib(max(0, self.usable_mib - held_mib))}. Lower "
            "vllm_gpu_memory_utilization, or offload what else is on the GPU.",
            error_mib=50 + 0.05 * held_mib,
        )
        return (
            (free_memory, self._pool_check()) if self.checks_free_memory else (self._pool_check(),)
        )

    def _pool_check(self) -> Admission:
        pool_mib, states_mib = max(0, self.kv_cache_mib), self.state_blocks * self.block_mib
        if states_mib > self.request_mib and pool_mib >= self.request_mib:
            cause = (
                f"max_num_seqs ({self.state_blocks:,}) exceeds the pool's Mamba cache blocks "
                f"(about {int(pool_mib / self.block_mib):,}). Lower max_num_seqs, or raise "
                "vllm_gpu_memory_utilization."
            )
        else:
            cause = (
                f"one request of {self.request_tokens:,} tokens needs "
                f"{format_mib(self.request_mib)} of KV cache, and the budget of "
                f"{format_mib(self.budget_mib)} leaves {format_mib(pool_mib)}. "
                "Raise vllm_gpu_memory_utilization or rollout_tp_size, or lower max_model_len."
            )
        return Admission(
            "startup",
            max(states_mib, self.request_mib),
            self.kv_cache_mib,
            f"vLLM refuses to start: {cause}",
            error_mib=self.pool_error_mib,
            is_kv_pool=True,
        )


def engine(
    job: Job, hardware: Hardware, *, element_bytes: int = BF16, lora_rank: int = 0
) -> EngineShare:
    """The engine that the job's settings describe. `lora_rank` is of an adapter that it serves."""
    settings, shape, vllm = job.settings, job.shape, Release.of(job, hardware)
    context_tokens = shape.max_positions or _CONTEXT_WITHOUT_LIMIT_TOKENS
    usual_tokens = context_tokens if job.kind == "serve" else cap_tokens(job)
    request_tokens = settings.max_model_len or usual_tokens
    weights = parts.model_weights(job, element_bytes, lora_rank)
    profiled = parts.profile_pass(job, vllm, element_bytes, request_tokens)
    busiest = parts.busiest_pass(job, vllm, element_bytes, request_tokens)
    buffers = parts.buffers(job, hardware, vllm)
    graphs = parts.graphs(job, hardware, vllm, element_bytes, lora_rank)
    workspace = parts.attention_workspace(job, hardware)
    holes = parts.repacking_holes(job)
    penalties = parts.Part(parts.penalty_table_mib(job, vllm), 0)
    slack = parts.Part(_ALLOCATOR_SLACK * busiest.mib, 0.7 * _ALLOCATOR_SLACK * busiest.mib)
    unprofiled = parts.Part(busiest.mib - profiled.mib, (busiest.mib - profiled.mib) / 3)
    context_mib = parts.context_mib(hardware)
    context = parts.Part(context_mib, 0.15 * context_mib)
    is_in_budget = [
        *((part, True) for part in (weights, profiled, buffers)),
        (graphs, vllm.counts_graphs),
        (holes, vllm.counts_all_growth),
        (penalties, vllm.counts_all_growth),
        (workspace, vllm.is_extensible),
        (slack, vllm.is_extensible),
        (unprofiled, False),
        (context, vllm.counts_whole_device),
    ]
    inside = [part for part, is_counted in is_in_budget if is_counted]
    outside = [part for part, is_counted in is_in_budget if not is_counted]
    usable_mib = hardware.card.usable_mib  # On a CPU too: vLLM knows nothing of a cap.
    budget_mib = settings.vllm_gpu_memory_utilization * usable_mib
    peak_error_mib = math.hypot(*(part.error_mib for part in outside))
    if vllm.is_extensible:
        floor_mib = _EXTENSIBLE_MARGIN_MIB.get(hardware.card.backend, 0)
        margin_mib = max(floor_mib, _EXTENSIBLE_MARGIN_SHARE * busiest.mib)
        budget_mib = min(budget_mib, usable_mib - context_mib - hardware.occupied_mib - margin_mib)
        peak_error_mib = _EXTENSIBLE_PEAK_ERROR_MIB
    neighbours_mib = hardware.occupied_mib * vllm.counts_whole_device
    pages = paging(job, vllm, request_tokens, element_bytes)
    needs_blocks = shape.state and vllm.checks_state_blocks and not settings.enforce_eager
    return EngineShare(
        usable_mib=usable_mib,
        budget_mib=budget_mib,
        context_mib=context_mib,
        weights_mib=weights.mib,
        activations_mib=busiest.mib,
        slack_mib=slack.mib + holes.mib,
        buffers_mib=buffers.mib + penalties.mib + workspace.mib,
        graphs_mib=graphs.mib,
        kv_cache_mib=budget_mib - neighbours_mib - sum(part.mib for part in inside),
        pool_error_mib=math.hypot(_TOTAL_ERROR_MIB, *(part.error_mib for part in inside)),
        peak_error_mib=peak_error_mib,
        request_tokens=request_tokens,
        request_mib=pages.request_mib,
        state_blocks=settings.max_num_seqs if needs_blocks else 0,
        block_mib=pages.block_mib,
        checks_free_memory=vllm.checks_free_memory,
        notes=_notes(job, request_tokens),
    )


def splits_heads(shape: ModelShape, tensor_parallel: int) -> bool:
    """Whether that many GPUs can split the attention heads, and split or copy the KV heads."""
    spread = shape.kv_heads % tensor_parallel == 0 or tensor_parallel % shape.kv_heads == 0
    return shape.attention_heads % tensor_parallel == 0 and spread


def problems(job: Job, hardware: Hardware, request_tokens: int) -> Iterator[str]:
    """The rules of an engine that must hold requests of that length, whatever its memory."""
    shape, size = job.shape, job.settings.rollout_tp_size
    if hardware.gpu_count % size:
        yield f"rollout_tp_size ({size}) must divide the GPU count ({hardware.gpu_count})."
    if not splits_heads(shape, size):
        yield (
            f"rollout_tp_size ({size}) must divide the {shape.attention_heads} "
            f"attention heads, and divide or be a multiple of the {shape.kv_heads} KV heads."
        )
    context_tokens = job.settings.max_positions or shape.max_positions
    if context_tokens and request_tokens > context_tokens:
        yield (
            f"max_model_len ({request_tokens}) is above the model's context of "
            f"{context_tokens} tokens. Shorten it, or the prompt and response caps."
        )


def dropped_head_mib(shape: ModelShape, tensor_parallel: int) -> float:
    """A head built before tying. Sleep mode's pool keeps it, outside the budget."""
    if not shape.tied_embeddings or shape.model_type in _SHARES_ITS_HEAD:
        return 0.0
    return shape.embedding_parameters * BF16 / tensor_parallel / MIB


def _notes(job: Job, request_tokens: int) -> tuple[str, ...]:
    encoder = parts.encoder_pass(job, request_tokens)
    if not encoder.mib:
        return ()
    return (
        "vLLM profiles the vision or audio encoder on the largest image, video or recording that "
        f"the model's processor allows. That is not read: {format_mib(encoder.mib)} is assumed, "
        "and the KV pool may be off by as much or more.",
    )
