"""Shapes against what transformers itself builds and caches."""

import json

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.pinned import HAS_PINNED_TRANSFORMERS
from vramplan import CannotJudgeError, InputError
from vramplan.core import meta_cache
from vramplan.core.meta_shape import shape_of_config, shape_of_folder
from vramplan.core.shape import KvCache
from vramplan.memory import weights

SMALL = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 100}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96, "pad_token_id": 0}
GEMMA4 = GROUPED | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "vocab_size_per_layer_input": 100,
}
MAMBA = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4}
TINY = {
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2},
    "qwen3_5_text": GROUPED,
    "falcon_h1": GROUPED | MAMBA,
    "gpt_oss": GROUPED | {"num_local_experts": 4},
    "gpt_bigcode": {},
}
TOKENS = 5


def config_of(model_type, **fields):
    return transformers.AutoConfig.for_model(model_type, **SMALL | fields)


def cache_layers(model, device):
    with torch.no_grad():
        tokens = torch.ones(1, TOKENS, dtype=torch.long, device=device)
        return model.eval()(input_ids=tokens, use_cache=True).past_key_values.layers


def kv_elements(layers):
    held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    held += [each for layer in layers for each in getattr(layer, "compressed_states", {}).values()]
    return sum(tensor.numel() for tensor in held if tensor is not None)


@pytest.mark.parametrize("model_type", TINY)
def test_the_cache_is_that_of_a_real_pass(model_type):
    config = config_of(model_type, **TINY[model_type])
    layers = cache_layers(transformers.AutoModelForCausalLM.from_config(config), "cpu")
    shape = shape_of_config(config)
    assert shape.kv_elements_per_token() * TOKENS == kv_elements(layers)
    states = [layer.recurrent_states[0] for layer in layers if hasattr(layer, "recurrent_states")]
    held = shape.state.layers * shape.state.recurrent_elements if shape.state else 0
    assert held == sum(state.numel() for state in states)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "falcon_h1", "gpt_oss", "gpt_bigcode"])
def test_the_config_gives_the_same_cache_where_no_pass_can_run(model_type, monkeypatch):
    expected = shape_of_config(config_of(model_type, **TINY[model_type]))
    monkeypatch.setattr(meta_cache, "traced", lambda *_: None)
    assert shape_of_config(config_of(model_type, **TINY[model_type])) == expected


def test_uneven_layers_are_not_guessed_from_the_config(monkeypatch):
    monkeypatch.setattr(meta_cache, "traced", lambda *_: None)
    with pytest.raises(CannotJudgeError, match="between tokens"):
        shape_of_config(config_of("gemma4_text", **GEMMA4))


def test_gemma_4_has_two_kinds_of_cache_and_an_mlp_beside_its_experts():
    mixture = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24}
    shape = shape_of_config(config_of("gemma4_text", **GEMMA4, **mixture, enable_moe_block=True))
    assert shape.caches == (KvCache(2, 1, 64), KvCache(2, 2, 32, 512))
    assert shape.intermediate_size == 96 + 2 * 24
    assert shape.unquantised_parameters == 100 * 4 * 256


@pytest.mark.parametrize(
    ("model_type", "is_gated"), [("llama", True), ("phi3", True), ("gpt2", False), ("opt", False)]
)
def test_an_mlp_of_two_matrices_is_not_gated(model_type, is_gated):
    assert shape_of_config(config_of(model_type, pad_token_id=0)).gated_mlp == is_gated


def test_a_tower_is_neither_quantised_nor_a_layer():
    text = SMALL | GROUPED
    vision = {"depth": 4, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
    both = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    shape, alone = shape_of_config(both), shape_of_config(config_of("qwen3_5_text", **GROUPED))
    assert shape.tower_parameters == shape.parameters - alone.parameters > 0
    assert weights.quantised(shape, "fp8") == weights.quantised(alone, "fp8")
    assert shape.linears == alone.linears


ATTENTION, MLP = 2 * 64 * 64 + 2 * 64 * 32, 3 * 64 * 96


@pytest.mark.parametrize(
    ("skipped", "left"),
    [
        ({"modules_to_not_convert": ["lm_head", "mlp.gate", "visual"]}, 0),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, 4 * ATTENTION),
        ({"modules_to_not_convert": ["model.language_model.layers.1.mlp"]}, MLP),
        ({"ignore": ["re:.*mlp.*", "vision_tower.encoder.layers.0.self_attn"]}, 4 * MLP),
        ({"dynamic": {"-:.*attn.*": {}}}, 4 * ATTENTION),
    ],
)
def test_what_a_checkpoint_lists_stays_unquantised(skipped, left):
    described = {"quant_method": "gptq", "bits": 4, "group_size": 32, **skipped}
    shape = shape_of_config(config_of("llama", **GROUPED, quantization_config=described))
    converted = 4 * (ATTENTION + MLP) - left
    stored_bytes = converted * (0.5 + 2.5 / 32) + (shape.parameters - converted) * 2
    assert weights.stored_bytes(shape, "int4", 2) == stored_bytes


def build_alone(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    has_towers = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = "AutoModelForImageTextToText" if has_towers else "AutoModelForCausalLM"
    with torch.device("meta"):
        return getattr(transformers, auto).from_config(config, dtype=torch.bfloat16)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_causal_model_has_a_sound_shape_or_cannot_be_judged(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    try:
        shape = shape_of_folder(str(tmp_path), trust_remote_code=False)
    except CannotJudgeError:
        return
    except InputError:
        # Some default configs are incomplete: then transformers cannot build them either.
        with pytest.raises(Exception):  # noqa: B017
            build_alone(tmp_path)
        return
    model = build_alone(tmp_path)
    assert shape.parameters == model.num_parameters()
    assert shape.embedding_parameters < shape.active_parameters
    assert shape.active_parameters + shape.tower_parameters <= shape.parameters
    assert (
        0 < weights.quantised(shape, "fp8") <= shape.layers * shape.largest_layer_parameters * 1.1
    )
    assert 0 <= shape.sliding_layers <= shape.attention_layers <= shape.layers
    assert shape.hidden_size / 2 <= shape.intermediate_size <= 16 * shape.hidden_size
    try:
        layers = cache_layers(model, "meta")
    except (RuntimeError, AttributeError, NotImplementedError):
        return  # It reads a tensor's values, which the meta device lacks.
    if shape.latent_kv_dim and not HAS_PINNED_TRANSFORMERS:
        return  # Older releases cache the expanded keys and values.
    if model_type != "cpmant":  # Its cache starts with a prompt of its own.
        assert shape.kv_elements_per_token() * TOKENS == kv_elements(layers)
