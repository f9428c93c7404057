import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.engine.helpers import assert_logps, drain, engine_for, mixed_pairs, reference
from tests.tiny import save_tiny_model, tiny_tokenizer
from vramplan import InputError, Job
from vramplan.engine import load_engine
from vramplan.engine.loading import refuse_misplaced

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "targets", [["q_proj", "down_proj"], r".*language_model\..*\.down_proj", "all-linear"]
)
def test_an_adapter_of_a_multimodal_model_reaches_its_text_side(tmp_path, targets):
    text = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["full_attention"]}
    text |= {"use_cache": False}  # Older releases have no cache without a linear layer.
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    adapted = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    engine = engine_for("precompute", tmp_path / "base", adapter=tmp_path / "adapter")
    assert_logps(drain(engine, mixed_pairs()), mixed_pairs(), adapted.eval())
    refuse_misplaced(engine.job)


def test_an_adapter_with_a_tensor_left_over_is_refused(tiny_model, tmp_path):
    deeper = reference(save_tiny_model(tmp_path / "deeper", num_hidden_layers=3))
    get_peft_model(deeper, LoraConfig()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="4 of the 12 tensors"):
        engine_for("generate", tiny_model, adapter=tmp_path / "adapter")
    with pytest.raises(InputError, match="vLLM would ignore 4 of the 12 tensors"):
        engine_for("generate", tiny_model, adapter=tmp_path / "adapter", engine="vllm")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that has no GPU")
def test_a_torch_that_cannot_use_the_gpu_is_named_as_the_cause(tiny_model):
    with pytest.raises(InputError, match=r"torch .* cannot use the GPU.*--devices cpu"):
        load_engine(Job("generate", tiny_model), ["cuda:0"])
