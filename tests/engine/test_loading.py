import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.engine.helpers import assert_logps, drain, engine_for, mixed_pairs, reference
from tests.tiny import save_tiny_model, tiny_tokenizer
from vramplan import InputError, Job
from vramplan.engine import load_engine
from vramplan.engine.adapters import save_renamed
from vramplan.engine.loading import checkpoints_skeleton

pytestmark = pytest.mark.slow


def save_qwen3_5(folder):
    """Our engines load its language model alone, and vLLM the whole."""
    text = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["full_attention"]}
    text |= {"use_cache": False}  # Older releases have no cache without a linear layer.
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_lora(model, folder, targets, **options):
    """One module has a scale of its own, by a pattern that fits only this class's name for it."""
    [name] = [name for name, _ in model.named_modules() if name.endswith(".down_proj")]
    own = {"alpha_pattern": {f"^{re.escape(name)}": 50}, "init_lora_weights": False} | options
    adapted = get_peft_model(model, LoraConfig(target_modules=targets, **own))
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (["q_proj", "down_proj"], {}),
        ("all-linear", {}),
        (r".*language_model\..*\.down_proj", {}),
        (r"model.language_model.layers.\d+.mlp.(up|down)_proj", {}),
        (["down_proj"], {"trainable_token_indices": {"model.language_model.embed_tokens": [5]}}),
        (["down_proj"], {"modules_to_save": ["language_model.norm"]}),
        pytest.param(
            ["down_proj"],
            {"alpha_pattern": {"model.layers.0.mlp.down_proj": 64}},  # It matches only ours.
            marks=pytest.mark.filterwarnings("ignore:The following alpha_pattern"),
        ),
    ],
)
def test_an_adapter_of_a_multimodal_model_reaches_its_text_side(tmp_path, targets, options):
    base = save_qwen3_5(tmp_path / "base")
    whole = AutoModelForImageTextToText.from_pretrained(base)
    adapted = save_lora(whole, tmp_path / "a", targets, **options)
    engine = engine_for("precompute", base, adapter=tmp_path / "a")
    assert_logps(drain(engine, mixed_pairs()), mixed_pairs(), adapted)


@pytest.mark.parametrize("trained_on", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_vllms_copy_of_an_adapter_fits_the_checkpoints_own_class(tmp_path, trained_on):
    base, copy = save_qwen3_5(tmp_path / "base"), tmp_path / "copy"
    adapted = save_lora(trained_on.from_pretrained(base), tmp_path / "a", r"model\..*(q|down)_proj")
    copy.mkdir()
    save_renamed(str(tmp_path / "a"), checkpoints_skeleton(Job("generate", base)), copy)
    whole = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), copy)
    tokens = torch.arange(3, 12)[None]
    torch.testing.assert_close(whole(input_ids=tokens).logits, adapted(input_ids=tokens).logits)


def test_an_adapter_with_a_tensor_left_over_is_refused(tiny_model, tmp_path):
    deeper = reference(save_tiny_model(tmp_path / "deeper", num_hidden_layers=3))
    get_peft_model(deeper, LoraConfig()).save_pretrained(tmp_path / "adapter")
    for engine in ("builtin", "vllm"):
        with pytest.raises(InputError, match="4 of the 12 tensors"):
            engine_for("generate", tiny_model, adapter=tmp_path / "adapter", engine=engine)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that has no GPU")
def test_a_torch_that_cannot_use_the_gpu_is_named_as_the_cause(tiny_model):
    with pytest.raises(InputError, match=r"torch .* cannot use the GPU.*--devices cpu"):
        load_engine(Job("generate", tiny_model), ["cuda:0"])
