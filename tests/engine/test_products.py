"""Each of the CPU's matmul libraries, and the choice among them."""

import time

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.engine.helpers import assert_both_engines_match, engine_for, reference
from tests.tiny import save_tiny_model
from vramplan.engine import products
from vramplan.engine.products import DEFAULT, LIBRARIES, Library

pytestmark = pytest.mark.slow

PACKED = LIBRARIES[0]


@pytest.fixture
def prefer(monkeypatch):
    def choose(library):
        if library not in products.best_seconds(torch.ones(8, 8), rows=1):
            pytest.skip(f"this torch lacks {library.name}")
        monkeypatch.setattr(products, "_FEWEST_ELEMENTS", 0)
        monkeypatch.setattr(products, "_SAMPLE_ELEMENTS", 1000)
        monkeypatch.setattr(products, "ranked", lambda _: [library, DEFAULT])

    return choose


def libraries_in(engine):
    return [each.library for each in engine._model.module.modules() if hasattr(each, "library")]


@pytest.mark.parametrize("library", [each for each in LIBRARIES if each is not DEFAULT])
def test_each_library_matches_transformers(library, prefer, tmp_path):
    prefer(library)
    model = reference(save_tiny_model(tmp_path, "qwen2", tie_word_embeddings=False))
    torch.nn.init.normal_(model.model.layers[0].self_attn.v_proj.bias)
    model.save_pretrained(tmp_path)
    assert assert_both_engines_match(tmp_path, model) == []
    assert libraries_in(engine_for("precompute", tmp_path)) == [library] * 14


def test_an_adapter_can_still_read_its_layers_weights(prefer, tiny_model, tmp_path):
    prefer(PACKED)
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_dora=True)
    adapted = get_peft_model(reference(tiny_model), config).eval()
    adapted.save_pretrained(tmp_path)
    assert assert_both_engines_match(tiny_model, adapted, adapter=tmp_path) == []
    assert libraries_in(engine_for("precompute", tiny_model, adapter=tmp_path)) == [PACKED] * 12


@pytest.mark.skipif(not psutil.LINUX, reason="pages are given back on Linux")
def test_packing_leaves_no_second_copy_of_a_mapped_checkpoint(prefer, tmp_path):
    prefer(PACKED)
    save_tiny_model(tmp_path, hidden_size=512, intermediate_size=4096)
    engine = engine_for("precompute", tmp_path)
    file = (tmp_path / "model.safetensors").resolve()
    (mapped,) = (each for each in psutil.Process().memory_maps() if each.path == str(file))
    assert PACKED in libraries_in(engine)
    assert mapped.rss < 0.2 * file.stat().st_size


def test_the_fastest_library_wins_and_the_earlier_of_near_equals(monkeypatch):
    now = [0.0]

    def taking(seconds):
        return Library(f"{seconds}", lambda *_: now.append(now[-1] + seconds))

    def refuse(*_):
        raise RuntimeError("not for this precision")

    offered = taking(3), Library("absent", refuse), taking(1.1), taking(1), taking(2)
    monkeypatch.setattr(products, "LIBRARIES", offered)
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    assert [each.name for each in products.ranked(torch.ones(512, 512))] == ["1.1", "1", "2", "3"]
