"""The largest passes that a cache allows, built at once: generating up to them would take long.

They have the shapes of real passes and meaningless values, and leave an idle cache idle.
"""

import numpy as np

from vramplan.engine.backend import Ints
from vramplan.engine.cache import Cache
from vramplan.engine.decode import Decode
from vramplan.engine.pools import KvPool, Readers
from vramplan.engine.prefill import Prefill, TokenRun, cut
from vramplan.frameworks.builtin.layout import PAGE_TOKENS, Chunks


def longest_prefill(cache: Cache, prompt: Ints, budget_tokens: int, chunks: Chunks) -> Prefill:
    """A full pass of the ends of such prompts, whose beginnings are read from the prompt pool."""
    tail = prompt[-budget_tokens:]
    stored = cache.prompts.first_slot + np.arange(len(prompt) - len(tail))
    copies = -(-budget_tokens // len(tail))
    passing = cache.own.end_slot + np.arange(copies * len(tail)).reshape(copies, -1)
    runs = next(cut([TokenRun(tail, np.append(stored, slots)) for slots in passing], budget_tokens))
    return Prefill(runs, (cache.shared, cache.prompts), chunks.attention_tokens)


def full_decode(cache: Cache, prompt: Ints, samples: int) -> Decode:
    """A step of every sequence, with every page of every pool in use."""
    layout = cache.layout
    count = layout.sequences
    readers = [
        _all_of(cache.shared, count, count, 1),
        _all_of(cache.prompts, count, min(samples, count), len(prompt) // PAGE_TOKENS + 1),
        _all_of(cache.own, count, 1, layout.completion_pages // count),
    ]
    slots = cache.own.first_slot + np.arange(count)
    return Decode(np.resize(prompt, count), np.full(count, len(prompt)), cache.own, slots, readers)


def _all_of(pool: KvPool, sequences: int, width: int, pages_each: int) -> tuple[KvPool, Readers]:
    return pool, Readers(
        sequences=np.resize(np.arange(sequences), (pool.pages, width)),
        visible=np.ones((pool.pages, width, pool.page_tokens), bool),
        positions=np.zeros((pool.pages, pool.page_tokens), np.int64),
        results=np.resize(np.arange(pool.pages * width), (sequences, pages_each)),
    )
