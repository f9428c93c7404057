"""A transformers model as the engines use it: packed passes, or its own plain forward."""

import math
from typing import Any

import torch

from vramplan.engine import products
from vramplan.engine.attention import IMPLEMENTATION, Pass
from vramplan.engine.backend import chunks_for, upload
from vramplan.engine.head import OutputHead
from vramplan.frameworks.builtin.coverage import is_covered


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
        self.packed_tokens, self.why_plain = _coverage(module)
        libraries = products.ranked(embedding)
        multiply = products.in_place(libraries).multiply
        self.head = OutputHead(module, self.chunks.head_elements, multiply)
        # Code that is not covered may read a layer's weight, and a quantiser has its own product.
        if self.packed_tokens and not getattr(module, "is_quantized", False):
            products.speed_up(module.get_decoder(), libraries)
        # transformers' default, SDPA, leaves soft-capping out.
        is_capped = getattr(self.config, "attn_logit_softcapping", None)
        self._own_attention = "eager" if is_capped else module.config._attn_implementation

    def hidden_states(self, packed: Pass) -> torch.Tensor:
        """The pass's hidden states after the final norm, as [tokens, hidden]."""
        self.module.config._attn_implementation = IMPLEMENTATION
        output = self.module.get_decoder()(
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
    model_type, config = module.config.model_type, module.config.get_text_config()
    if not type(module).__module__.startswith("transformers.models."):
        return 0, "this model brings its own code"
    if not is_covered(model_type, config.model_type):
        return 0, f"the attention of {model_type} is not covered"
    is_causal = getattr(config, "is_causal", True)
    if not is_causal or getattr(config, "use_bidirectional_attention", False):
        return 0, "this model's attention is not causal"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limit = rope["original_max_position_embeddings"]
        return limit, f"past {limit} tokens this model's positions depend on the whole length"
    return math.inf, ""
