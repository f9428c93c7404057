from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.helpers import assert_logps, drain, engine_for, mixed_pairs, reference, tokens
from vramplan.core.job import Job
from vramplan.core.work import PairLogps, PairRequest, RowError
from vramplan.engine import backend, head
from vramplan.engine.loading import load_model
from vramplan.engine.scorer import Scorer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(Job("precompute", tiny_model), ["cpu"])


def test_shared_tokens_go_through_the_model_once_across_passes(tiny_model):
    context, opening = tokens(0, 100), tokens(1, 6)
    pairs = [
        PairRequest(n, [*context, 10 + n, *tokens(n, 9)], [*opening, 3, 4, 5], [*opening, 6, 7])
        for n in range(30)
    ]
    engine = engine_for("precompute", tiny_model, max_num_batched_tokens=128)
    assert_logps(drain(engine, pairs), pairs, reference(tiny_model))
    # An answer's last token predicts nothing.
    assert engine.model_tokens == 100 + 30 * (10 + 6 + 2 + 1)


def test_the_head_sees_only_scored_tokens_in_bounded_tiles(tiny_model, monkeypatch):
    monkeypatch.setattr(backend, "CPU_CHUNKS", replace(backend.CPU_CHUNKS, head_elements=1600))
    monkeypatch.setattr(head, "HEAD_TILE_ROWS", 16)
    tiles = []

    def linear(states, weights, bias):
        tiles.append(len(states) * len(weights))
        return torch.nn.functional.linear(states, weights)

    engine = engine_for("precompute", tiny_model)
    engine._model.head._multiply = linear
    pairs = [PairRequest(0, tokens(0, 200), tokens(1, 30), tokens(2, 20))]
    assert_logps(drain(engine, pairs), pairs, reference(tiny_model))
    assert max(tiles) <= 1600
    assert sum(tiles) == (30 + 20 - 1) * 259


_parts = st.lists(st.integers(0, 2), max_size=3)


@settings(max_examples=25)
@given(
    shapes=st.lists(st.tuples(_parts.filter(len), _parts, _parts), min_size=1, max_size=8),
    budget=st.sampled_from([1, 100, 1000]),
    planned_prompt=st.sampled_from([1, 500]),
)
def test_any_overlap_of_prompts_and_answers_is_exact(
    tiny_model, model, shapes, budget, planned_prompt
):
    pieces = tokens(0, 1), tokens(1, 7), tokens(2, 70)
    pairs = [
        PairRequest(row, *([t for piece in part for t in pieces[piece]] for part in shape))
        for row, shape in enumerate(shapes)
    ]
    sizes = {"max_num_batched_tokens": budget, "mean_prompt_length": planned_prompt}
    results = drain(Scorer(Job("precompute", tiny_model, **sizes), model), pairs)
    assert_logps(results, pairs, model.plain())


def test_a_bad_row_gets_an_error_and_the_rest_finish(tiny_model):
    parts = ([5], [999], [6]), ([5], [6], tokens(0, 2048)), ([5], [6], [7])
    pairs = [PairRequest(row, *each) for row, each in enumerate(parts)]
    results = drain(engine_for("precompute", tiny_model), pairs)
    assert [type(result) for result in results] == [RowError, RowError, PairLogps]


def test_sums_keep_more_digits_than_bfloat16_has(tiny_model):
    half = drain(engine_for("precompute", tiny_model, dtype="bf16"), mixed_pairs())[1].chosen
    full = drain(engine_for("precompute", tiny_model), mixed_pairs())[1].chosen
    assert half == pytest.approx(full, rel=0.005)
    assert half != torch.tensor(half).bfloat16().item()
