"""The fallback: transformers' own forward and `generate`, with our sampling and stops."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from vramplan.engine.backend import Bools, Ints, upload
from vramplan.engine.model import Model
from vramplan.engine.sampling import Sampler, Streams
from vramplan.engine.stops import Stops


def can_pad(model: Model) -> bool:
    """Whether padding on the left and longer neighbours leave a sequence's result alone."""
    takes = inspect.signature(model.module.forward).parameters
    rope = getattr(model.config, "rope_parameters", None) or {}
    is_steady = rope.get("rope_type") != "longrope"
    return "attention_mask" in takes and "position_ids" in takes and is_steady


class _Steering:
    """Leaves `generate` one token to choose in each row: the one that our sampler drew."""

    def __init__(self, sampler: Sampler, stops: Stops, keys: Streams, most_tokens: int) -> None:
        self._sampler, self._stops, self._keys = sampler, stops, keys
        self.tokens = np.zeros((len(keys), most_tokens), np.int64)
        self.counts = np.zeros(len(keys), np.int64)
        self._ended: Bools = np.zeros(len(keys), bool)

    def choose(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        drawn = self._sampler.draw(scores, self._keys, self.counts)
        rows = np.flatnonzero(~self._ended)
        self.tokens[rows, self.counts[rows]] = drawn[rows]
        self.counts[rows] += 1
        self._ended[rows] = self._stops.have_ended(self.tokens, rows, self.counts[rows])
        return scores.zero_().scatter_(1, upload(drawn.clip(min=0)[:, None], scores.device), 1)

    def have_ended(self, input_ids: torch.Tensor, scores: Any, **unused: Any) -> torch.Tensor:
        return upload(self._ended, input_ids.device)


def generate(
    model: Model,
    prompts: Sequence[list[int]],
    most_tokens: int,
    keys: Streams,
    sampler: Sampler,
    stops: Stops,
) -> list[Ints]:
    """The new tokens of each prompt."""
    lengths = np.array([len(prompt) for prompt in prompts])
    is_real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
    input_ids = np.zeros(is_real.shape, np.int64)
    input_ids[is_real] = np.concatenate(prompts)
    steering = _Steering(sampler, stops, keys, most_tokens)
    module = model.plain()
    # `generate` fills in what it is not told from here: penalties, top-k, beams.
    module.generation_config = GenerationConfig()
    module.generate(
        input_ids=upload(input_ids, model.device),
        attention_mask=upload(is_real, model.device).long(),
        max_new_tokens=most_tokens,
        do_sample=False,
        logits_processor=[steering.choose],
        stopping_criteria=[steering.have_ended],
    )
    return [row[:count] for row, count in zip(steering.tokens, steering.counts, strict=True)]


def answer_logp(model: Model, prompt: list[int], answer: list[int]) -> float:
    """The sum of the answer's log-probs. A sequence's first token has none."""
    tokens = upload(np.array(prompt + answer), model.device)
    first = max(len(prompt), 1)
    if first >= len(tokens):
        return 0.0
    logits = model.plain()(input_ids=tokens[None], use_cache=False).logits[0, first - 1 : -1]
    rows = max(1, model.chunks.head_elements // model.vocab_size)
    chunks = zip(logits.split(rows), tokens[first:, None].split(rows), strict=True)
    logps = [chunk.float().log_softmax(-1).gather(1, targets) for chunk, targets in chunks]
    return float(torch.cat(logps).sum())
