"""A `page_attention.Kernel` for CPUs on which torch's fused attention multiplies slowly.

That operator goes through the default BLAS, which can be a third as fast as oneDNN, and pays a call
for each page.
"""

import math
from functools import lru_cache

import torch
from torch.nn.functional import embedding_bag

from vramplan.engine.attention import Attention
from vramplan.engine.pools import KeysValues
from vramplan.engine.products import by_onednn

# Chosen. Summing rows was twice as fast as a matmul at 3 queries a page's head, and level at 12.
_FEW_QUERIES = 8


def is_by_dim(keys: torch.Tensor) -> bool:
    """Whether they lie in memory as [dim, tokens]. torch's fused attention would misread those."""
    return keys.stride(-1) != 1


def in_parts(
    layer: Attention,
    queries: torch.Tensor,
    query_rows: torch.Tensor,
    stored: KeysValues,
    bias: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    keys, values = (tensor.flatten(0, 1) for tensor in stored)
    visiting = queries.index_select(0, query_rows).view(len(keys), -1, keys.shape[-1])
    group = queries.shape[1]
    if len(bias) > 1 or is_by_dim(keys):
        return _of_short_pages(layer, visiting, keys, values, bias, group)
    heads = [_of_one_head(*each, bias, group) for each in zip(visiting, keys, values, strict=True)]
    results, log_sums = map(torch.cat, zip(*heads, strict=True))
    return results, log_sums


def _of_one_head(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor, group: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """On a long page. One head's scores stay in the CPU's cache."""
    weights = by_onednn(queries.float(), keys.float(), None)
    sums, log_sums = _exponentiate(weights, bias, group)
    return by_onednn(weights.to(values.dtype), values.T, None).div_(sums), log_sums


def _of_short_pages(
    layer: Attention,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor,
    group: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    if is_by_dim(keys) and queries.shape[1] <= _FEW_QUERIES:
        weights = _summed_rows(queries.flatten(0, 1), keys.mT)
    else:
        weights = layer.scores(queries, keys).flatten(0, 1)
    sums, log_sums = _exponentiate(weights, bias, group)
    return _summed_rows(weights.to(values.dtype), values).div_(sums), log_sums


def _summed_rows(weights: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """Each matrix's products with its share of the weights, as an embedding's rows are summed.

    That is one call for all pages, where a batched matmul makes one for each.
    """
    rows = _rows_to_sum(*matrices.shape[:2], len(weights) // len(matrices))
    return embedding_bag(rows, matrices.flatten(0, 1), per_sample_weights=weights, mode="sum")


@lru_cache(maxsize=4)  # A step's layers ask alike: for keys and values, in two pools.
def _rows_to_sum(matrices: int, rows: int, products: int) -> torch.Tensor:
    numbers = torch.arange(matrices * rows, dtype=torch.int32).view(matrices, rows)
    return numbers.repeat_interleave(products, 0)


def _exponentiate(
    scores: torch.Tensor, bias: torch.Tensor, group: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turn [rows, tokens] into a softmax's numerators, in place. Gives their sums, and the logs
    of its denominators. `exp2` is torch's own, where `exp` is the BLAS maker's."""
    pages, readers, tokens = bias.shape
    scores.view(pages, -1, readers, group, tokens).add_(bias[:, None, :, None])
    largest = scores.amax(-1, keepdim=True)
    sums = scores.sub_(largest).mul_(math.log2(math.e)).exp2_().sum(-1, keepdim=True)
    return sums, (largest + sums.log())[:, 0]
