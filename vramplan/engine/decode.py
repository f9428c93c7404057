"""Attention for one new token of every running sequence, over pools that are read in place.

Each page gives its readers a partial result and the log of its softmax denominator. Weighting a
sequence's partial results by the softmax of those logs is exactly attention over all its pages.
The number of kernels depends on the number of pools alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from vramplan.engine.attention import HIDDEN_SCORE, Attention
from vramplan.engine.backend import Ints, upload
from vramplan.engine.page_attention import kernel_for
from vramplan.engine.pools import KeysValues, KvPool, Readers


@dataclass(frozen=True)
class _DeviceReaders:
    """One pool's readers on a device. A row is one head of one sequence."""

    pool: KvPool
    query_rows: torch.Tensor  # [pages * kv heads * readers]
    bias: torch.Tensor  # [pages, readers, page tokens]
    result_rows: torch.Tensor  # [batch * heads, most pages read]
    padding: torch.Tensor  # the same shape: True where a sequence reads fewer pages


class Decode:
    """Writes each token's keys and values to its slot in `own`, then attends over all pools."""

    def __init__(
        self,
        tokens: Ints,
        positions: Ints,
        own: KvPool,
        slots: Ints,
        readers: Sequence[tuple[KvPool, Readers]],
    ) -> None:
        self.tokens = tokens
        self.positions = positions
        self._own = own
        self._where = own.locate(slots)
        self._readers = readers
        self._prepared: dict[object, tuple[torch.Tensor, list[_DeviceReaders]]] = {}

    def attend(self, layer: Attention, queries: torch.Tensor, states: KeysValues) -> torch.Tensor:
        batch, heads, dim = queries.shape
        kv_heads = states[0].shape[1]
        kind = queries.device, layer.window
        if kind not in self._prepared:
            self._prepared[kind] = (
                upload(self._where, queries.device),
                [self._prepare(*each, layer.window, queries, kv_heads) for each in self._readers],
            )
        where, readings = self._prepared[kind]
        self._own.write(layer.index, where, states)
        grouped = (queries * layer.scaling).reshape(batch * kv_heads, -1, dim)
        partials, log_sums = zip(
            *(
                _attend(layer, grouped, each.pool.tensors(layer.index, states), each)
                for each in readings
            ),
            strict=True,
        )
        weights = torch.cat(log_sums, 1).softmax(1).to(queries.dtype)
        by_pool = weights.split([each.shape[1] for each in log_sums], 1)
        # A gather and a weighted sum in one kernel; unlike index_add, repeatable on CUDA.
        output, *others = (
            embedding_bag(reading.result_rows, partial, per_sample_weights=weight, mode="sum")
            for reading, partial, weight in zip(readings, partials, by_pool, strict=True)
        )
        return sum(others, output).view(batch, heads, -1)

    def _prepare(
        self,
        pool: KvPool,
        readers: Readers,
        window: int | None,
        queries: torch.Tensor,
        kv_heads: int,
    ) -> _DeviceReaders:
        device, heads, width = queries.device, queries.shape[1], readers.sequences.shape[1]
        group = heads // kv_heads
        key_positions = upload(readers.positions[:, None], device)
        query_positions = upload(self.positions[readers.sequences][:, :, None], device)
        visible = upload(readers.visible, device) & (key_positions <= query_positions)
        if window:
            visible &= key_positions > query_positions - window
        bias = torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, HIDDEN_SCORE)

        # Partial results are laid out as [pages, kv heads, readers, group].
        page, reader = np.divmod(readers.results.clip(min=0), width)
        kv_head, member = np.divmod(np.arange(heads), group)
        first_rows = upload((page * kv_heads * width + reader)[:, None] * group, device)
        head_rows = upload((kv_head * width * group + member)[:, None], device)
        query_rows = readers.sequences[:, None] * kv_heads + np.arange(kv_heads)[:, None]
        padding = upload(readers.results[:, None] < 0, device).expand(-1, heads, -1)
        return _DeviceReaders(
            pool,
            upload(query_rows.ravel(), device),
            bias,
            (first_rows + head_rows).flatten(0, 1),
            padding.flatten(0, 1),
        )


def _attend(
    layer: Attention, grouped: torch.Tensor, stored: KeysValues, reading: _DeviceReaders
) -> tuple[torch.Tensor, torch.Tensor]:
    """One pool's partial results, and for each row the log denominators of the pages it reads."""
    pages, _, tokens = reading.bias.shape
    in_use = stored[0][:pages, :, :tokens], stored[1][:pages, :, :tokens]
    kernel = kernel_for(layer, in_use[0])
    partial, log_sums = kernel(layer, grouped, reading.query_rows, in_use, reading.bias)
    return partial, log_sums.take(reading.result_rows).masked_fill_(reading.padding, HIDDEN_SCORE)
