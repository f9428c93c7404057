"""A `page_attention.Kernel` for CPUs on which torch's fused attention multiplies slowly.

That operator goes through the default BLAS, which can be a third as fast as oneDNN, and pays a call
for each page.
"""

import math

import torch
from torch.nn.functional import embedding_bag

from vramplan.engine.attention import Attention
from vramplan.engine.pools import KeysValues
from vramplan.engine.products import by_onednn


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
    if len(bias) > 1:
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
    """The values are summed as an embedding's rows are, in one call for all pages."""
    weights = layer.scores(queries, keys).flatten(0, 1)
    sums, log_sums = _exponentiate(weights, bias, group)
    rows = torch.arange(len(values) * values.shape[1], dtype=torch.int32).view(len(values), -1)
    results = embedding_bag(
        rows.repeat_interleave(queries.shape[1], 0),
        values.flatten(0, 1),
        per_sample_weights=weights.to(values.dtype),
        mode="sum",
    )
    return results.div_(sums), log_sums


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
