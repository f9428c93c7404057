"""The sequences in flight, as arrays, so that a decode step has no loop over them."""

import numpy as np

from vramplan.engine.backend import Ints
from vramplan.engine.sampling import streams


class InFlight:
    """The running sequences. Each is an index into these arrays, and keeps it until it ends."""

    def __init__(self, size: int, most_tokens: int, seed: int) -> None:
        self._seed = seed
        self.is_running = np.zeros(size, bool)
        self.rows = np.zeros(size, np.int64)
        self.samples = np.zeros(size, np.int64)
        self.keys = np.zeros(size, np.uint64)
        self.inputs = np.zeros(size, np.int64)
        self.positions = np.zeros(size, np.int64)
        self.counts = np.zeros(size, np.int64)
        self.limits = np.zeros(size, np.int64)
        self.tokens = np.zeros((size, most_tokens), np.int64)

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

    def append(self, sequences: Ints, tokens: Ints) -> None:
        self.tokens[sequences, self.counts[sequences]] = self.inputs[sequences] = tokens
        self.counts[sequences] += 1
        self.positions[sequences] += 1
