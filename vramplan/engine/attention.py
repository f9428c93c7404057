"""The function that transformers calls in each layer, in place of its own attention."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from vramplan.engine.backend import Ints, fp32_product
from vramplan.engine.pools import KeysValues

IMPLEMENTATION = "vramplan"

# Finite, so that a query which sees nothing of a page gets weight 0 there and not NaN.
HIDDEN_SCORE = -1e30


@dataclass(frozen=True)
class Attention:
    """How one layer attends, as the model itself passes it."""

    index: int
    scaling: float
    window: int | None
    softcap: float | None

    def scores(self, scaled_queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Scores in fp32, [batch, queries, keys], of [batch, queries, dim] and like keys."""
        scores = fp32_product(scaled_queries, keys.mT)
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores


class Pass(Protocol):
    """One trip through the model: tokens packed in one row, and what each may attend to."""

    tokens: Ints
    positions: Ints

    def attend(self, layer: Attention, queries: torch.Tensor, states: KeysValues) -> torch.Tensor:
        """One layer's output: [tokens, heads, dim] like the queries. States have the kv heads."""


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed_pass: Pass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    layer = Attention(module.layer_idx, scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    queries, keys, values = (states[0].transpose(0, 1) for states in (query, key, value))
    return packed_pass.attend(layer, queries, (keys, values))[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
