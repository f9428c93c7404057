"""Both engines against transformers, on a tiny random model of every kind that they take."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from tests.engine.helpers import (
    assert_both_engines_match,
    engine_for,
    reference,
)
from tests.tiny import save_tiny_model
from vramplan.core.errors import InputError
from vramplan.frameworks.builtin.coverage import PACKED_MODEL_TYPES

pytestmark = pytest.mark.slow

# Every feature is set so that ignoring it changes the result.
WINDOW = {"sliding_window": 20}
SOME_LAYERS_SLIDE = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GROWING_QUERIES = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
GROWING_QUERIES |= {"original_max_position_embeddings": 16}
CONFIGS = {
    "cohere": {"logit_scale": 0.5},
    "gemma": {},
    "gemma2": WINDOW
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "gemma3_text": SOME_LAYERS_SLIDE | {"final_logit_softcapping": 3.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.1, "embedding_multiplier": 2.0},
    "llama": {},
    "ministral3": WINDOW | {"rope_parameters": GROWING_QUERIES},
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 4},
    "olmo2": {},
    "phi3": WINDOW,
    "qwen2": SOME_LAYERS_SLIDE | {"use_sliding_window": True},
    "qwen3": SOME_LAYERS_SLIDE | {"use_sliding_window": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "smollm3": {"no_rope_layer_interval": 2},
}


@pytest.mark.parametrize("model_type", sorted(PACKED_MODEL_TYPES))
def test_a_covered_architecture_matches_transformers(model_type, tmp_path):
    # With tied embeddings a random model only repeats its last token.
    save_tiny_model(tmp_path, model_type, tie_word_embeddings=False, **CONFIGS[model_type])
    assert assert_both_engines_match(tmp_path, reference(tmp_path)) == []


@pytest.mark.parametrize("model_type", ["bloom", "opt"])
def test_another_architecture_falls_back_and_says_so(model_type, tmp_path):
    save_tiny_model(tmp_path, model_type, tie_word_embeddings=False)
    notes = assert_both_engines_match(tmp_path, reference(tmp_path))
    assert len(notes) == 2
    assert all("Falling back" in note and model_type in note for note in notes)


def test_longrope_falls_back_only_for_rows_past_its_short_range(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    save_tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    notes = assert_both_engines_match(tmp_path, reference(tmp_path))
    assert len(notes) == 2
    assert all("past 64 tokens" in note for note in notes)


def test_a_lora_adapter_is_applied(tiny_model, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "v_proj", "lm_head"], init_lora_weights=False)
    adapted = get_peft_model(reference(tiny_model), config).eval()
    adapted.save_pretrained(tmp_path)
    assert assert_both_engines_match(tiny_model, adapted, adapter=str(tmp_path)) == []


def test_an_adapter_that_adds_tokens_is_refused(tiny_model, tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    get_peft_model(reference(tiny_model), config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="such as LoRA"):
        engine_for("precompute", tiny_model, adapter=str(tmp_path))
