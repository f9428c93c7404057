"""A vLLM engine: how it spends its budget, and the two checks that it makes at start-up.

Follows `gpu_worker.py`, `kv_cache_utils.py` and `gpu_model_runner.py` of vLLM 0.24. The bytes for
each logit, the buffers and the graph sizes come from the start-up logs of vLLM 0.11 to 0.19 on an
H100 that the llm-d planner project published (Apache-2.0).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vramplan.core import MIB, Hardware, Job, ModelShape, format_mib
from vramplan.core.footprint import Admission
from vramplan.core.versions import Releases, release, version_of
from vramplan.memory import weights
from vramplan.memory.layers import logits_bytes, plain_layer
from vramplan.memory.lengths import cap_tokens
from vramplan.memory.runtime import CONTEXT_MIB, CUBLAS_MIB
from vramplan.memory.weights import BF16, FP32

MAX_LORA_RANK = 512
RELEASES = Releases(known="0.24.0", oldest="0.11", newest="0.35")

_LORA_SLOT_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# Tied models whose vLLM class never builds an output head. The others build one and drop it.
_SHARES_ITS_HEAD = frozenset({"qwen2", "qwen3", "gemma", "gemma2", "olmo2"})
_CONTEXT_WITHOUT_LIMIT_TOKENS = 2048
_INPUT_BUFFERS_MIB = 30


@dataclass(frozen=True, kw_only=True)
class EngineShare:
    """One GPU's share of an engine."""

    usable_mib: float
    budget_mib: float
    weights_mib: float
    activations_mib: float
    """The peak of the profiling pass. The budget sets it aside; an idle engine holds little."""
    buffers_mib: float
    """Outside torch: cuBLAS and NCCL. They stay when the engine sleeps, as the graphs do."""
    graphs_mib: float
    kv_cache_mib: float
    request_tokens: int
    request_mib: float
    """The KV of one request of `request_tokens`."""
    checks_free_memory: bool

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
        one_request = Admission(
            "startup",
            self.request_mib,
            self.kv_cache_mib,
            f"vLLM refuses to start: one request of {self.request_tokens:,} tokens needs "
            f"{format_mib(self.request_mib)} of KV cache, and the budget of "
            f"{format_mib(self.budget_mib)} leaves {format_mib(max(0, self.kv_cache_mib))}. "
            "Raise vllm_gpu_memory_utilization or rollout_tp_size, or lower max_model_len.",
            error_mib=30 + 0.025 * (self.activations_mib + self.buffers_mib + self.graphs_mib),
            is_kv_pool=True,
        )
        return (free_memory, one_request) if self.checks_free_memory else (one_request,)


def engine(
    job: Job, hardware: Hardware, *, element_bytes: int = BF16, lora_rank: int = 0
) -> EngineShare:
    """The engine that the job's settings describe. `lora_rank` is of an adapter that it serves."""
    settings, shape = job.settings, job.shape
    version = release(version_of(job, "vllm_version"))
    usable_mib = hardware.capacity_mib if hardware.is_cpu else hardware.card.usable_mib
    budget_mib = settings.vllm_gpu_memory_utilization * usable_mib
    # From 0.35 a lone engine takes the utilization as a cap, and sizes KV from what is free.
    is_extensible = version >= (0, 35) and job.kind == "serve"
    if is_extensible:
        budget_mib = min(budget_mib, usable_mib - CONTEXT_MIB - hardware.occupied_mib)
    weights_mib = _weights_mib(job, element_bytes, lora_rank)
    activations_mib = _profile_mib(job, element_bytes, version)
    buffers_mib = _buffers_mib(settings.rollout_tp_size, version)
    graphs_mib = 0.0 if settings.enforce_eager else _graphs_mib(job, lora_rank)
    graphs_in_budget = is_extensible or (version >= (0, 21) and hardware.card.backend == "cuda")
    spent_mib = weights_mib + activations_mib + buffers_mib + graphs_in_budget * graphs_mib
    context_tokens = shape.max_positions or _CONTEXT_WITHOUT_LIMIT_TOKENS
    usual_tokens = context_tokens if job.kind == "serve" else cap_tokens(job)
    request_tokens = settings.max_model_len or usual_tokens
    return EngineShare(
        usable_mib=usable_mib,
        budget_mib=budget_mib,
        weights_mib=weights_mib,
        activations_mib=activations_mib,
        buffers_mib=buffers_mib,
        graphs_mib=graphs_mib,
        kv_cache_mib=budget_mib - spent_mib,
        request_tokens=request_tokens,
        request_mib=_request_mib(job, request_tokens, element_bytes, version),
        checks_free_memory=not is_extensible,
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
    if shape.max_positions and request_tokens > shape.max_positions:
        yield (
            f"max_model_len ({request_tokens}) is above the model's context of "
            f"{shape.max_positions} tokens. Shorten it, or the prompt and response caps."
        )


def layer_pass_mib(job: Job, tokens: float, element_bytes: int = BF16) -> float:
    """One layer's forward pass over that many tokens, on one GPU."""
    layer = plain_layer(job.shape, element_bytes, job.settings.rollout_tp_size, fused_experts=True)
    return tokens * layer.inference_peak / MIB


def dropped_head_mib(shape: ModelShape, tensor_parallel: int) -> float:
    """A head built before tying. Sleep mode's pool keeps it, outside the budget."""
    if not shape.tied_embeddings or shape.model_type in _SHARES_ITS_HEAD:
        return 0.0
    return shape.embedding_parameters * BF16 / tensor_parallel / MIB


def _weights_mib(job: Job, element_bytes: int, lora_rank: int) -> float:
    settings, shape = job.settings, job.shape
    tensor_parallel = settings.rollout_tp_size
    layer_bytes = weights.element_bytes(settings.quantization or shape.quantization, element_bytes)
    # With more GPUs than KV heads, each GPU still holds a whole head.
    repeated_heads = 0 if shape.latent_kv_dim else max(0, tensor_parallel - shape.kv_heads)
    repeated = 2 * shape.attention_layers * repeated_heads * shape.head_dim * shape.hidden_size
    layers = (weights.in_layers(shape) + repeated) * layer_bytes
    embeddings = shape.embedding_parameters * element_bytes
    slot_rank = next((rank for rank in _LORA_SLOT_RANKS if rank >= lora_rank), lora_rank)
    # Half of each adapter, A or B, is whole on every GPU.
    adapter = shape.lora_parameters(slot_rank) * element_bytes if lora_rank else 0
    rotary_table = (shape.max_positions or 0) * shape.head_dim * element_bytes
    split = (layers + embeddings + adapter / 2) / tensor_parallel
    return (split + adapter / 2 + rotary_table) / MIB


def _profile_mib(job: Job, element_bytes: int, version: tuple[int, ...]) -> float:
    """A full batch through the layers, then the sampler on `max_num_seqs` rows of logits."""
    settings, shape = job.settings, job.shape
    tokens = settings.max_num_batched_tokens
    layer_mib = layer_pass_mib(job, tokens, element_bytes)
    # Until 0.17, top-k and top-p sorted every row, with int64 indices. No log is older than 0.11,
    # but verl's recipes for 0.8 ran in budgets that could not have held that sort.
    sampler_bytes = 36 if (0, 9) <= version < (0, 17) else 3 * FP32
    logits = logits_bytes(shape, min(settings.max_num_seqs, tokens), element_bytes, sampler_bytes)
    hidden_states = 2 * tokens * shape.hidden_size * element_bytes
    expert_workspace = 2 * tokens * shape.experts_per_token * shape.hidden_size * element_bytes
    sampling_mib = (logits + hidden_states) / MIB
    return max(layer_mib, sampling_mib) + expert_workspace / MIB + _INPUT_BUFFERS_MIB


def _buffers_mib(tensor_parallel: int, version: tuple[int, ...]) -> float:
    is_recent = version >= (0, 18)
    if tensor_parallel == 1:
        return CUBLAS_MIB if is_recent else 135
    return 2130 if is_recent else 550


def _graphs_mib(job: Job, lora_rank: int) -> float:
    """Captured for 1, 2, 4, every 8 tokens to 256 and every 16 to 512; with LoRA, twice."""
    largest = min(2 * job.settings.max_num_seqs, 512)
    sizes = 3 + min(largest, 256) // 8 + max(0, largest - 256) // 16
    each_mib = 9 + 0.3 * job.shape.layers
    return sizes * each_mib * (2 if lora_rank else 1)


def _request_mib(job: Job, tokens: int, element_bytes: int, version: tuple[int, ...]) -> float:
    settings, shape = job.settings, job.shape
    block_tokens = 64 if version >= (0, 35) else 16
    window_tokens = (shape.sliding_window or tokens) - 1 + settings.max_num_batched_tokens
    full_blocks = math.ceil(tokens / block_tokens)
    sliding_blocks = math.ceil(min(tokens, window_tokens) / block_tokens) + 1
    sliding_share = shape.sliding_layers / max(1, shape.attention_layers)
    blocks = sliding_share * sliding_blocks + (1 - sliding_share) * full_blocks
    kv_bytes = 1 if settings.kv_cache_dtype == "fp8" else element_bytes
    token_bytes = shape.kv_elements_per_token(settings.rollout_tp_size) * kv_bytes
    return blocks * block_tokens * token_bytes / MIB
