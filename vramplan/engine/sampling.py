"""Exact nucleus sampling from counter-based random numbers, without sorting the vocabulary."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from vramplan.core import Settings
from vramplan.engine.backend import Ints, upload

Streams = NDArray[np.uint64]

CANDIDATES = 64  # Chosen. Any count is exact; it sets how often a whole row is sorted.
NO_TOKEN = -1
"""The token that is drawn from logits that are not finite."""
_IN_THE_TAIL = -2


def streams(seed: int, rows: Ints, samples: Ints) -> Streams:
    """A key for each (seed, row, sample). With a token's number it fixes that token's draw."""
    return _mix(_mix(_mix(np.zeros(len(rows), np.uint64), np.full(len(rows), seed)), rows), samples)


def uniforms(keys: Streams, steps: Ints) -> NDArray[np.float32]:
    """Two random numbers in [0, 1) for each sequence, as [sequences, 2]."""
    bits = _mix(keys[:, None], 2 * steps[:, None] + np.arange(2)) >> np.uint64(40)
    return bits.astype(np.float32) / np.float32(2**24)


def _mix(keys: Streams, counters: Ints) -> Streams:
    """Output number `counter` of SplitMix64 (Steele, Lea and Flood, 2014) seeded with `key`."""
    state = keys + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@dataclass(frozen=True)
class Sampler:
    """Picks a point in the nucleus's mass, and the token there, most likely tokens first.

    The point nearly always falls among the top `CANDIDATES`, and then the order of the others
    does not matter. Where those do not hold the whole nucleus, its mass is only known to be under
    top_p plus the last candidate's probability: the point is drawn under that bound, and drawn
    again if it turns out to lie past the nucleus. That is rejection sampling, and so exact.

    The order is transformers': the penalty, temperature, top-k, top-p, then min-p.
    """

    temperature: float
    top_p: float
    sort_elements: int
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1

    @classmethod
    def of(cls, settings: Settings, sort_elements: int) -> "Sampler":
        cuts = settings.top_k or 0, settings.min_p or 0, settings.repetition_penalty or 1
        return cls(settings.temperature, settings.top_p, sort_elements, *cuts)

    def penalise(self, logits: torch.Tensor, has_occurred: torch.Tensor) -> None:
        """Lower, in place, the logits of the tokens that each row's text has already."""
        rows, penalty = max(1, self.sort_elements // logits.shape[1]), self.repetition_penalty
        for some, occurred in zip(logits.split(rows), has_occurred.split(rows), strict=True):
            lowered = torch.where(some < 0, some * penalty, some / penalty)
            torch.where(occurred, lowered, some, out=some)

    def draw(self, logits: torch.Tensor, keys: Streams, steps: Ints) -> Ints:
        """A token for each row of fp32 logits, which are overwritten. Waits for the device once,
        and once more if a point lies past the candidates."""
        if self.temperature == 0:
            best, tokens = logits.max(-1)
            return _to_host(tokens.masked_fill_(~best.isfinite(), NO_TOKEN))
        random = upload(uniforms(keys, steps), logits.device)
        top, candidates = logits.topk(min(max(CANDIDATES, self.top_k), logits.shape[1]))
        if 0 < self.top_k < logits.shape[1]:
            least = top[:, self.top_k - 1, None].clone()
            for each in (logits, top):
                each.masked_fill_(each < least, -torch.inf)
        best = top[:, :1]
        weights, top = self._weights(logits, best), self._weights(top.clone(), best)
        total = weights.sum(-1, keepdim=True)
        threshold = self.top_p * total
        if self.min_p:  # The likeliest token weighs 1.
            for each in (weights, top):
                each.masked_fill_(each < self.min_p, 0)
            total = weights.sum(-1, keepdim=True)
        cumulative = top.cumsum(-1)
        is_covered = (cumulative[:, -1:] >= threshold) | (top.shape[1] == logits.shape[1])
        is_covered |= top[:, -1:] == 0
        bound = torch.minimum(threshold + top[:, -1:], total)
        points = random[:, :1] * torch.where(is_covered, _mass(cumulative, threshold), bound)
        tokens = candidates.gather(1, _rank(cumulative, points))
        tokens.masked_fill_(points >= cumulative[:, -1:], _IN_THE_TAIL)
        drawn = _to_host(tokens.masked_fill_(~total.isfinite(), NO_TOKEN)[:, 0])

        if len(rows := np.flatnonzero(drawn == _IN_THE_TAIL)):
            weights.scatter_(1, candidates, 0)
            known = weights, top, candidates, threshold, points, random[:, 1:]
            chunks = upload(rows, logits.device).split(max(1, self.sort_elements // len(weights.T)))
            tail = [_draw_in_full(*(each[chunk] for each in known)) for chunk in chunks]
            drawn[rows] = _to_host(torch.cat(tail))
        return drawn

    def _weights(self, logits: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
        """Probabilities times a constant, in place."""
        logits.sub_(best)
        if self.temperature != 1:
            logits.div_(max(self.temperature, torch.finfo(torch.float32).tiny))
        return logits.exp_()


def _draw_in_full(
    others: torch.Tensor,
    top: torch.Tensor,
    candidates: torch.Tensor,
    threshold: torch.Tensor,
    points: torch.Tensor,
    spare_random: torch.Tensor,
) -> torch.Tensor:
    """A token from whole rows. Candidates keep their order: a sort could break ties otherwise."""
    others, order = others.sort(descending=True, stable=True)
    cumulative = torch.cat([top, others], 1).cumsum_(-1)
    mass = _mass(cumulative, threshold)
    ranks = _rank(cumulative, torch.where(points < mass, points, spare_random * mass))
    count = top.shape[1]
    among_candidates = candidates.gather(1, ranks.clamp(max=count - 1))
    among_others = order.gather(1, (ranks - count).clamp(min=0))
    return torch.where(ranks < count, among_candidates, among_others)[:, 0]


def _mass(cumulative: torch.Tensor, threshold: torch.Tensor) -> torch.Tensor:
    """The mass of the fewest leading tokens which reach the threshold."""
    last = torch.searchsorted(cumulative, threshold).clamp_(max=cumulative.shape[1] - 1)
    return cumulative.gather(1, last)


def _rank(cumulative: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    return torch.searchsorted(cumulative, points, right=True).clamp_(max=cumulative.shape[1] - 1)


def _to_host(tokens: torch.Tensor) -> Ints:
    return tokens.cpu().numpy()
