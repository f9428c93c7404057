"""The CPU's two decode kernels. Timing picks one, so each is tested whichever that is here."""

import pytest
import torch

from tests.engine.helpers import assert_greedy, drain, engine_for, mixed_prompts, reference
from tests.tiny import tiny_tokenizer
from vramplan.engine import decode, page_attention, page_parts
from vramplan.engine.attention import HIDDEN_SCORE, Attention
from vramplan.engine.page_attention import fused_on_cpu
from vramplan.engine.page_parts import in_parts
from vramplan.engine.pools import PagedPool

KERNELS = pytest.mark.parametrize("kernel", [fused_on_cpu, in_parts])
HAS_BF16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()


@pytest.mark.parametrize(
    ("kernel", "by_dim"), [(fused_on_cpu, False), (in_parts, False), (in_parts, True)]
)
def test_greedy_text_equals_transformers(monkeypatch, tiny_model, kernel, by_dim):
    monkeypatch.setattr(PagedPool, "_has_keys_by_dim", lambda *_: by_dim)
    monkeypatch.setattr(decode, "kernel_for", lambda *_: kernel)
    requests = mixed_prompts()
    engine = engine_for("generate", tiny_model, temperature=0, n=2, max_new_tokens=4)
    assert_greedy(drain(engine, requests), requests, reference(tiny_model), tiny_tokenizer(), 4)


@KERNELS
@pytest.mark.parametrize("pages", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * HAS_BF16])
def test_scores_in_the_hundreds_keep_their_differences(kernel, pages, dtype):
    """Keys with a large bias give such scores, and bf16 has steps of 4 there."""
    draws = torch.Generator().manual_seed(0)
    queries = (1 + torch.randn(2 * pages, 3, 64, generator=draws) / 4).to(dtype)
    keys, values = torch.randn(2, pages, 2, 32, 64, generator=draws)
    keys, values = (8 + keys / 4).to(dtype), values.to(dtype)
    bias = (torch.rand(pages, 1, 32, generator=draws) < 0.3) * HIDDEN_SCORE
    layer, rows = Attention(0, 1.0, None, None), torch.arange(2 * pages)
    results, log_sums = kernel(layer, queries, rows, (keys, values), bias)
    scores = queries.double().view(pages, 2, 3, 64) @ keys.double().mT + bias[:, None]
    expected = (scores.softmax(-1) @ values.double()).flatten(0, 2)
    assert torch.allclose(results.double(), expected, atol=0.03)
    assert torch.allclose(log_sums.double(), scores.logsumexp(-1).flatten(), atol=0.02)


@pytest.mark.parametrize(("pages", "readers"), [(1, 1), (4, 2), (4, 7)])
def test_keys_that_lie_by_dim_give_the_same_results(pages, readers):
    given = page_attention._sample(pages, readers, 32, torch.device("cpu"), torch.float32, 24, None)
    layer, queries, rows, (keys, values), bias = given
    by_dim = keys.mT.contiguous().mT
    found = page_attention.kernel_for(layer, by_dim)(layer, queries, rows, (by_dim, values), bias)
    torch.testing.assert_close(found, page_attention.in_torch(*given))


def test_without_onednn_the_fused_kernel_attends(monkeypatch):
    def absent(*_):
        raise AttributeError("'_OpNamespace' 'mkldnn' object has no attribute '_linear_pointwise'")

    monkeypatch.setattr(page_parts, "by_onednn", absent)
    assert page_attention.fastest_on_cpu.__wrapped__(torch.float32, 64, (1, 4, 64)) is fused_on_cpu
