"""The score engine: a reward model's output for each answer, or a judge's expected rating."""

import math
from collections import defaultdict

import numpy as np
import torch

from vramplan.core.work import RATINGS, ScoreRequest, Scores
from vramplan.engine import plain
from vramplan.engine.backend import Ints, upload
from vramplan.engine.tree_engine import Branches, TreeEngine


class Rater(TreeEngine):
    """A row's answers may fall in different passes, with its prompt kept between them."""

    def _start(self) -> None:
        super()._start()
        self._scores: dict[int, list[float]] = defaultdict(list)

    def _enqueue(self, request: ScoreRequest) -> None:
        sequences = [self._to_the_end(request, answer) for answer in request.answers]
        context_tokens = min(len(request.prompt_ids), min(map(len, sequences)) - 1)
        self._wait(request, context_tokens, [[sequence] for sequence in sequences])

    def _to_the_end(self, request: ScoreRequest, answer: list[int]) -> Ints:
        """The tokens up to the one that is read. transformers' reward models skip a final pad."""
        tokens = np.array(request.prompt_ids + answer, np.int64)
        if request.rating_ids:
            return tokens
        real = np.flatnonzero(tokens != getattr(self._model.config, "pad_token_id", None))
        return tokens[: real.max(initial=0) + 1]

    def _read(self, taken: list[Branches], hidden_states: torch.Tensor, rows: list[Ints]) -> None:
        last_rows = np.array([each[-1] for each in rows])
        scores = self._of_states(hidden_states, last_rows, taken[0].request.rating_ids)
        for each, score in zip(taken, scores, strict=True):
            self._record(each.request, score, packed=True)

    def _of_states(
        self, hidden_states: torch.Tensor, rows: Ints, ratings: list[int]
    ) -> list[float]:
        if ratings:
            tokens = np.tile(ratings, len(rows))
            logps = self._model.head.logps(hidden_states, rows.repeat(len(ratings)), tokens)
            return _expected(torch.from_numpy(logps).view(len(rows), -1))
        rewards = self._model.module.score(hidden_states[upload(rows, hidden_states.device)])
        return list(rewards[:, 0].tolist())

    def _plain_step(self) -> None:
        request = self._plain.popleft()
        for answer in request.answers:
            self._record(request, self._score_plainly(request, answer), packed=False)
            self.model_tokens += len(request.prompt_ids) + len(answer)

    def _score_plainly(self, request: ScoreRequest, answer: list[int]) -> float:
        logits = plain.logits(self._model, request.prompt_ids + answer)
        if request.rating_ids:
            return _expected(logits[-1:, request.rating_ids])[0]
        return float(logits[0])

    def _record(self, request: ScoreRequest, score: float, *, packed: bool) -> None:
        self._scores[request.row].append(score)
        if len(self._scores[request.row]) == len(request.answers):
            row, scores = request.row, self._scores.pop(request.row)
            if all(map(math.isfinite, scores)):
                self._finish(Scores(row, scores))
            else:
                self._was_not_finite(row, packed=packed)

    def _stress(self, longest: ScoreRequest) -> None:
        if not self._is_packed(longest):
            self._score_plainly(longest, max(longest.answers, key=len))
            return
        hidden_states = self._fullest_pass(longest, self._length(longest))
        rows = np.arange(0, len(hidden_states), min(map(len, longest.answers)))
        self._of_states(hidden_states, rows, longest.rating_ids)


def _expected(rating_logits: torch.Tensor) -> list[float]:
    """For each row, the mean rating where the reply is known to be one."""
    chances = rating_logits.cpu().double().softmax(-1)
    return (chances @ torch.tensor(RATINGS, dtype=torch.float64)).tolist()
