"""The text side of multimodal checkpoints, against transformers' whole model."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from tests.engine.helpers import assert_both_engines_match, drain, engine_for, tokens
from tests.tiny import SIZES, tiny_tokenizer
from vramplan import Job
from vramplan.core.work import ScoreRequest
from vramplan.frameworks.builtin import coverage

pytestmark = pytest.mark.slow

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16}
SECTIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIGS = {
    # The whole model leaves out the cap that its text model alone would apply.
    "gemma3": (SLIDING | {"final_logit_softcapping": 3.0}, VISION),
    "idefics3": ({"model_type": "llama"}, VISION),
    "internvl": ({"model_type": "qwen3"}, VISION),
    "llava": ({"model_type": "granite", "logits_scaling": 3.0}, VISION),
    "llava_onevision": ({"model_type": "qwen2"}, VISION),
    "mistral3": ({"model_type": "mistral", "sliding_window": 20}, VISION),
    "qwen2_5_vl": (SECTIONS | SLIDING | {"use_sliding_window": True}, QWEN_VISION),
    "qwen2_vl": (SECTIONS, {"depth": 1, "embed_dim": 16, "num_heads": 1}),
    "qwen3_vl": (SECTIONS, QWEN_VISION),
    "qwen3_vl_moe": (SECTIONS | EXPERTS, QWEN_VISION),
    "smolvlm": ({"model_type": "llama"}, VISION),
}


def saved(folder, model_type, auto_class=AutoModelForImageTextToText, text=None, **config):
    usual_text, vision = CONFIGS[model_type]
    text = SIZES | {"tie_word_embeddings": False} | (text or usual_text)
    config |= {"text_config": text, "vision_config": dict(vision), "tie_word_embeddings": False}
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **config))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "model_type", sorted(coverage.OWN_LANGUAGE_MODEL_TYPES | coverage.ANY_LANGUAGE_MODEL_TYPES)
)
def test_a_covered_language_model_takes_the_packed_path(model_type, tmp_path):
    assert assert_both_engines_match(tmp_path, saved(tmp_path, model_type)) == []
    assert coverage.takes_the_packed_path(Job("generate", tmp_path))


def test_another_language_model_is_planned_and_run_plainly(tmp_path):
    model = saved(tmp_path, "llava", text={"model_type": "olmo"})
    assert ["Falling back" in n for n in assert_both_engines_match(tmp_path, model)] == [True] * 2
    assert not coverage.takes_the_packed_path(Job("generate", tmp_path))


def test_an_adapter_of_the_whole_model_is_applied(tmp_path):
    config = LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
    adapted = get_peft_model(saved(tmp_path / "base", "qwen3_vl"), config).eval()
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    assert assert_both_engines_match(tmp_path / "base", adapted, adapter=adapter) == []


def test_a_reward_model_scores_as_in_transformers(tmp_path):
    model = saved(tmp_path, "gemma3", AutoModelForSequenceClassification, num_labels=1)
    engine, row = engine_for("score", tmp_path), ScoreRequest(0, tokens(0, 30), [[5, 0], [6]], [])
    expected = [model(torch.tensor([row.prompt_ids + a])).logits.item() for a in row.answers]
    assert (drain(engine, [row])[0].scores, engine.notes) == (pytest.approx(expected, abs=1e-4), [])
