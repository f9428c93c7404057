"""What one row does must not reach the others."""

import pytest
import torch

from tests.engine.helpers import drain, engine_for, prompts, tokens
from vramplan.core.work import PairRequest, RowError, ScoreRequest

pytestmark = pytest.mark.slow

OVERFLOWS = 258


def rows(kind):
    texts = [[min(token, OVERFLOWS - 1) for token in tokens(row, 40)] for row in range(60)]
    texts[7][20] = OVERFLOWS
    if kind == "generate":
        return prompts(*texts)
    if kind == "score":
        return [
            ScoreRequest(row, ids, [[5], [6, 7]], [3, 4, 5, 6, 7]) for row, ids in enumerate(texts)
        ]
    return [PairRequest(row, ids, [5], [6, 7]) for row, ids in enumerate(texts)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("generate", {"n": 2, "max_num_seqs": 32, "top_k": 1}),
        ("precompute", {}),
        ("score", {"rubric": "Any."}),
    ],
)
def test_a_row_that_overflows_fails_alone(tiny_model, kind, settings):
    engines = [engine_for(kind, tiny_model, **settings) for _ in range(2)]
    with torch.no_grad():
        engines[1]._model.module.model.embed_tokens.weight[OVERFLOWS] = torch.inf
        for engine in engines:
            engine._model.module.lm_head.weight[OVERFLOWS] = 0  # So that no row generates it.
    healthy, results = (drain(engine, rows(kind)) for engine in engines)
    assert [each.row for each in results if isinstance(each, RowError)] == [7]
    if kind == "generate":
        assert results[8:] == healthy[8:]


def test_rows_with_a_common_start_widen_no_page(tiny_model):
    start = tokens(0, 40)
    texts = [start * (row < 16) + tokens(row + 1, 50) for row in range(24)]
    engine, widths = engine_for("generate", tiny_model, max_num_seqs=24), []
    readers = engine._cache.prompts.readers
    engine._cache.prompts.readers = lambda batch: widths.append(found := readers(batch)) or found
    drain(engine, prompts(*texts))
    assert {each.sequences.shape[1] for each in widths if each} == {1}
