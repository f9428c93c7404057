"""Scores against transformers' own forward pass, one answer at a time."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

from tests.engine.helpers import drain, engine_for, reference, tokens
from tests.engine.test_architectures import CONFIGS
from tests.tiny import save_tiny_model
from vramplan.core.errors import InputError
from vramplan.core.work import ScoreRequest

pytestmark = pytest.mark.slow

CONTEXT = tokens(0, 90)
RATING_IDS = [20, 21, 22, 23, 24]
PAD = 0


def rows(rating_ids=()):
    """With equal answers, one that starts another, one that ends in a pad, and no prompt."""
    parts = [
        (CONTEXT + tokens(1, 30), [tokens(2, 70), tokens(3, 9), tokens(2, 70), tokens(2, 70)[:5]]),
        (CONTEXT + tokens(4, 200), [tokens(seed, 60) for seed in range(5, 11)]),
        (CONTEXT, [[*tokens(11, 3), PAD], [PAD]]),
        ([], [tokens(12, 1)]),
    ]
    return [ScoreRequest(row, *each, list(rating_ids)) for row, each in enumerate(parts)]


@torch.no_grad()
def assert_scores(engine, requests, score_of):
    for result, row in zip(drain(engine, requests), requests, strict=True):
        expected = [score_of(torch.tensor([row.prompt_ids + answer])) for answer in row.answers]
        assert result.scores == pytest.approx(expected, abs=2e-4)


def assert_rewards(engine, model):
    assert_scores(engine, rows(), lambda ids: model.eval()(ids).logits.item())


def classifier(folder, **options):
    return AutoModelForSequenceClassification.from_pretrained(
        folder, attn_implementation="eager", **options
    )


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "gpt2", "stablelm"])
def test_a_reward_is_transformers_own(tmp_path, model_type):
    folder = save_tiny_model(tmp_path, model_type, rates=True, **CONFIGS.get(model_type, {}))
    engine = engine_for("score", folder, max_num_batched_tokens=128)
    assert_rewards(engine, classifier(folder))
    assert bool(engine.notes) == (model_type == "stablelm")


@pytest.mark.parametrize("budget_tokens", [128, 8192])
def test_a_prompt_passes_through_the_model_once(reward_model, budget_tokens):
    requests = [
        ScoreRequest(row, CONTEXT + tokens(row + 1, 40), [[n + 3] * 50 for n in range(6)])
        for row in range(20)
    ]
    engine = engine_for("score", reward_model, max_num_batched_tokens=budget_tokens)
    drain(engine, requests)
    assert engine.model_tokens == pytest.approx(len(CONTEXT) + 20 * (40 + 6 * 50), abs=5)


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_judge_gives_its_expected_rating(tiny_model, is_packed):
    engine, model = engine_for("score", tiny_model, rubric="Any."), reference(tiny_model)
    engine._model.packed_tokens = engine._model.packed_tokens if is_packed else 0
    engine.stress(rows(RATING_IDS))

    def expected(ids):
        return (model(ids).logits[0, -1, RATING_IDS].softmax(0) @ torch.arange(1.0, 6)).item()

    assert_scores(engine, rows(RATING_IDS), expected)


def test_a_reward_adapter_brings_its_head(tiny_model, tmp_path):
    lora = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    adapted = get_peft_model(classifier(tiny_model, num_labels=1), lora)
    adapted.save_pretrained(tmp_path)
    assert_rewards(engine_for("score", tiny_model, adapter=tmp_path), adapted)


def test_each_job_refuses_the_other_kind_of_model(tiny_model, reward_model, tmp_path):
    for kind, settings in [("generate", {}), ("precompute", {}), ("score", {"rubric": "Any."})]:
        with pytest.raises(InputError, match="is a reward model"):
            engine_for(kind, reward_model, **settings)
    with pytest.raises(InputError, match="add --judge"):
        engine_for("score", tiny_model)
    with pytest.raises(InputError, match="3 labels"):
        engine_for("score", save_tiny_model(tmp_path, rates=True, num_labels=3))
