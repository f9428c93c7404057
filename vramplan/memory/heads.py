"""Output heads: what turning hidden states into a loss costs, which differs most by framework."""

import math
from dataclasses import dataclass

from vramplan.memory.layers import logits_bytes
from vramplan.memory.passes import Trainer
from vramplan.memory.weights import BF16, FP32

# TRL's chunk sizes.
_TILE_TOKENS = 4096
_TILE_COLUMNS = 32768
# Without Triton a tile is folded with whole-tile operations: fp32 temporaries and boolean masks.
_TORCH_FORWARD_BYTES = 4 * FP32 + 2
_TORCH_BACKWARD_BYTES = 7 * FP32 + 1


@dataclass(frozen=True)
class ChunkedHead:
    """TRL's head from 1.15: logits exist one tile at a time, and are recomputed for backward."""

    trainer: Trainer
    written_only: bool
    """Leave out the buffer's columns beyond a small vocabulary: never written, never resident."""

    def forward(self, tokens: int) -> float:
        return self._tile(tokens, _TORCH_FORWARD_BYTES) + self._hidden_copies(tokens)

    def backward(self, tokens: int) -> float:
        trainer = self.trainer
        softcap_bytes = FP32 if trainer.shape.logit_softcap else 0
        hidden_gradient = tokens * trainer.shape.hidden_size * FP32
        weight_gradient = trainer.head_parameters * FP32
        tile = self._tile(tokens, _TORCH_BACKWARD_BYTES + softcap_bytes)
        # The weight's gradient is summed in fp32, then copied into a narrower weight's type.
        stream_bytes = trainer.layer.stream_bytes
        narrowed = trainer.head_parameters * stream_bytes if stream_bytes < FP32 else 0
        folding = max(tile, self._tile(tokens, 0) + narrowed, self._widened_product(tokens))
        return self._hidden_copies(tokens) + hidden_gradient + weight_gradient + folding

    def largest_block(self, tokens: int) -> float:
        return max(self._tile(tokens, 0), self.trainer.head_parameters * FP32)

    def _tile(self, tokens: int, torch_bytes: int) -> int:
        layer = self.trainer.layer
        rows, columns = min(tokens, _TILE_TOKENS), min(layer.shape.vocab_size, _TILE_COLUMNS)
        buffer = rows * (columns if self.written_only else _TILE_COLUMNS) * layer.compute_bytes
        cast_weight = layer.autocast * columns * layer.shape.hidden_size * layer.compute_bytes
        temporaries = rows * columns * torch_bytes if layer.on_cpu else 0
        return buffer + cast_weight + temporaries

    def _widened_product(self, tokens: int) -> int:
        """The CPU has no 16-bit product with an fp32 result, so both factors are widened first."""
        layer = self.trainer.layer
        if not layer.on_cpu or layer.compute_bytes == FP32:
            return 0
        columns = min(layer.shape.vocab_size, _TILE_COLUMNS)
        return self._tile(tokens, FP32) + columns * layer.shape.hidden_size * FP32

    def _hidden_copies(self, tokens: int) -> int:
        """One tile's hidden states in the compute type."""
        layer = self.trainer.layer
        rows = min(tokens, _TILE_TOKENS)
        return rows * layer.shape.hidden_size * layer.compute_bytes if layer.autocast else 0


@dataclass(frozen=True)
class ScoreHead:
    """A reward model's single column; only the hidden states' gradient is of any size."""

    trainer: Trainer

    def forward(self, tokens: int) -> float:
        return 0

    def backward(self, tokens: int) -> float:
        return tokens * self.trainer.shape.hidden_size * FP32

    def largest_block(self, tokens: int) -> float:
        return 0


@dataclass(frozen=True)
class LogitsHead:
    """A head that makes whole rows of logits. Sizes are bytes for each logit.

    The defaults are transformers' own loss: the logits, their fp32 copy and its log-softmax going
    forward, and the log-softmax with two gradients going back.
    """

    trainer: Trainer
    forward_bytes: float = BF16 + 2 * FP32
    backward_bytes: float = 3 * FP32
    widest_bytes: int = FP32
    scored_share: float = 1
    """Of the tokens, those that get logits."""
    most_rows: float = math.inf
    """Where the loss takes the rows a chunk at a time."""

    def forward(self, tokens: int) -> float:
        return self._logits(tokens, self.forward_bytes)

    def backward(self, tokens: int) -> float:
        weight_gradient = self.trainer.head_parameters * self.trainer.layer.compute_bytes
        if self.most_rows < math.inf:  # Each chunk's gradient is added to those before it.
            return self._logits(tokens, self.backward_bytes) + 2 * weight_gradient
        # The logits' fp32 tensors are gone by the time that the weight's gradient is made.
        product = self._logits(tokens, self.trainer.layer.compute_bytes) + weight_gradient
        return max(self._logits(tokens, self.backward_bytes), product)

    def largest_block(self, tokens: int) -> float:
        return logits_bytes(self.trainer.shape, self._rows(tokens), self.widest_bytes)

    def _rows(self, tokens: int) -> float:
        return min(self.most_rows, self.scored_share * tokens)

    def _logits(self, tokens: int, element_bytes: float) -> float:
        """With the tanh that a soft cap saves, and autocast's copy of the weight."""
        layer, shape = self.trainer.layer, self.trainer.shape
        capped_bytes = layer.compute_bytes if shape.logit_softcap else 0
        cast_weight = layer.autocast * shape.vocab_size * shape.hidden_size * layer.compute_bytes
        return logits_bytes(shape, self._rows(tokens), element_bytes, capped_bytes) + cast_weight


def liger_head(trainer: Trainer, tokens: int) -> LogitsHead:
    """Liger's fused cross-entropy: chunks as large as the hidden states, overwritten in place."""
    chunks = math.ceil(trainer.shape.vocab_size / trainer.shape.hidden_size)
    rows = 2 ** math.ceil(math.log2(math.ceil(tokens / chunks)))
    element_bytes = trainer.layer.compute_bytes
    return LogitsHead(trainer, 2 * element_bytes, 2 * element_bytes, element_bytes, most_rows=rows)
