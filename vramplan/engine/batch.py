"""The sequences in flight, as arrays, so that a decode step has no loop over them."""

import numpy as np
import torch

from vramplan.core import Settings
from vramplan.engine.backend import Ints, upload
from vramplan.engine.model import Model
from vramplan.engine.sampling import Sampler, streams


class InFlight:
    """The running sequences. Each is an index into these arrays, and keeps it until it ends."""

    def __init__(self, size: int, most_tokens: int, settings: Settings, model: Model) -> None:
        self._seed = settings.seed
        self._sampler = Sampler.of(settings, model.chunks.sort_elements)
        self.is_running = np.zeros(size, bool)
        self.rows = np.zeros(size, np.int64)
        self.samples = np.zeros(size, np.int64)
        self.keys = np.zeros(size, np.uint64)
        self.inputs = np.zeros(size, np.int64)
        self.positions = np.zeros(size, np.int64)
        self.counts = np.zeros(size, np.int64)
        self.limits = np.zeros(size, np.int64)
        self.tokens = np.zeros((size, most_tokens), np.int64)
        self.logps = np.zeros((size, most_tokens), np.float32) if settings.logprobs else None
        self._has_occurred: torch.Tensor | None = None  # Made by the first step, on its device.
        self._unmarked_prompts: dict[int, list[int]] = {}

    def running(self) -> Ints:
        return np.flatnonzero(self.is_running)

    def free(self) -> Ints:
        return np.flatnonzero(~self.is_running)

    def start(
        self, sequences: Ints, row: int, samples: list[int], prompt: list[int], limit: int
    ) -> None:
        """Start a row's samples from its prompt's last token, so that prefill needs no logits."""
        self.is_running[sequences] = True
        self.rows[sequences] = row
        self.samples[sequences] = samples
        self.keys[sequences] = streams(self._seed, self.rows[sequences], self.samples[sequences])
        self.inputs[sequences] = prompt[-1]
        self.positions[sequences] = len(prompt) - 1
        self.counts[sequences] = 0
        self.limits[sequences] = limit
        self._unmarked_prompts |= dict.fromkeys(sequences.tolist(), prompt)

    def draw(self, sequences: Ints, logits: torch.Tensor) -> None:
        """Append a token to each sequence. Its row of `logits` is overwritten."""
        steps = self.counts[sequences]
        logps = None if self.logps is None else logits.log_softmax(-1)
        if self._sampler.repetition_penalty != 1:
            self._sampler.penalise(logits, self._occurred(sequences, logits))
        tokens = self._sampler.draw(logits, self.keys[sequences], steps)
        if self.logps is not None and logps is not None:
            picked = logps.gather(1, upload(tokens.clip(min=0)[:, None], logps.device))
            self.logps[sequences, steps] = picked[:, 0].cpu().numpy()
        self.tokens[sequences, steps] = self.inputs[sequences] = tokens
        self.counts[sequences] += 1
        self.positions[sequences] += 1

    def _occurred(self, sequences: Ints, logits: torch.Tensor) -> torch.Tensor:
        """For each sequence, which tokens its prompt and its completion have."""
        device = logits.device
        if self._has_occurred is None:
            self._has_occurred = logits.new_zeros(len(self.rows), logits.shape[1], dtype=torch.bool)
        while self._unmarked_prompts:
            sequence, prompt = self._unmarked_prompts.popitem()
            self._has_occurred[sequence].zero_().index_fill_(0, upload(np.array(prompt), device), 1)
        rows, latest = upload(np.stack([sequences, self.inputs[sequences]]), device)
        self._has_occurred[rows, latest] = True
        return self._has_occurred[rows]
