"""What torch's caching allocator keeps after FSDP1 has built a model.

FSDP moves each unit to the GPU, broadcasts it, flattens it and keeps one shard. The allocator
cuts that shard out of whichever cached block fits best, and a segment with one live shard can
never be given back. Whether a shard lands in a large block depends on the exact sizes: a 7B
model strands 4 GiB on four GPUs and nothing on two. No smooth formula has that shape, so the
allocations are replayed (torch 2.10 `CUDACachingAllocator.cpp`, verl 0.9 `init_fn`).
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from vramplan.core import MIB

_SMALL_POOL_BYTES = MIB
_SHARED_SEGMENT_BELOW_BYTES = 10 * MIB
_SHARED_SEGMENT_BYTES = 20 * MIB
_SEGMENT_STEP_BYTES = 2 * MIB
_BROADCAST_BUCKET_BYTES = 250 * MIB
_BROADCASTS_IN_FLIGHT = 2


class BuildOverhead(NamedTuple):
    """Reserved bytes beyond the shards themselves."""

    stranded_bytes: int
    """Still reserved after `empty_cache`."""
    peak_bytes: int


@dataclass(slots=True, eq=False)
class _CachedBlock:
    size_bytes: int
    before: _CachedBlock | None = None
    after: _CachedBlock | None = None


class _Allocator:
    """The large pool without expandable segments: best fit, split, merge with free neighbours."""

    def __init__(self) -> None:
        self._free: dict[_CachedBlock, None] = {}  # a set that keeps its order, so ties repeat
        self.reserved_bytes = 0

    @property
    def cached_bytes(self) -> int:
        return sum(block.size_bytes for block in self._free)

    def allocate(self, size_bytes: int) -> _CachedBlock | None:
        if size_bytes <= _SMALL_POOL_BYTES:
            return None
        fitting = (block for block in self._free if block.size_bytes >= size_bytes)
        block = min(fitting, key=lambda block: block.size_bytes, default=None)
        if block is None:
            block = _CachedBlock(_segment_bytes(size_bytes))
            self.reserved_bytes += block.size_bytes
        else:
            del self._free[block]
        if block.size_bytes - size_bytes > _SMALL_POOL_BYTES:
            rest = _CachedBlock(block.size_bytes - size_bytes, block, block.after)
            if rest.after:
                rest.after.before = rest
            block.size_bytes, block.after = size_bytes, rest
            self._free[rest] = None
        return block

    def release(self, block: _CachedBlock | None) -> None:
        if block is None:
            return
        self._free[block] = None
        for left, right in ((block, block.after), (block.before, block)):
            if left and right and left in self._free and right in self._free:
                del self._free[right]
                left.size_bytes += right.size_bytes
                left.after = right.after
                if left.after:
                    left.after.before = left

    def empty_cache(self) -> None:
        for block in [block for block in self._free if not (block.before or block.after)]:
            del self._free[block]
            self.reserved_bytes -= block.size_bytes


def _segment_bytes(size_bytes: int) -> int:
    if size_bytes < _SHARED_SEGMENT_BELOW_BYTES:
        return _SHARED_SEGMENT_BYTES
    return -(-size_bytes // _SEGMENT_STEP_BYTES) * _SEGMENT_STEP_BYTES


def _broadcast_buffers(tensor_bytes: Sequence[int]) -> Iterator[int]:
    """Sizes of the buffers that `sync_module_states` coalesces; a lone tensor needs none."""
    bucket: list[int] = []
    for position, size_bytes in enumerate(tensor_bytes, 1):
        bucket.append(size_bytes)
        if sum(bucket) >= _BROADCAST_BUCKET_BYTES or position == len(tensor_bytes):
            yield sum(bucket) if len(bucket) > 1 else 0
            bucket = []


def _wrap(allocator: _Allocator, tensor_bytes: Sequence[int], ranks: int, from_meta: bool) -> None:
    originals = []
    for size_bytes in tensor_bytes:
        originals.append(allocator.allocate(size_bytes))
        if from_meta:
            allocator.empty_cache()
    in_flight: deque[_CachedBlock | None] = deque()
    for size_bytes in _broadcast_buffers(tensor_bytes):
        if len(in_flight) == _BROADCASTS_IN_FLIGHT:
            allocator.release(in_flight.popleft())
        in_flight.append(allocator.allocate(size_bytes))
    for buffer in in_flight:
        allocator.release(buffer)
    flat = allocator.allocate(sum(tensor_bytes))
    allocator.allocate(sum(tensor_bytes) // ranks)
    for block in (flat, *originals):
        allocator.release(block)


@lru_cache(maxsize=1024)
def build_overhead(
    layer_tensor_bytes: tuple[int, ...], layers: int, root_tensor_bytes: tuple[int, ...], ranks: int
) -> BuildOverhead:
    """Replay the wrapping of every layer, then of the embeddings, on the worst rank.

    verl builds an untied model (two root tensors) on the meta device on every rank but the
    first, and there empties the cache after each tensor that it materialises.
    """
    from_meta = len(root_tensor_bytes) > 1 and ranks > 1
    allocator = _Allocator()
    for _ in range(layers):
        _wrap(allocator, layer_tensor_bytes, ranks, from_meta)
    _wrap(allocator, root_tensor_bytes, ranks, from_meta)
    peak_bytes = allocator.cached_bytes
    allocator.empty_cache()
    return BuildOverhead(allocator.cached_bytes, peak_bytes)
