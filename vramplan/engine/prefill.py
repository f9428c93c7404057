"""Attention for many new tokens at once: packed without padding, a block of queries at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from vramplan.engine.attention import HIDDEN_SCORE, Attention
from vramplan.engine.backend import Ints, upload
from vramplan.engine.pools import KeysValues, KvPool


@dataclass(frozen=True)
class TokenRun:
    """Consecutive tokens to compute. `path` has the slot of every position up to their last."""

    tokens: Ints
    path: Ints

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)


def cut(runs: Sequence[TokenRun], size_tokens: int) -> Iterator[list[TokenRun]]:
    """The same tokens in order, in groups of one size (but for the last)."""
    group: list[TokenRun] = []
    room = size_tokens
    for run in runs:
        done = 0
        while done < len(run.tokens):
            tokens = run.tokens[done : done + room]
            done, room = done + len(tokens), room - len(tokens)
            group.append(TokenRun(tokens, run.path[: run.start + done]))
            if room == 0:
                yield group
                group, room = [], size_tokens
    if group:
        yield group


class _Queries:
    """Some queries, and only the keys that at least one of them sees."""

    def __init__(self, runs: list[TokenRun], table_slots: Ints, device: torch.device) -> None:
        slots = np.unique(np.concatenate([run.path for run in runs]))
        on_path = np.zeros((len(runs), len(slots)), bool)
        key_positions = np.zeros(len(slots), np.int64)
        for number, run in enumerate(runs):
            keys = np.searchsorted(slots, run.path)
            on_path[number, keys] = True
            key_positions[keys] = np.arange(len(run.path))
        order = np.argsort(table_slots)
        lengths = [len(run.tokens) for run in runs]
        self.size = sum(lengths)
        self.rows = upload(order[np.searchsorted(table_slots, slots, sorter=order)], device)
        self._on_path = upload(on_path, device)
        self._run_of_query = upload(np.arange(len(runs)).repeat(lengths), device)
        self._key_positions = upload(key_positions, device)
        self._query_positions = upload(_positions(runs)[:, None], device)

    def visible(self, window: int | None) -> torch.Tensor:
        """The mask, [queries, keys]. Made for each layer, so that only one block's exists."""
        visible = self._on_path.index_select(0, self._run_of_query)
        visible &= self._key_positions <= self._query_positions
        if window:
            visible &= self._key_positions > self._query_positions - window
        return visible


@dataclass(frozen=True)
class _Transfer:
    """What a pass writes to one pool, and the earlier tokens that it reads from there."""

    pool: KvPool
    written_rows: torch.Tensor
    written: torch.Tensor
    read: torch.Tensor


class Prefill:
    """Computes runs, and stores those whose slots lie in a pool. Other slots last for this pass."""

    def __init__(self, runs: list[TokenRun], pools: Sequence[KvPool], block_tokens: int) -> None:
        self.tokens = np.concatenate([run.tokens for run in runs])
        self.positions = _positions(runs)
        self.slots = np.concatenate([run.path[run.start :] for run in runs])
        self._runs = runs
        self._pools = pools
        self._block_tokens = block_tokens
        self._by_device: dict[torch.device, tuple[list[_Transfer], list[_Queries]]] = {}

    def attend(self, layer: Attention, queries: torch.Tensor, states: KeysValues) -> torch.Tensor:
        if queries.device not in self._by_device:
            self._by_device[queries.device] = self._prepare(queries.device)
        transfers, blocks = self._by_device[queries.device]
        table = [states]
        for transfer in transfers:
            rows = transfer.written_rows
            transfer.pool.write(layer.index, transfer.written, (states[0][rows], states[1][rows]))
            table.append(transfer.pool.read(layer.index, transfer.read))
        keys, values = (torch.cat(parts) for parts in zip(*table, strict=True))
        by_block = queries.split([block.size for block in blocks])
        return torch.cat(
            [
                _attend(layer, block_queries, keys, values, block)
                for block_queries, block in zip(by_block, blocks, strict=True)
            ]
        )

    def _prepare(self, device: torch.device) -> tuple[list[_Transfer], list[_Queries]]:
        earlier = np.setdiff1d(np.concatenate([run.path for run in self._runs]), self.slots)
        transfers, table = [], [self.slots]
        for pool in self._pools:
            rows = np.flatnonzero(pool.owns(self.slots))
            table.append(earlier[pool.owns(earlier)])
            indices = rows, pool.locate(self.slots[rows]), pool.locate(table[-1])
            transfers.append(_Transfer(pool, *(upload(index, device) for index in indices)))
        table_slots = np.concatenate(table)
        blocks = cut(self._runs, self._block_tokens)
        return transfers, [_Queries(runs, table_slots, device) for runs in blocks]


def _positions(runs: list[TokenRun]) -> Ints:
    return np.concatenate([np.arange(run.start, len(run.path)) for run in runs])


def _attend(
    layer: Attention,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    block: _Queries,
) -> torch.Tensor:
    keys, values = (states.index_select(0, block.rows).transpose(0, 1) for states in (keys, values))
    visible = block.visible(layer.window)
    grouped = queries.unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3)  # [kv, group, tokens, dim]
    group = grouped.shape[1]
    output: torch.Tensor
    if layer.softcap:  # which no fused kernel of torch applies
        scores = layer.scores((grouped * layer.scaling).flatten(1, 2), keys)
        scores.unflatten(1, (group, -1)).masked_fill_(~visible, HIDDEN_SCORE)
        output = (scores.softmax(-1).to(values.dtype) @ values).unflatten(1, (group, -1))
    else:
        # Expanded views, because with `enable_gqa` and a mask CUDA may leave its fused kernels.
        keys, values = (states[:, None].expand(-1, group, -1, -1) for states in (keys, values))
        output = scaled_dot_product_attention(grouped, keys, values, visible, scale=layer.scaling)
    return output.permute(2, 0, 1, 3).flatten(1, 2)
