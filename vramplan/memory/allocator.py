"""What torch's caching allocator holds while FSDP1 builds a model, and while it exports one.

FSDP moves each unit to the GPU, broadcasts it, flattens it and keeps one shard. The allocator
cuts that shard out of whichever cached block fits best, and a segment with one live shard can
never be given back. Whether a shard lands in a large block depends on the exact sizes: a 7B
model strands 5 GiB on four GPUs and nothing on two. An export then fills those holes with its
copies, where they fit. No smooth formula has that shape, so the allocations are replayed
(torch's `CUDACachingAllocator.cpp` and `distributed/fsdp`).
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


class Units(NamedTuple):
    """A model as FSDP wraps it: the bytes of each unit's tensors, in the modules' order.

    An adapter's matrices are small units of their own, and are left out.
    """

    layer: tuple[int, ...]
    layers: int
    root: tuple[int, ...]


class Overhead(NamedTuple):
    """Reserved bytes beyond the shards themselves."""

    build_bytes: int
    stranded_bytes: int
    """Still reserved after the build and `empty_cache`."""
    export_bytes: int
    """What a sharded state dict adds to the stranded bytes."""
    first_export_bytes: int
    """The same, where FSDP's lazy initialisation comes just before."""
    reloaded_export_bytes: int
    """The same for shards that came back from the host, and so strand nothing."""


@dataclass(slots=True, eq=False)
class _CachedBlock:
    size_bytes: int
    before: _CachedBlock | None = None
    after: _CachedBlock | None = None


_Block = _CachedBlock | None
"""None is a block of the small pool, which is not followed."""


class _Allocator:
    """The large pool without expandable segments: best fit, split, merge with free neighbours."""

    def __init__(self) -> None:
        self._free: dict[_CachedBlock, None] = {}  # a set that keeps its order, so ties repeat
        self.reserved_bytes = 0

    @property
    def cached_bytes(self) -> int:
        return sum(block.size_bytes for block in self._free)

    def allocate(self, size_bytes: int) -> _Block:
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

    def release(self, block: _Block) -> None:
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

    def pass_through(self, size_bytes: int) -> None:
        self.release(self.allocate(size_bytes))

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
        if from_meta:
            allocator.empty_cache()
        originals.append(allocator.allocate(size_bytes))
    if from_meta:
        allocator.empty_cache()
    in_flight: deque[_Block] = deque()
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


def _copy_shards(allocator: _Allocator, tensor_bytes: Sequence[int], ranks: int) -> list[_Block]:
    """A sharded state dict clones each whole tensor, and keeps a clone of its own part."""
    copies = []
    for size_bytes in tensor_bytes:
        whole = allocator.allocate(size_bytes)
        copies.append(allocator.allocate(size_bytes // ranks))
        allocator.release(whole)
    return copies


def _export_bytes(allocator: _Allocator, units: Units, ranks: int, on_host: bool) -> int:
    """What a state dict reserves anew. `on_host`: the units were first summoned to the CPU."""
    before_bytes, copies = allocator.reserved_bytes, []
    if on_host:
        for unit in (units.root, units.layer):
            allocator.pass_through(sum(unit))
    root = None if on_host else allocator.allocate(sum(units.root))
    for unit in [units.layer] * units.layers:
        gathered = None if on_host else allocator.allocate(sum(unit))
        copies += _copy_shards(allocator, unit, ranks)
        allocator.release(gathered)
    if not on_host:
        copies += _copy_shards(allocator, units.root, ranks)
    added_bytes = allocator.reserved_bytes - before_bytes
    for block in (root, *copies):
        allocator.release(block)
    allocator.empty_cache()
    return added_bytes


@lru_cache(maxsize=1024)
def overhead(units: Units, ranks: int, *, from_meta: bool, on_host: bool) -> Overhead:
    """Replay the wrapping of every layer and of the root, and then the exports.

    A model that is built `from_meta` has its cache emptied for each module that is materialised.
    """
    allocator = _Allocator()
    for unit in (*[units.layer] * units.layers, units.root):
        _wrap(allocator, unit, ranks, from_meta)
    build_bytes = allocator.cached_bytes
    allocator.empty_cache()
    stranded_bytes, settled_bytes = allocator.cached_bytes, allocator.reserved_bytes
    export_bytes = _export_bytes(allocator, units, ranks, on_host)
    for unit in (units.root, units.layer):  # Mixed precision's buffers, each freed at once.
        for size_bytes in (sum(unit) // 2 // ranks, sum(unit) // 2, sum(unit)):
            allocator.pass_through(size_bytes)
    first_bytes = allocator.reserved_bytes - settled_bytes
    first_bytes += _export_bytes(allocator, units, ranks, on_host)
    reloaded_bytes = _export_bytes(_Allocator(), units, ranks, on_host)
    return Overhead(build_bytes, stranded_bytes, export_bytes, first_bytes, reloaded_bytes)
