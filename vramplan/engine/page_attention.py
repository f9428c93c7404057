"""What each page gives its readers in a decode step, by the best kernel that the device has."""

import logging
from collections.abc import Callable
from functools import cache, partial

import torch

from vramplan.core.units import round_up
from vramplan.engine.attention import HIDDEN_SCORE, Attention
from vramplan.engine.backend import computing
from vramplan.engine.page_parts import in_parts, is_by_dim
from vramplan.engine.pools import KeysValues
from vramplan.engine.products import fastest_first, timed

logger = logging.getLogger(__name__)

Partials = tuple[torch.Tensor, torch.Tensor]
Kernel = Callable[[Attention, torch.Tensor, torch.Tensor, KeysValues, torch.Tensor], Partials]
"""Takes a layer and:

queries     scaled, [sequences * kv heads, group, dim]
query_rows  which of those meet each page, [pages * kv heads * readers]
stored      [pages, kv heads, tokens, dim] each
bias        0 or `HIDDEN_SCORE`, [pages, readers, tokens]

For each page, kv head, reader and member of the group it returns a row of the softmax's result
over that page alone, and the log of that softmax's denominator.
"""

# Of a result of about 1. Both sides round their weights and results to the precision.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# Chosen pools to time, as pages, readers and tokens: one for a context, and one of short pages.
_LONG_SAMPLE, _SHORT_SAMPLE = (1, 128, 1024), (384, 1, 32)


def kernel_for(layer: Attention, keys: torch.Tensor) -> Kernel:
    if keys.is_cuda:
        return checked_triton(keys.device, keys.dtype, keys.shape[-1], layer.softcap)
    if not keys.is_cpu or layer.softcap:
        return in_torch
    if is_by_dim(keys):
        return in_parts
    sample = _LONG_SAMPLE if len(keys) == 1 else _SHORT_SAMPLE
    return fastest_on_cpu(keys.dtype, keys.shape[-1], sample)


def in_torch(
    layer: Attention,
    queries: torch.Tensor,
    query_rows: torch.Tensor,
    stored: KeysValues,
    bias: torch.Tensor,
) -> Partials:
    pages, readers, tokens = bias.shape
    keys, values = (tensor.flatten(0, 1) for tensor in stored)
    visiting = queries.index_select(0, query_rows).view(len(keys), -1, keys.shape[-1])
    scores = layer.scores(visiting, keys)
    scores.view(pages, -1, readers, queries.shape[1], tokens).add_(bias[:, None, :, None])
    weights = scores.softmax(-1)
    # The largest weight is exp(largest score) / denominator; this saves a second exp of all scores.
    log_sums = scores.amax(-1) - weights.amax(-1).log_()
    return torch.bmm(weights.to(values.dtype), values).flatten(0, 1), log_sums.flatten()


def fused_on_cpu(
    layer: Attention,
    queries: torch.Tensor,
    query_rows: torch.Tensor,
    stored: KeysValues,
    bias: torch.Tensor,
) -> Partials:
    """The operator behind torch's own attention, which keeps its scores in the CPU's cache."""
    pages, kv_heads, _, dim = stored[0].shape
    visiting = queries.index_select(0, query_rows).view(pages, kv_heads, -1, dim)
    mask = bias.repeat_interleave(queries.shape[1], 1)[:, None]
    results, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        visiting, *stored, attn_mask=mask, scale=1.0
    )
    return results.reshape(-1, dim), log_sums.flatten()


@cache
def fastest_on_cpu(dtype: torch.dtype, dim: int, sample: tuple[int, int, int]) -> Kernel:
    """float16 stays with the fused kernel, whose scores cannot overflow."""
    if dtype == torch.float16:
        return fused_on_cpu
    given = _sample(*sample, torch.device("cpu"), dtype, dim, None)
    try:
        seconds = timed({kernel: partial(kernel, *given) for kernel in (in_parts, fused_on_cpu)})
    except (AttributeError, RuntimeError):  # oneDNN is not in this build, or lacks the precision.
        return fused_on_cpu
    return fastest_first(seconds)[0]


@cache
def checked_triton(
    device: torch.device, dtype: torch.dtype, dim: int, softcap: float | None
) -> Kernel:
    """The Triton kernel, if what it compiles to for such layers matches torch on this device."""
    try:
        from vramplan.engine.page_kernel import in_triton

        matches = _matches_torch(in_triton, device, dtype, dim, softcap)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton raises what it likes without a compiler or a known card.
        logger.debug("Attending through torch, since Triton fails: %r", error)
        return in_torch
    if not matches:
        logger.debug("Attending through torch, since the Triton kernel's results differ.")
    return in_triton if matches else in_torch


def _matches_torch(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, dim: int, softcap: float | None
) -> bool:
    """On short pages with one reader and with a few, and on part of a long one with many."""
    tolerance = _TOLERANCES[dtype]
    for pool in ((3, 1, 32), (2, 7, 32), (1, 30, 75)):
        given = _sample(*pool, device, dtype, dim, softcap)
        found = kernel(*given)
        with computing(allow_tf32=False):
            expected = in_torch(*given)
        for one, other in zip(found, expected, strict=True):
            if not torch.allclose(one, other, rtol=tolerance, atol=tolerance):
                return False
    return True


def _sample(
    pages: int,
    readers: int,
    tokens: int,
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    softcap: float | None,
) -> tuple[Attention, torch.Tensor, torch.Tensor, KeysValues, torch.Tensor]:
    """A kernel's arguments. A page has room for a multiple of 16 tokens."""
    kv_heads, group, sequences, room = 2, 3, 5, round_up(tokens, 16)
    draws = torch.Generator().manual_seed(0)
    queries = torch.randn(sequences * kv_heads, group, dim, generator=draws) * 2 / dim**0.5
    rows = torch.randint(len(queries), (pages * kv_heads * readers,), generator=draws)
    pool = torch.randn(2, pages, kv_heads, room, dim, generator=draws).to(device, dtype)
    bias = (torch.rand(pages, readers, tokens, generator=draws) < 0.3) * HIDDEN_SCORE
    stored = pool[0, :, :, :tokens], pool[1, :, :, :tokens]
    layer = Attention(0, 1.0, None, softcap)
    return layer, queries.to(device, dtype), rows.to(device), stored, bias.to(device)
