"""The penalty, log-probs and a row's own cap, on the packed path and the plain one."""

import shutil

import pytest
import torch
from transformers import GenerationConfig

from tests.engine.helpers import drain, engine_for, greedy_tokens, mixed_prompts, reference, tokens
from vramplan.core.work import PromptRequest

pytestmark = pytest.mark.slow


@pytest.fixture(params=["packed", "plain"])
def engine_with(request, tiny_model):
    def build(**settings):
        engine = engine_for("generate", tiny_model, logprobs=True, max_num_seqs=3, **settings)
        if request.param == "plain":
            engine._model.packed_tokens = 0
        return engine

    return build


@pytest.mark.parametrize("penalty", [0.5, 3.0])
def test_the_repetition_penalty_is_transformers_own(engine_with, tiny_model, penalty):
    engine, model = engine_with(temperature=0, repetition_penalty=penalty), reference(tiny_model)
    engine.stress(mixed_prompts())
    results = [each.token_ids[0] for each in drain(engine, mixed_prompts())]
    with_it, without = (
        [
            greedy_tokens(model, row.token_ids, 12, repetition_penalty=each)
            for row in mixed_prompts()
        ]
        for each in (penalty, 1.0)
    )
    assert results == with_it != without


def test_log_probs_are_the_models_own_whatever_the_sampling(engine_with, tiny_model):
    engine = engine_with(n=2, temperature=0.7, top_k=9, repetition_penalty=1.5)
    for result, row in zip(drain(engine, mixed_prompts()), mixed_prompts(), strict=True):
        for ids, logps in zip(result.token_ids, result.logprobs, strict=True):
            logits = reference(tiny_model)(torch.tensor([row.token_ids + ids])).logits
            of_all = logits[0, -len(ids) - 1 : -1].log_softmax(-1)
            assert logps == pytest.approx(of_all[range(len(ids)), ids].tolist(), abs=1e-3)


def test_a_rows_own_cap_holds_below_and_above_the_jobs(engine_with, tiny_model):
    caps = [3, None, 70, 1]
    rows = [PromptRequest(row, tokens(20 + row, 9), cap) for row, cap in enumerate(caps)]
    engine, model = engine_with(temperature=0), reference(tiny_model)
    results = drain(engine, rows)
    for result, row in zip(results, rows, strict=True):
        assert result.token_ids == [greedy_tokens(model, row.token_ids, row.max_tokens or 12)]
    assert results[2].token_counts[0] > 12
    assert not engine.has_shrunk


def test_what_the_checkpoint_asks_for_is_named_with_its_flags(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    asked = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1, "no_repeat_ngram_size": 3}
    GenerationConfig(do_sample=True, **asked).save_pretrained(tmp_path)
    flags, others = engine_for("generate", tmp_path, temperature=1).notes
    assert flags.endswith("add --top-k 20 --repetition-penalty 1.1")
    assert "no_repeat_ngram_size" in others
    assert engine_for("generate", tiny_model).notes == []
