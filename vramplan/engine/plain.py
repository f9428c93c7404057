"""The fallback: transformers' own forward and `generate`, with our sampling and stops."""

import inspect
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from transformers import GenerationConfig

from vramplan.engine.backend import upload
from vramplan.engine.batch import InFlight
from vramplan.engine.model import Model
from vramplan.engine.stops import Stops


def can_pad(model: Model) -> bool:
    """Whether padding on the left and longer neighbours leave a sequence's result alone."""
    takes = inspect.signature(model.module.forward).parameters
    rope = getattr(model.config, "rope_parameters", None) or {}
    is_steady = rope.get("rope_type") != "longrope"
    return "attention_mask" in takes and "position_ids" in takes and is_steady


class _Steering:
    """Leaves `generate` one token to choose in each row: the one that our sampler drew."""

    def __init__(self, batch: InFlight, stops: Stops) -> None:
        self._batch, self._stops = batch, stops

    def choose(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        batch, rows = self._batch, self._batch.running()
        batch.draw(
            rows, scores if len(rows) == len(scores) else scores[upload(rows, scores.device)]
        )
        batch.is_running[rows] = ~self._stops.have_ended(batch.tokens, rows, batch.counts[rows])
        drawn = upload(batch.inputs.clip(min=0)[:, None], scores.device)
        return scores.zero_().scatter_(1, drawn, 1)

    def have_ended(self, input_ids: torch.Tensor, scores: Any, **unused: Any) -> torch.Tensor:
        return upload(~self._batch.is_running, input_ids.device)


def generate(model: Model, prompts: Sequence[list[int]], batch: InFlight, stops: Stops) -> None:
    """Run the batch to its end. It has one started sequence for each prompt."""
    lengths = np.array([len(prompt) for prompt in prompts])
    is_real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
    input_ids = np.zeros(is_real.shape, np.int64)
    input_ids[is_real] = np.concatenate(prompts)
    steering = _Steering(batch, stops)
    module = model.plain()
    # `generate` fills in what it is not told from here: penalties, top-k, beams.
    module.generation_config = GenerationConfig()
    module.generate(
        input_ids=upload(input_ids, model.device),
        attention_mask=upload(is_real, model.device).long(),
        max_new_tokens=batch.tokens.shape[1],
        do_sample=False,
        logits_processor=[steering.choose],
        stopping_criteria=[steering.have_ended],
    )


def logits(model: Model, tokens: list[int]) -> torch.Tensor:
    """One sequence's: for each token, or from a reward model for the whole."""
    output = model.plain()(input_ids=upload(np.array([tokens]), model.device), use_cache=False)
    return cast(torch.Tensor, output.logits[0])


def answer_logp(model: Model, prompt: list[int], answer: list[int]) -> float:
    """The sum of the answer's log-probs. A sequence's first token has none."""
    tokens = upload(np.array(prompt + answer), model.device)
    first = max(len(prompt), 1)
    if first >= len(tokens):
        return 0.0
    predicting = logits(model, prompt + answer)[first - 1 : -1]
    rows = max(1, model.chunks.head_elements // model.vocab_size)
    chunks = zip(predicting.split(rows), tokens[first:, None].split(rows), strict=True)
    logps = [chunk.float().log_softmax(-1).gather(1, targets) for chunk, targets in chunks]
    return float(torch.cat(logps).sum())
