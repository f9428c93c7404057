import numpy as np
import pytest
import torch
from scipy.stats import chisquare, kstest
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from vramplan.engine.sampling import CANDIDATES, Sampler, streams, uniforms

DRAWS = 30_000


def draw(logits, temperature, top_p, count=DRAWS, **cuts):
    keys = streams(0, np.arange(count), np.zeros(count, np.int64))
    sampler = Sampler(temperature, top_p, sort_elements=2**20, **cuts)
    return sampler.draw(logits.repeat(count, 1), keys, np.zeros(count, np.int64))


@pytest.mark.parametrize(
    ("spread", "temperature", "top_p", "nucleus_is_past_the_candidates"),
    [(2, 0.7, 0.9, False), (1, 1, 0.9, True), (0.1, 1, 0.5, True), (1, 1.5, 1, True)],
)
def test_draws_follow_transformers_distribution(
    spread, temperature, top_p, nucleus_is_past_the_candidates
):
    logits = spread * torch.randn(1, 150, generator=torch.Generator().manual_seed(0))
    warped = TemperatureLogitsWarper(float(temperature))(None, logits)
    expected = TopPLogitsWarper(top_p)(None, warped)[0].double().softmax(-1).numpy()
    inside = expected > 0
    assert (inside.sum() > CANDIDATES) == nucleus_is_past_the_candidates
    counts = np.bincount(draw(logits, temperature, top_p), minlength=150)
    assert counts[~inside].sum() == 0
    assert chisquare(counts[inside], expected[inside] * DRAWS).pvalue > 0.001


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [
        (5, 1, 0),
        (100, 0.9, 0),
        (150, 1, 0.02),
        (150, 0.5, 0.3),
        (90, 0.97, 0.05),
        (150, 0.99, 0.01),
    ],
)
def test_top_k_and_min_p_cut_as_transformers_does(top_k, top_p, min_p):
    logits = warped = torch.randn(1, 150, generator=torch.Generator().manual_seed(1))
    for warper in (TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        warped = warper(None, warped / (1.3 if warped is logits else 1))
    expected = warped[0].double().softmax(-1).numpy()
    counts = np.bincount(draw(logits, 1.3, top_p, top_k=top_k, min_p=min_p), minlength=150)
    assert ((counts > 0) == (expected > 0)).all()
    assert chisquare(counts[counts > 0], expected[counts > 0] * DRAWS).pvalue > 0.001


def test_tied_tokens_are_equally_likely_on_both_sides_of_the_candidates():
    counts = np.bincount(draw(torch.zeros(1, 100), 1, 0.705))
    assert np.count_nonzero(counts) == 71
    assert chisquare(counts[counts > 0]).pvalue > 0.001


def test_a_usual_distribution_is_not_sorted(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sort", None)
    assert len(set(draw(-0.3 * torch.arange(5000.0)[None], 1, 0.95, count=500))) == 10


@pytest.mark.parametrize(("temperature", "top_p"), [(1e-60, 1), (1, 1e-60)])
def test_the_extremes_are_greedy(temperature, top_p):
    logits = torch.linspace(-1, 1, 100)[None]
    assert set(draw(logits, temperature, top_p, count=50)) == {99}


def test_streams_are_uniform_and_unrelated():
    rows, samples, steps = np.indices((40, 10, 50)).reshape(3, -1)
    values = uniforms(streams(0, rows, samples), steps).reshape(40, 10, 50, 2)
    assert kstest(values.ravel(), "uniform").pvalue > 0.001
    for axis in range(4):
        assert abs(np.corrcoef(values.ravel(), np.roll(values, 1, axis).ravel())[0, 1]) < 0.02


def test_the_stream_is_the_same_in_every_release():
    """A resumed run depends on it. The value is SplitMix64's first output for the seed 0."""
    (first, _), *_ = uniforms(np.zeros(1, np.uint64), np.zeros(1, np.int64))
    assert first == (0xE220A8397B1DCDAF >> 40) / 2**24
