"""How vLLM pages its KV pool, after `kv_cache_utils.py`.

Layers are dealt into groups of one kind and one size, and a block is a page of each layer of a
group. All pages are of one size, so a recurrent state makes attention's pages as large as itself.
"""

import math
from dataclasses import dataclass

from vramplan.core import MIB, Job
from vramplan.memory.inference_release import Release
from vramplan.memory.weights import FP32

# Kinds whose layer counts are closer than this are padded to the larger, not split.
_PADDED_RATIO = 1.5


@dataclass(frozen=True)
class Paging:
    block_mib: float
    request_blocks: int

    @property
    def request_mib(self) -> float:
        return self.request_blocks * self.block_mib


def paging(job: Job, vllm: Release, request_tokens: int, element_bytes: int) -> Paging:
    """On one GPU, for a request of that length."""
    settings, shape = job.settings, job.shape
    kv_bytes = 1 if settings.kv_cache_dtype == "fp8" else element_bytes
    token_bytes = [cache.elements(settings.rollout_tp_size) * kv_bytes for cache in shape.caches]
    smallest_page = vllm.block_tokens * max(token_bytes)
    page_bytes = smallest_page * max(1, math.ceil(_state_bytes(job, element_bytes) / smallest_page))
    in_flight_tokens = vllm.batches_in_flight * settings.max_num_batched_tokens
    layers_and_pages = [(shape.state.layers, 1)] if shape.state else []
    for cache, each_bytes in zip(shape.caches, token_bytes, strict=True):
        page_tokens = page_bytes // each_bytes
        pages = math.ceil(request_tokens / page_tokens)
        if cache.window and vllm.frees_outside_window:
            held_tokens = min(request_tokens, cache.window - 1 + in_flight_tokens)
            pages = math.ceil(held_tokens / page_tokens) + 1
        layers_and_pages.append((cache.layers, pages))
    counts = [layers for layers, _ in layers_and_pages]
    group = max(counts) if max(counts) < _PADDED_RATIO * min(counts) else min(counts)
    blocks = sum(math.ceil(layers / group) * pages for layers, pages in layers_and_pages)
    return Paging(group * page_bytes / MIB, blocks)


def _state_bytes(job: Job, element_bytes: int) -> float:
    """Of one sequence in one layer."""
    state = job.shape.state
    if state is None:
        return 0
    recurrent = state.recurrent_elements * (FP32 if state.is_float32 else element_bytes)
    return (state.conv_elements * element_bytes + recurrent) / job.settings.rollout_tp_size
