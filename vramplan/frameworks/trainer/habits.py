"""How a training loop differs from today's TRL, in ways that no setting says."""

from typing import NamedTuple


class Habits(NamedTuple):
    adapts_experts: bool = False
    """Whether PEFT puts adapters on a mixture's fused experts."""
    linear_experts: bool = False
    """Whether each expert is three linear modules, which are quantised and adapted as others."""
    upcasts_unquantised: bool = False
    """Whether all that bitsandbytes leaves goes to fp32, and so the residual stream."""
    fp32_adapter: bool = True
    """Whether an unsharded adapter is in fp32, and not in the compute type."""
    fused_kernels: bool = False
    reentrant: bool = False
    """Whether checkpointing runs each layer's backward pass as a graph of its own."""
    keeps_logits: bool = False
    flattens_packed: bool = False
    """Whether a packed batch is one row, whose attention mask spans all of its tokens."""
    flat_adapter: bool = False
    """Whether FSDP1 flattens an adapter with its frozen layer, whose size its gradient then has."""
    value_head: bool = False
    """Whether a reward model is the whole language model, with one more head beside its own."""


TODAYS = Habits()
