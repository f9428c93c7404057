"""A transformers model as the engines use it: packed passes, or its own plain forward."""

import math
from typing import Any

import torch

from vramplan.engine.attention import IMPLEMENTATION, Pass
from vramplan.engine.backend import chunks_for, upload
from vramplan.engine.head import OutputHead
from vramplan.frameworks.builtin.layout import PACKED_MODEL_TYPES


class Model:
    """A loaded model. `packed_tokens` is the longest sequence that the packed path computes
    exactly; `why_plain` says why a longer one is left to transformers' own attention."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.config = module.config.get_text_config()
        embedding = module.get_input_embeddings().weight
        self.device: torch.device = embedding.device
        self.vocab_size: int = len(embedding)
        self.max_positions: float = getattr(self.config, "max_position_embeddings", 0) or math.inf
        self.chunks = chunks_for(self.device)
        self.head = OutputHead(module, self.chunks.head_elements)
        self.packed_tokens, self.why_plain = _coverage(module)
        # transformers' default, SDPA, leaves soft-capping out.
        is_capped = getattr(self.config, "attn_logit_softcapping", None)
        self._own_attention = "eager" if is_capped else module.config._attn_implementation

    def hidden_states(self, packed: Pass) -> torch.Tensor:
        """The pass's hidden states after the final norm, as [tokens, hidden]."""
        self.module.config._attn_implementation = IMPLEMENTATION
        output = self.module.base_model(
            input_ids=upload(packed.tokens[None], self.device),
            position_ids=upload(packed.positions[None], self.device),
            use_cache=False,
            packed_pass=packed,
        )
        states: torch.Tensor = output.last_hidden_state[0]
        return states

    def plain(self) -> Any:
        """The module with transformers' own attention."""
        self.module.config._attn_implementation = self._own_attention
        return self.module


def _coverage(module: Any) -> tuple[float, str]:
    config = module.config
    if not type(module).__module__.startswith("transformers.models."):
        return 0, "this model brings its own code"
    if config.model_type not in PACKED_MODEL_TYPES:
        return 0, f"the attention of {config.model_type} is not covered"
    is_causal = getattr(config, "is_causal", True)
    if not is_causal or getattr(config, "use_bidirectional_attention", False):
        return 0, "this model's attention is not causal"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limit = rope["original_max_position_embeddings"]
        return limit, f"past {limit} tokens this model's positions depend on the whole length"
    return math.inf, ""
