"""What a vLLM engine holds on one GPU beside its KV pool, each part with its doubt.

The sampler's bytes for each logit, the buffers and the graph sizes come from the start-up logs of
vLLM 0.11 to 0.19 on an H100 that the llm-d planner project published (Apache-2.0). What those do
not cover is read from vLLM's source or chosen, and has a wider error.
"""

import math
from typing import NamedTuple

from vramplan.core import MIB, Hardware, Job, ModelShape
from vramplan.memory import weights
from vramplan.memory.inference_release import Release, is_hopper_or_later
from vramplan.memory.layers import logits_bytes, plain_layer
from vramplan.memory.runtime import CONTEXT_MIB, CUBLAS_MIB
from vramplan.memory.weights import BF16, FP32

_LORA_SLOT_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_INPUT_BUFFERS_MIB = 30
_MEASURED, _NEARLY_MEASURED, _UNMEASURED = 0.03, 0.12, 0.25
"""One standard deviation, as a share of the part."""

# Top-k and top-p by sorting every row: fp32 values, int64 indices and the sort's own copies.
_SORTING_BYTES = 36
# An encoder's layer over the four patches of one token, for a tower about 1,200 wide.
_ENCODER_TOKEN_BYTES = 120 * 1024
_USUAL_ITEM_TOKENS = 16384
# vLLM profiles these with a video of 14 frames of the largest image, two frames to a token.
_PROFILED_VIDEO_TOKENS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), 7 * _USUAL_ITEM_TOKENS)
_CAPTURES_1024_TOKENS = frozenset({"gpt_oss"})
_GRAPH_MIB, _GRAPH_LAYER_MIB = 1.6, 0.14
_MIXTURE_KERNELS = 1.5
# What the pools of two start-ups on an L4 leave for graphs, against the H100's.
_OLDER_CARD_GRAPHS = 0.85
_BLACKWELL_TFLOPS = 2000
_ATTENTION_SPLITS = 32
_FLASHINFER_WORKSPACE_MIB = 394
_NVLINK_BANDWIDTH_GB_S = 1500
_SMALLEST_CONTEXT_MIB, _CONTEXT_MIB_PER_TFLOPS = 160, 2.5


class Part(NamedTuple):
    mib: float
    error_mib: float
    """One standard deviation."""


def layer_pass_mib(job: Job, tokens: float, element_bytes: int = BF16) -> float:
    """One layer's forward pass over that many tokens, on one GPU."""
    layer = plain_layer(job.shape, element_bytes, job.settings.rollout_tp_size, fused_experts=True)
    return tokens * layer.inference_peak / MIB


def model_weights(job: Job, element_bytes: int, lora_rank: int) -> Part:
    shape, tensor_parallel = job.shape, job.settings.rollout_tp_size
    quantization = job.settings.quantization or shape.quantization
    layer_bytes = weights.element_bytes(quantization, element_bytes)
    quantised = weights.quantised(shape, quantization) * layer_bytes
    stored = weights.stored_bytes(shape, quantization, element_bytes)
    padding = quantised * _expert_padding(shape) if quantization == "mxfp4" else 0
    # With more GPUs than KV heads, each GPU still holds a whole head.
    repeated = sum(
        cache.layers * max(0, tensor_parallel - cache.heads) * cache.head_elements
        for cache in (() if shape.latent_kv_dim else shape.caches)
    )
    copies = repeated * shape.hidden_size * layer_bytes
    slot_rank = next((rank for rank in _LORA_SLOT_RANKS if rank >= lora_rank), lora_rank)
    # Half of each adapter, A or B, is whole on every GPU.
    adapter = shape.lora_parameters(slot_rank) * element_bytes if lora_rank else 0
    head_sizes = {cache.head_elements // 2 for cache in shape.unequal_caches} or {shape.head_dim}
    rotary_tables = (shape.max_positions or 0) * sum(head_sizes) * element_bytes
    split = (stored + padding + copies + adapter / 2) / tensor_parallel
    doubtful = 0.002 * stored + 0.02 * quantised + padding / 2
    return Part((split + adapter / 2 + rotary_tables) / MIB, doubtful / tensor_parallel / MIB)


def repacking_holes(job: Job) -> Part:
    """Quantised weights are repacked for their kernels, layer by layer, which leaves holes."""
    quantization = job.settings.quantization or job.shape.quantization
    layer_bytes = job.shape.largest_layer_parameters * weights.element_bytes(quantization, 0)
    mib = layer_bytes / job.settings.rollout_tp_size / MIB
    return Part(mib, mib)


def profile_pass(job: Job, vllm: Release, element_bytes: int, request_tokens: int) -> Part:
    """What the budget sets aside: the peak of vLLM's profiling pass."""
    if vllm.has_second_runner and vllm.version < (0, 33):
        # Its dummy requests ask for no sampling, so from 0.28 the logits are not even copied.
        sampler_bytes = 0 if vllm.version >= (0, 28) else FP32
        return _pass(job, element_bytes, sampler_bytes, request_tokens, _UNMEASURED)
    return busiest_pass(job, vllm, element_bytes, request_tokens)


def busiest_pass(job: Job, vllm: Release, element_bytes: int, request_tokens: int) -> Part:
    """The same with top-k and top-p on every row, as the warm-up and a full server have."""
    # verl's recipes for 0.8 ran in budgets too small for the sort, which FlashInfer avoids.
    sorts = vllm.version < (0, 17) and (vllm.version >= (0, 9) or job.kind == "serve")
    if vllm.has_second_runner:
        sampler_bytes, doubt = (1 + vllm.samples_with_flashinfer) * FP32, _UNMEASURED
    else:
        sampler_bytes = _SORTING_BYTES if sorts else 3 * FP32
        doubt = _MEASURED if vllm.is_measured else _NEARLY_MEASURED
    return _pass(job, element_bytes, sampler_bytes, request_tokens, doubt)


def encoder_pass(job: Job, request_tokens: int) -> Part:
    """A tower over the largest image, video or recording. Only its processor knows that size."""
    shape = job.shape
    if not shape.tower_parameters:
        return Part(0, 0)
    video_tokens = _PROFILED_VIDEO_TOKENS.get(shape.model_type, 0)
    tokens = max(job.settings.max_num_batched_tokens, min(video_tokens, request_tokens))
    most_tokens = max(tokens, min(_USUAL_ITEM_TOKENS, request_tokens))
    token_mib = _ENCODER_TOKEN_BYTES / MIB
    return Part(tokens * token_mib, most_tokens * token_mib / 2)


def penalty_table_mib(job: Job, vllm: Release) -> float:
    """The second runner's int32 count of every token, for every sequence."""
    rows = job.settings.max_num_seqs * vllm.has_second_runner
    return logits_bytes(job.shape, rows, FP32) / MIB


def attention_workspace(job: Job, hardware: Hardware) -> Part:
    """FlashInfer's, which reads an fp8 cache on the cards where FlashAttention cannot."""
    card = hardware.card
    is_ampere_or_ada = card.backend == "cuda" and card.bf16 and not is_hopper_or_later(card)
    mib = _FLASHINFER_WORKSPACE_MIB * (is_ampere_or_ada and job.settings.kv_cache_dtype == "fp8")
    return Part(mib, _UNMEASURED * mib)


def context_mib(hardware: Hardware) -> float:
    """It grows with the card's multiprocessors, for which its speed stands in."""
    if hardware.card.backend != "cuda":
        return CONTEXT_MIB
    return min(
        CONTEXT_MIB, max(_SMALLEST_CONTEXT_MIB, _CONTEXT_MIB_PER_TFLOPS * hardware.card.tflops)
    )


def buffers(job: Job, hardware: Hardware, vllm: Release) -> Part:
    """Outside torch: cuBLAS, and with tensor parallelism NCCL and the fused all-reduces."""
    card, is_alone = hardware.card, job.settings.rollout_tp_size == 1
    alone_mib: float
    if is_hopper_or_later(card) or card.backend == "rocm":
        is_recent = vllm.version >= (0, 18)
        alone_mib, parallel_mib = (CUBLAS_MIB, 2130) if is_recent else (135, 550)
    else:
        alone_mib = context_mib(hardware) / 5
        parallel_mib = 550 if card.bandwidth_gb_s >= _NVLINK_BANDWIDTH_GB_S else 250
    mib = alone_mib if is_alone else parallel_mib
    is_measured = vllm.is_measured and is_hopper_or_later(card)
    return Part(mib, mib * (_NEARLY_MEASURED if is_measured else 2 * _UNMEASURED))


def graphs(job: Job, hardware: Hardware, vllm: Release, element_bytes: int, lora_rank: int) -> Part:
    """Piecewise graphs for batches of tokens and full ones for decoding; with LoRA, twice."""
    settings, shape, card = job.settings, job.shape, hardware.card
    if settings.enforce_eager:
        return Part(0, 0)
    is_blackwell = card.tflops >= _BLACKWELL_TFLOPS and card.backend == "cuda"
    tokens = min(
        2 * settings.max_num_seqs, 1024 if is_blackwell and vllm.version >= (0, 28) else 512
    )
    tokens = 1024 if shape.model_type in _CAPTURES_1024_TOKENS else tokens
    tokens = min(tokens, settings.max_num_batched_tokens)
    sequences = min(tokens, settings.max_num_seqs)
    count = (_captured_sizes(tokens) + _captured_sizes(sequences)) * (2 if lora_rank else 1)
    kernels_mib = _GRAPH_LAYER_MIB * shape.layers * (_MIXTURE_KERNELS if shape.experts else 1)
    each_mib = (_GRAPH_MIB + kernels_mib) * (1 if is_hopper_or_later(card) else _OLDER_CARD_GRAPHS)
    # FlashAttention 3 keeps an fp32 result for each split of the keys.
    query_width = shape.attention_heads * shape.head_dim / settings.rollout_tp_size
    has_splits = is_hopper_or_later(card) and element_bytes == BF16
    splits_mib = has_splits * _ATTENTION_SPLITS * sequences * query_width * FP32 / MIB
    mib = count * each_mib + splits_mib + layer_pass_mib(job, tokens, element_bytes)
    return Part(mib, _UNMEASURED * mib)


def _captured_sizes(largest: int) -> int:
    """1, 2, 4, every 8 to 256, then every 16."""
    return 3 + min(largest, 256) // 8 + max(0, largest - 256) // 16


def _pass(job: Job, element_bytes: int, sampler_bytes: int, length: int, doubt: float) -> Part:
    """Any tower, a full batch through the layers, then the sampler on `max_num_seqs` rows."""
    settings, shape = job.settings, job.shape
    tokens = settings.max_num_batched_tokens
    logits = logits_bytes(shape, min(settings.max_num_seqs, tokens), element_bytes, sampler_bytes)
    hidden_states = 2 * tokens * shape.hidden_size * element_bytes
    sampling_mib = (logits + hidden_states) / MIB
    layer_mib = layer_pass_mib(job, tokens, element_bytes)
    experts_mib = shape.experts_per_token * hidden_states / MIB
    encoder = encoder_pass(job, length)
    mib = max(layer_mib, sampling_mib, encoder.mib) + experts_mib + _INPUT_BUFFERS_MIB
    of_text_mib = max(doubt * sampling_mib, _NEARLY_MEASURED * layer_mib)
    return Part(mib, math.hypot(of_text_mib, experts_mib / 2, encoder.error_mib))


def _expert_padding(shape: ModelShape) -> float:
    """The share that MXFP4 kernels add by rounding an expert's sides up."""
    inner = shape.intermediate_size // max(1, shape.experts_per_token)
    padded = math.ceil(shape.hidden_size / 256) * 256 * math.ceil(inner / 128) * 128
    return padded / (shape.hidden_size * inner) - 1
