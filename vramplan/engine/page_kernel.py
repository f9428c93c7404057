"""Attention over pages as one Triton kernel. Importing this needs Triton."""

from typing import Any

import torch
import triton
import triton.language as tl

from vramplan.engine.attention import Attention
from vramplan.engine.pools import KeysValues

# Chosen, not timed. A block product takes 16 rows at least.
_FEW_ROWS, _MANY_ROWS = 16, 64
_TILE_TOKENS = 32
_MOST_QUERY_BYTES = 2**14  # so that a block fits the 64 KiB of shared memory of an sm_75
OPTIONS = {"num_warps": 4, "num_stages": 1}
_SIZES = ("kv_heads", "readers", "group", "tokens", "page_tokens")


# Sizes change every step. Unspecialised, they run the very code that was checked against torch.
@triton.jit(do_not_specialize=_SIZES)  # type: ignore[untyped-decorator]
def attend_to_pages(
    queries: tl.tensor,
    query_rows: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    results: tl.tensor,
    log_sums: tl.tensor,
    kv_heads: tl.int32,
    readers: tl.int32,
    group: tl.int32,
    tokens: tl.int32,
    page_tokens: tl.int32,
    SOFTCAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """One kv head of one page, loaded once for a block of rows: its readers' query heads."""
    head = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_row = rows < readers * group
    reader = rows // group
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    is_column = columns < DIM

    source = tl.load(query_rows + head * readers + reader, is_row, other=0) * group + rows % group
    block = tl.load(queries + source[:, None] * DIM + columns, is_row[:, None] & is_column, other=0)
    row_bias = bias + (head // kv_heads * readers + reader)[:, None] * tokens

    largest = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    result = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for first in range(0, tokens, BLOCK_TOKENS):
        token = first + tl.arange(0, BLOCK_TOKENS)
        is_token = token < tokens
        tile = (head * page_tokens + token)[:, None] * DIM + columns
        in_tile = is_token[:, None] & is_column
        tile_keys = tl.load(keys + tile, in_tile, other=0)
        scores = tl.dot(block, tl.trans(tile_keys), input_precision="ieee")
        if SOFTCAP > 0:  # tanh, which Triton has only in each vendor's own library
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        scores += tl.load(row_bias + token[None, :], is_row[:, None] & is_token[None, :], other=0)
        scores = tl.where(is_token[None, :], scores, float("-inf"))

        now_largest = tl.maximum(largest, tl.max(scores, 1))
        fading = tl.exp(largest - now_largest)
        weights = tl.exp(scores - now_largest[:, None])
        tile_values = tl.load(values + tile, in_tile, other=0)
        added = tl.dot(weights.to(tile_values.dtype), tile_values, input_precision="ieee")
        result = result * fading[:, None] + added
        total = total * fading + tl.sum(weights, 1)
        largest = now_largest

    target = head * readers * group + rows
    result = (result / total[:, None]).to(block.dtype)
    tl.store(results + target[:, None] * DIM + columns, result, is_row[:, None] & is_column)
    tl.store(log_sums + target, largest + tl.log(total), is_row)


def constants(rows: int, dim: int, dtype: torch.dtype, softcap: float | None) -> dict[str, Any]:
    """What the kernel is compiled for, where each head of a page has so many query rows."""
    block_dim = max(_FEW_ROWS, triton.next_power_of_2(dim))
    many_rows = min(_MANY_ROWS, _MOST_QUERY_BYTES // (block_dim * dtype.itemsize))
    return {
        "SOFTCAP": float(softcap or 0),
        "DIM": dim,
        "BLOCK_DIM": block_dim,
        "BLOCK_ROWS": _FEW_ROWS if rows <= _FEW_ROWS else max(_FEW_ROWS, many_rows),
        "BLOCK_TOKENS": _TILE_TOKENS,
    }


def in_triton(
    layer: Attention,
    queries: torch.Tensor,
    query_rows: torch.Tensor,
    stored: KeysValues,
    bias: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A `page_attention.Kernel`. `stored` are the first pages and tokens of a pool, in place."""
    (pages, readers, tokens), (_, group, dim) = bias.shape, queries.shape
    kv_heads, rows = stored[0].shape[1], readers * group
    results = queries.new_empty(pages * kv_heads * rows, dim)
    log_sums = bias.new_empty(len(results))
    fixed = constants(rows, dim, queries.dtype, layer.softcap)
    grid = pages * kv_heads, triton.cdiv(rows, fixed["BLOCK_ROWS"])
    tensors = queries.contiguous(), query_rows, *stored, bias.contiguous(), results, log_sums
    sizes = kv_heads, readers, group, tokens, stored[0].stride(1) // dim
    with torch.cuda.device_of(queries):  # Triton launches on the current device.
        attend_to_pages[grid](*tensors, *sizes, **fixed, **OPTIONS)
    return results, log_sums
