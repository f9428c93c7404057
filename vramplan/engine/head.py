"""The output head, applied only where logits are needed and never to everything at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vramplan.engine.backend import Ints, upload
from vramplan.engine.products import Product
from vramplan.frameworks.builtin.layout import HEAD_TILE_ROWS


class OutputHead:
    """A model's last layer. Logits are fp32, and scaled or capped as its own forward does."""

    def __init__(self, module: Any, tile_elements: int, multiply: Product) -> None:
        self._multiply = multiply
        self._layer = module.get_output_embeddings()
        # A multimodal model's own head neither scales nor caps, whatever its text config says.
        self._model_type = module.config.model_type
        self._config = module.config.get_text_config()
        self._tile_elements = tile_elements
        # An adapter or a quantised layer can only be called whole.
        self._can_slice = type(self._layer) is torch.nn.Linear and self._layer.bias is None

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self._can_slice and hidden_states.is_cpu:
            return self._finish(self._multiply(hidden_states, self._layer.weight, None))
        return self._finish(self._layer(hidden_states))

    def logps(self, hidden_states: torch.Tensor, rows: Ints, tokens: Ints) -> NDArray[np.float64]:
        """The log-prob of each token after the hidden state beside it in `rows`."""
        logps = np.zeros(len(tokens))
        needed, row_of_token = np.unique(rows, return_inverse=True)
        order = np.argsort(row_of_token)
        whole_rows = max(1, self._tile_elements // self._config.vocab_size)
        size = HEAD_TILE_ROWS if self._can_slice else whole_rows
        chunks = []
        for first in range(0, len(needed), size):
            start, end = np.searchsorted(row_of_token, [first, first + size], sorter=order)
            picks = np.stack([row_of_token[order[start:end]] - first, tokens[order[start:end]]])
            states = hidden_states[upload(needed[first : first + size], hidden_states.device)]
            chunks.append(self._pick(states, picks))
        if chunks:
            logps[order] = torch.cat(chunks).cpu().numpy()
        return logps

    def _pick(self, states: torch.Tensor, picks: Ints) -> torch.Tensor:
        """Log-softmax at [2, picks] (row, token), one tile of the vocabulary at a time."""
        device = self._layer.weight.device
        rows, tokens = upload(picks, device)
        picked = torch.zeros_like(rows, dtype=torch.float32)
        log_sums = []
        for logits in self._tiles(states.to(device)):
            width = logits.shape[1]
            picked = torch.where(tokens >= 0, logits[rows, tokens.clamp(0, width - 1)], picked)
            tokens = tokens - width
            largest = logits.amax(-1, keepdim=True)
            log_sums.append(logits.sub_(largest).exp_().sum(-1, keepdim=True).log_() + largest)
            del logits  # before the next tile is made
        return picked - torch.cat(log_sums, 1).logsumexp(1)[rows]

    def _tiles(self, states: torch.Tensor) -> Iterator[torch.Tensor]:
        """The logits, by parts of the vocabulary: faster matmuls than few rows against all."""
        if not self._can_slice:
            yield self.logits(states)
            return
        for weights in self._layer.weight.split(max(1, self._tile_elements // len(states))):
            yield self._finish(self._multiply(states, weights, None))

    def _finish(self, logits: torch.Tensor) -> torch.Tensor:
        config = self._config
        if self._model_type == "granite":
            logits /= config.logits_scaling
        elif self._model_type == "cohere":
            logits *= config.logit_scale
        elif self._model_type in ("gemma2", "gemma3_text") and config.final_logit_softcapping:
            logits.div_(config.final_logit_softcapping).tanh_().mul_(config.final_logit_softcapping)
        return logits.float()
