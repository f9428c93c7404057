"""Forward passes over answers that are packed as a tree, so that a token is computed once."""

import math
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vramplan.core.work import PairRequest, ScoreRequest, length_tokens, parts_of
from vramplan.engine.backend import Ints
from vramplan.engine.base import LOOK_AHEAD_ROWS, TorchEngine
from vramplan.engine.pools import SharedPool
from vramplan.engine.prefill import Prefill, TokenRun
from vramplan.engine.prefix_tree import Node, PrefixTree
from vramplan.frameworks.builtin.layout import (
    context_cache_tokens,
    longest_sequence_tokens,
    row_tokens,
)


@dataclass(frozen=True)
class Branches:
    """Answers of one row that go through the model together, as paths of the tree."""

    request: Any
    context: Node
    """The start of the prompt, whose hidden states are not read."""
    leaves: tuple[Node, ...]
    paths_of_row: int

    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(node for leaf in self.leaves for node in leaf.path()))


class TreeEngine(TorchEngine):
    """A pass takes whole `Branches`. Only a context that others still need outlives it."""

    def _start(self) -> None:
        self._pool = SharedPool(context_cache_tokens(self.job), 0)
        self._tree = PrefixTree(self._pool.release)
        self._waiting: deque[Branches] = deque()

    def _rows_to_hold(self) -> int:
        rows_per_pass = math.ceil(self.job.settings.max_num_batched_tokens / row_tokens(self.job))
        return rows_per_pass + max(LOOK_AHEAD_ROWS, rows_per_pass)

    def _problem(self, request: PairRequest | ScoreRequest) -> str | None:
        prompt, answers = parts_of(request)
        problems = (self._token_problem(prompt + a, self._model.max_positions) for a in answers)
        return next(filter(None, problems), None)

    def _length(self, request: PairRequest | ScoreRequest) -> int:
        return length_tokens(request)

    def _planned_length(self) -> int:
        return longest_sequence_tokens(self.job)

    def _wait(self, request: Any, context_tokens: int, groups: list[list[Ints]]) -> None:
        """Queue a row's sequences. Those of one group share a pass."""
        paths = len(groups) + sum(map(len, groups))
        for group in groups:
            context = self._tree.insert(group[0][:context_tokens])
            leaves = tuple(map(self._tree.insert, group))
            self._waiting.append(Branches(request, context, leaves, paths))

    def _packed_step(self) -> None:
        taken, nodes = self._take()
        passing = self._give_slots(taken, nodes)
        runs = [TokenRun(node.tokens, node.path_slots()) for node in nodes]
        read = [leaf.path_slots()[each.context.end :] for each in taken for leaf in each.leaves]
        for node in passing:
            node.slots = None
        self._read(taken, *self._pass(runs, read))
        self._tree.remove(*(leaf for each in taken for leaf in (each.context, *each.leaves)))
        self.model_tokens += sum(len(node.tokens) for node in nodes)

    def _take(self) -> tuple[list[Branches], list[Node]]:
        """As many as the token budget holds, one at least, and the nodes to compute."""
        taken: list[Branches] = []
        nodes: dict[Node, None] = {}
        room = self.job.settings.max_num_batched_tokens
        while self._waiting:
            first = self._waiting[0]
            needed = [n for n in first.nodes() if n.slots is None or n.end > first.context.end]
            room -= sum(len(node.tokens) for node in needed if node not in nodes)
            if room < 0 and taken:
                break
            nodes |= dict.fromkeys(needed)
            taken.append(self._waiting.popleft())
        return taken, list(nodes)

    def _give_slots(self, taken: list[Branches], nodes: list[Node]) -> list[Node]:
        """Store, while there is room, what several rows or the next answer start with.

        Returns the nodes that are not stored.
        """
        lasting = {n for each in taken for n in each.context.path() if n.users > each.paths_of_row}
        lasting.update(self._waiting[0].context.path() if self._waiting else ())
        passing, next_slot = [], self._pool.end_slot
        for node in nodes:
            self._tree.forget(node)
            if node in lasting:
                node.slots = self._pool.allocate(node.positions)
            if node.slots is None:
                node.slots = np.arange(next_slot, next_slot + len(node.tokens))
                next_slot += len(node.tokens)
                passing.append(node)
        return passing

    def _pass(self, runs: list[TokenRun], read: list[Ints]) -> tuple[torch.Tensor, list[Ints]]:
        """The hidden states of the runs, and the rows in them of each list of slots."""
        if not runs:
            return torch.zeros(0), read
        prefill = Prefill(runs, [self._pool], self._model.chunks.attention_tokens)
        by_slot = np.argsort(prefill.slots)
        rows = [by_slot[np.searchsorted(prefill.slots, slots, sorter=by_slot)] for slots in read]
        return self._model.hidden_states(prefill), rows

    def _fullest_pass(self, longest: PairRequest | ScoreRequest, least_tokens: int) -> torch.Tensor:
        """The hidden states of a pass of such sequences, as full as the budget."""
        prompt, answers = parts_of(longest)
        sequence = np.array(prompt + max(answers, key=len))
        tokens = max(self.job.settings.max_num_batched_tokens, least_tokens)
        slots = self._pool.end_slot + np.arange(tokens)
        paths = np.split(slots, range(len(sequence), len(slots), len(sequence)))
        return self._pass([TokenRun(sequence[: len(path)], path) for path in paths], [])[0]

    @abstractmethod
    def _read(self, taken: list[Branches], hidden_states: torch.Tensor, rows: list[Ints]) -> None:
        """Take the results. `rows` has, for each leaf, its hidden states after the context."""
