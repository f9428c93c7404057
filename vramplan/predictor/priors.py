"""What is believed of each of verl's terms before any measurement.

A coefficient multiplies the term's nominal size. It starts at 1 where source code gives that
size, at a half where only part of it stays, and at 0 for an effect that only measurements show.
No figure here comes from a fit, so a held-out score starts from these alone.
"""

from typing import NamedTuple


class Prior(NamedTuple):
    mean: float
    deviation: float


_EXACT = Prior(1, 0)
_COUNTED = Prior(1, 0.02)
_CLOSE = Prior(1, 0.2)
_ROUGH = Prior(1, 0.5)
_PARTLY = Prior(0.5, 0.5)
_UNKNOWN = Prior(0, 1)

PRIORS = {
    "driver_reserve": _EXACT,
    "other_processes": _EXACT,
    "vllm_weights": _EXACT,
    "vllm_buffers": _EXACT,
    "kv_cache": _EXACT,
    "weights": _COUNTED,
    "gradients": _COUNTED,
    "optimizer_state": _COUNTED,
    "critic_weights": _COUNTED,
    "critic_optimizer_state": _COUNTED,
    "summoned_model": _COUNTED,
    "checkpoints": _CLOSE,
    "saved_activations": _CLOSE,
    "logits": _CLOSE,
    "scoring_logits": _CLOSE,
    "exported_weights": _CLOSE,
    "stranded_cache": _CLOSE,
    "unreused_cache": _CLOSE,
    "unsharded_gradients": _CLOSE,
    "optimizer_temporaries": _CLOSE,
    "vllm_dropped_head": _CLOSE,
    "weights_bucket": _CLOSE,
    "build_buffers": _CLOSE,
    "contexts": _ROUGH,
    "cuda_graphs": _ROUGH,
    "gathered_weights": _ROUGH,
    "gathered_gradients": _ROUGH,
    "reference_embeddings": _ROUGH,
    "layer_activations": _ROUGH,
    "scoring_activations": _ROUGH,
    "saved_logits": _ROUGH,
    "prefill": _ROUGH,
    "sampler": _ROUGH,
    "adapter_bucket": _PARTLY,
    "vllm_idle_activations": _PARTLY,
    "sampler_cache": _UNKNOWN,
    "sampler_growth": _UNKNOWN,
    "retained_logits": _UNKNOWN,
    "retained_activations": _UNKNOWN,
    "retained_small_blocks": _UNKNOWN,
    "retained_weights": _UNKNOWN,
    "retained_reload": _UNKNOWN,
    "retained_critic_cache": _UNKNOWN,
}
