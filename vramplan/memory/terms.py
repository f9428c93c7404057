"""What is known of the physics' named terms: who counts each, and how well its size is known."""

from vramplan.core.footprint import Prior, Terms

OUTSIDE_TORCH = frozenset(
    {
        *("driver_reserve", "other_processes", "context", "communication", "runtime"),
        *("vllm_context", "vllm_buffers", "paged_optimizer_state", "paged_out"),
    }
)
"""In neither of torch's counters."""

CACHED = frozenset(
    {
        *("allocator_slack", "stream_cache", "split_blocks", "kept_cache", "outgrown_blocks"),
        *("cuda_graphs", "residual", "learned", "learned_cache", "given_back", "allocator slack"),
    }
)
"""Reserved by torch, and held by no tensor."""

GIVEN_BACK = {
    # Before it fails, the allocator frees every segment that no tensor pins. A half is chosen: the
    # measured runs that filled their card ran, and failed, on both sides of it.
    **dict.fromkeys(("allocator_slack", "stream_cache", "split_blocks"), 0.5),
    **dict.fromkeys(("kept_cache", "outgrown_blocks", "paged_optimizer_state"), 1.0),
    "learned_cache": 1.0,
}
"""The share of a term that leaves a full GPU before a run fails."""

_TERMS_BY_PRIOR = {
    # Known exactly.
    Prior(1, 0): "driver_reserve other_processes vllm_weights vllm_buffers kv_cache refit_buffer",
    # Counted from the parameters.
    Prior(1, 0.02): """
        weights reference_weights gradients optimizer_state paged_optimizer_state ddp_buckets
        unreduced_gradients gradient_buffers
    """,
    # Counted from the source, and checked on the CPU.
    Prior(1, 0.1): """
        activations cast_weights layer_in_use output_head kept_logits inference_pass
        optimizer_scratch embedding_gradient gathered_weights
    """,
    # Estimated.
    Prior(1, 0.3): """
        context communication vllm_context cuda_graphs vllm_activations gradients_in_transit
    """,
    # The allocator's: only part of each stays.
    Prior(0.5, 0.5): "allocator_slack stream_cache split_blocks",
    Prior(0.3, 0.3): "kept_cache",
    Prior(3, 3): "outgrown_blocks",
}
TRAINER_PRIORS = {term: prior for prior, terms in _TERMS_BY_PRIOR.items() for term in terms.split()}


def needed(terms: Terms) -> Terms:
    """Each term without what it gives back."""
    return terms | {
        name: terms[name] * (1 - GIVEN_BACK[name]) for name in GIVEN_BACK if name in terms
    }
