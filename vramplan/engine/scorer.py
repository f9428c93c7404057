"""The precompute engine: log-probs of both answers of many pairs, packed as a tree of tokens."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vramplan.core.work import PairLogps, PairRequest, RowError
from vramplan.engine import plain
from vramplan.engine.backend import Ints
from vramplan.engine.base import LOOK_AHEAD_ROWS, NOT_FINITE, TorchEngine
from vramplan.engine.pools import SharedPool
from vramplan.engine.prefill import Prefill, TokenRun
from vramplan.engine.prefix_tree import Node, PrefixTree
from vramplan.frameworks.builtin.layout import (
    HEAD_TILE_ROWS,
    longest_sequence_tokens,
    pair_tokens,
    precompute_cache_tokens,
)


@dataclass(frozen=True)
class _PairPaths:
    """A pair as three paths of the tree. A token is an input only if it has a successor."""

    row: int
    context: Node  # the start of the prompt, whose hidden states predict nothing that is scored
    answers: tuple[Node, Node]
    targets: tuple[Ints, Ints]

    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(self.answers[0].path() + self.answers[1].path()))


_PATHS_OF_A_PAIR = 3  # Its context and its two answers.


class Scorer(TorchEngine):
    """The precompute engine. A pass takes whole pairs; only a shared context outlives it."""

    def _start(self) -> None:
        settings = self.job.settings
        self._pool = SharedPool(precompute_cache_tokens(settings), 0)
        self._tree = PrefixTree(self._pool.release)
        self._waiting: deque[_PairPaths] = deque()

    def _rows_to_hold(self) -> int:
        settings = self.job.settings
        pairs_per_pass = math.ceil(settings.max_num_batched_tokens / pair_tokens(settings))
        return pairs_per_pass + max(LOOK_AHEAD_ROWS, pairs_per_pass)

    def _problem(self, request: PairRequest) -> str | None:
        answers = request.chosen_ids, request.rejected_ids
        most = self._model.max_positions
        problems = (self._token_problem(request.prompt_ids + answer, most) for answer in answers)
        return next(filter(None, problems), None)

    def _length(self, request: PairRequest) -> int:
        return len(request.prompt_ids) + max(len(request.chosen_ids), len(request.rejected_ids))

    def _planned_length(self) -> int:
        return longest_sequence_tokens(self.job.settings)

    def _enqueue(self, request: PairRequest) -> None:
        prompt, first_target = request.prompt_ids, max(len(request.prompt_ids), 1)
        chosen, rejected = (
            np.array(prompt + a) for a in (request.chosen_ids, request.rejected_ids)
        )
        context = self._tree.insert(chosen[: first_target - 1])
        answers = self._tree.insert(chosen[:-1]), self._tree.insert(rejected[:-1])
        targets = chosen[first_target:], rejected[first_target:]
        self._waiting.append(_PairPaths(request.row, context, answers, targets))

    def _packed_step(self) -> None:
        pairs, nodes = self._take_pairs()
        for pair, logps in zip(pairs, self._score(pairs, nodes), strict=True):
            self._record(pair.row, *logps)
        self.model_tokens += sum(len(node.tokens) for node in nodes)

    def _take_pairs(self) -> tuple[list[_PairPaths], list[Node]]:
        """As many pairs as the token budget holds, one at least, and the nodes to compute."""
        pairs: list[_PairPaths] = []
        nodes: dict[Node, None] = {}
        room = self.job.settings.max_num_batched_tokens
        while self._waiting:
            pair = self._waiting[0]
            needed = [n for n in pair.nodes() if n.slots is None or n.end > pair.context.end]
            room -= sum(len(node.tokens) for node in needed if node not in nodes)
            if room < 0 and pairs:
                break
            nodes |= dict.fromkeys(needed)
            pairs.append(self._waiting.popleft())
        return pairs, list(nodes)

    def _score(self, pairs: list[_PairPaths], nodes: list[Node]) -> list[list[float]]:
        passing = self._give_slots(pairs, nodes)
        runs = [TokenRun(node.tokens, node.path_slots()) for node in nodes]
        answers = [(pair.context.end, leaf) for pair in pairs for leaf in pair.answers]
        predictors = np.concatenate([leaf.path_slots()[start:] for start, leaf in answers])
        targets = [each for pair in pairs for each in pair.targets]
        for node in passing:
            node.slots = None
        logps = np.zeros(0)
        if runs:
            logps = self._logps(runs, predictors, np.concatenate(targets))
        self._tree.remove(*(leaf for pair in pairs for leaf in (pair.context, *pair.answers)))
        answer_of_token = np.arange(len(targets)).repeat([len(each) for each in targets])
        sums = np.bincount(answer_of_token, logps, len(targets))
        return [[float(chosen), float(rejected)] for chosen, rejected in sums.reshape(-1, 2)]

    def _give_slots(self, pairs: list[_PairPaths], nodes: list[Node]) -> list[Node]:
        """Store shared contexts while there is room. Returns the nodes that are not stored."""
        contexts = {node for pair in pairs for node in pair.context.path()}
        passing, next_slot = [], self._pool.end_slot
        for node in nodes:
            self._tree.forget(node)
            if node in contexts and node.users > _PATHS_OF_A_PAIR:
                node.slots = self._pool.allocate(node.positions)
            if node.slots is None:
                node.slots = np.arange(next_slot, next_slot + len(node.tokens))
                next_slot += len(node.tokens)
                passing.append(node)
        return passing

    def _logps(self, runs: list[TokenRun], predictors: Ints, targets: Ints) -> NDArray[np.float64]:
        """The log-prob of each target, after the token in the slot beside it."""
        model = self._model
        prefill = Prefill(runs, [self._pool], model.chunks.attention_tokens)
        hidden_states = model.hidden_states(prefill)
        by_slot = np.argsort(prefill.slots)
        rows = by_slot[np.searchsorted(prefill.slots, predictors, sorter=by_slot)]
        return model.head.logps(hidden_states, rows, targets)

    def _plain_step(self) -> None:
        request = self._plain.popleft()
        self._record(request.row, *self._score_plainly(request))
        self.model_tokens += len(2 * request.prompt_ids + request.chosen_ids + request.rejected_ids)

    def _score_plainly(self, request: PairRequest) -> list[float]:
        answers = request.chosen_ids, request.rejected_ids
        return [plain.answer_logp(self._model, request.prompt_ids, answer) for answer in answers]

    def _record(self, row: int, chosen: float, rejected: float) -> None:
        is_finite = math.isfinite(chosen + rejected)
        self._finish(PairLogps(row, chosen, rejected) if is_finite else RowError(row, NOT_FINITE))

    def _stress(self, longest: PairRequest) -> None:
        if not self._is_packed(longest):
            self._score_plainly(longest)
            return
        # A full pass of such pairs, but no fuller than the budget or one of them.
        sequence = np.array(
            longest.prompt_ids + max(longest.chosen_ids, longest.rejected_ids, key=len)
        )
        one_pair = len(longest.prompt_ids + longest.chosen_ids + longest.rejected_ids)
        slots = self._pool.end_slot + np.arange(
            max(self.job.settings.max_num_batched_tokens, one_pair)
        )
        paths = np.split(slots, range(len(sequence), len(slots), len(sequence)))
        scored = slots[:HEAD_TILE_ROWS]
        runs = [TokenRun(sequence[: len(path)], path) for path in paths]
        self._logps(runs, scored, np.zeros_like(scored))
