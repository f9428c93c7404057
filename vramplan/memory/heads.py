"""Output heads: what turning hidden states into a loss costs, which differs most by framework."""

from dataclasses import dataclass

from vramplan.memory.layers import logits_bytes
from vramplan.memory.passes import Trainer
from vramplan.memory.weights import FP32

# TRL 1.20's chunk sizes.
_TILE_TOKENS = 4096
_TILE_COLUMNS = 32768
# Without Triton a tile is folded with whole-tile operations: fp32 temporaries and boolean masks.
_TORCH_FORWARD_BYTES = 4 * FP32 + 2
_TORCH_BACKWARD_BYTES = 7 * FP32 + 1


@dataclass(frozen=True)
class ChunkedHead:
    """TRL 1.20's fused head: logits exist one tile at a time, and are recomputed for backward."""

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


@dataclass(frozen=True)
class FullLogitsHead:
    """Logits for every token at once, widened to fp32 for the log-softmax."""

    trainer: Trainer

    def forward(self, tokens: int) -> float:
        """The logits, their fp32 copy and its log-softmax."""
        layer = self.trainer.layer
        return logits_bytes(layer.shape, tokens, layer.compute_bytes, FP32, FP32)

    def backward(self, tokens: int) -> float:
        """The logits and their log-softmax, and a gradient for each."""
        weight_gradient = self.trainer.head_parameters * self.trainer.layer.compute_bytes
        return logits_bytes(self.trainer.shape, tokens, *[FP32] * 4) + weight_gradient
