"""The precompute engine: the log-probs of both answers of each pair."""

import math

import numpy as np
import torch

from vramplan.core.work import PairLogps, PairRequest, parts_of
from vramplan.engine import plain
from vramplan.engine.backend import Ints
from vramplan.engine.tree_engine import Branches, TreeEngine
from vramplan.frameworks.builtin.layout import HEAD_TILE_ROWS


class Scorer(TreeEngine):
    def _enqueue(self, request: PairRequest) -> None:
        """A token is an input only if it has a successor."""
        prompt, answers = parts_of(request)
        inputs = [np.array(prompt + answer)[:-1] for answer in answers]
        self._wait(request, max(len(prompt), 1) - 1, [inputs])

    def _read(self, taken: list[Branches], hidden_states: torch.Tensor, rows: list[Ints]) -> None:
        targets = [
            np.array(each.request.prompt_ids + answer, np.int64)[each.context.end + 1 :]
            for each in taken
            for answer in parts_of(each.request)[1]
        ]
        logps = self._model.head.logps(hidden_states, np.concatenate(rows), np.concatenate(targets))
        answer_of_token = np.arange(len(targets)).repeat([len(each) for each in targets])
        sums = np.bincount(answer_of_token, logps, len(targets)).reshape(-1, 2)
        for each, (chosen, rejected) in zip(taken, sums, strict=True):
            self._record(each.request.row, float(chosen), float(rejected), packed=True)

    def _plain_step(self) -> None:
        request = self._plain.popleft()
        chosen, rejected = self._score_plainly(request)
        self._record(request.row, chosen, rejected, packed=False)
        self.model_tokens += len(2 * request.prompt_ids + request.chosen_ids + request.rejected_ids)

    def _score_plainly(self, request: PairRequest) -> list[float]:
        prompt, answers = parts_of(request)
        return [plain.answer_logp(self._model, prompt, answer) for answer in answers]

    def _record(self, row: int, chosen: float, rejected: float, *, packed: bool) -> None:
        if math.isfinite(chosen + rejected):
            self._finish(PairLogps(row, chosen, rejected))
        else:
            self._was_not_finite(row, packed=packed)

    def _stress(self, longest: PairRequest) -> None:
        if not self._is_packed(longest):
            self._score_plainly(longest)
            return
        one_pair = len(longest.prompt_ids + longest.chosen_ids + longest.rejected_ids)
        hidden_states = self._fullest_pass(longest, one_pair)
        rows = np.arange(min(HEAD_TILE_ROWS, len(hidden_states)))
        self._model.head.logps(hidden_states, rows, np.zeros_like(rows))
