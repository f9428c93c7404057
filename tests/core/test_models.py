import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.pinned import pinned_transformers
from vramplan import CannotJudgeError, InputError
from vramplan.core import meta_shape, models
from vramplan.core.build_catalog import build_shapes

SMALL = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 100}


def config_folder(folder, model_type, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **SMALL, **config}))
    return str(folder)


@pytest.mark.slow
@pinned_transformers
def test_the_catalog_is_what_transformers_builds():
    assert build_shapes() == models.catalog()


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        ("Qwen/Qwen2.5-Math-7B", "max_positions", 4096),
        ("Qwen/Qwen3-4B-Base", "max_positions", 32768),
        ("Qwen/Qwen3-4B-Instruct-2507", "max_positions", 262144),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", "tied_embeddings", False),
        ("Qwen/Qwen3.5-9B", "dtype", "bfloat16"),
        ("lmsys/gpt-oss-20b-bf16", "quantization", "none"),
        ("NousResearch/Llama-2-70b-hf", "parameters", 68_976_648_192),
    ],
)
def test_variants_keep_what_sets_them_apart(model, field, value):
    assert getattr(models.catalog()[model], field) == value


def test_lora_sizes_equal_the_published_ones():
    assert models.load_shape("Qwen/Qwen2.5-7B-Instruct").lora_parameters(64) == 161_480_704
    assert models.load_shape("microsoft/phi-4-mini-instruct").lora_parameters(64) == 92_274_688


@pytest.mark.parametrize(
    ("model_type", "targets"), [("llama", ["q_proj", "v_proj"]), ("gpt2", "all-linear")]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_sizes_equal_pefts(tmp_path, model_type, targets):
    folder = config_folder(tmp_path, model_type)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        adapted = get_peft_model(model, LoraConfig(r=8, target_modules=targets))
    names = [targets] if isinstance(targets, str) else targets
    trained, _ = adapted.get_nb_trainable_parameters()
    assert models.load_shape(folder).lora_parameters(8, names) == trained


def test_experts_count_as_active_only_where_a_token_uses_them():
    shape = models.load_shape("Qwen/Qwen3-30B-A3B")
    assert shape.active_parameters == pytest.approx(3.3e9, rel=0.03)


def test_latent_attention_caches_its_latent_whatever_the_parallelism(tmp_path):
    folder = config_folder(
        tmp_path, "deepseek_v3", num_key_value_heads=4, kv_lora_rank=32, qk_rope_head_dim=8
    )
    shape = models.load_shape(folder)
    assert shape.kv_elements_per_token(1) == shape.kv_elements_per_token(4) == 4 * (32 + 8)


def test_a_hybrid_model_caches_only_its_attention_layers(tmp_path):
    assert models.load_shape(config_folder(tmp_path, "qwen3_next")).attention_layers == 1


def test_a_quantised_checkpoint_is_noticed(tmp_path):
    awq = {"quant_method": "awq", "bits": 4}
    folder = config_folder(tmp_path, "llama", quantization_config=awq)
    assert models.load_shape(folder).quantization == "int4"


def test_the_same_config_is_built_once(tmp_path, monkeypatch):
    first = models.load_shape(config_folder(tmp_path / "a", "qwen2", num_key_value_heads=1))
    monkeypatch.delattr(meta_shape, "shape_of_folder")
    second = models.load_shape(config_folder(tmp_path / "b", "qwen2", num_key_value_heads=1))
    assert second == first


def test_a_models_own_code_needs_trust(tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = config_folder(tmp_path, "own", auto_map=auto_map)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="--trust-remote-code"):
        models.load_shape(folder)
    assert not (tmp_path / "ran").exists()


def test_models_that_cannot_be_planned_say_why(tmp_path):
    with pytest.raises(InputError, match=r"no config\.json"):
        models.load_shape(str(tmp_path))
    with pytest.raises(InputError, match="cannot build"):
        models.load_shape(config_folder(tmp_path / "t5", "no-such-type"))
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(CannotJudgeError, match="no attention"):
        models.load_shape(str(tmp_path))


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(403, "GatedRepo", "Accept its terms"), (404, "RepoNotFound", "not on the hub")],
)
def test_the_hubs_refusals_say_what_to_do(monkeypatch, tmp_path, status, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with pytest.raises(InputError, match=message):
            models.load_shape(f"example/{code}")
        server.shutdown()


def test_a_dtype_that_only_the_text_config_gives_is_read(tmp_path):
    text = {"dtype": "bfloat16", "num_hidden_layers": 1}
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": {"depth": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert models.load_shape(str(tmp_path)).dtype == "bfloat16"
