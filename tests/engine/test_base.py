"""Running out of memory, the probe's worst case, and loading."""

import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.engine.helpers import drain, engine_for, mixed_pairs, mixed_prompts, prompts, tokens
from vramplan.core.errors import DoesNotFitError, InputError
from vramplan.core.job import Job
from vramplan.core.work import Completions, RowError
from vramplan.engine import is_out_of_memory, load_engine

pytestmark = pytest.mark.slow


def run_out_when(engine, condition):
    """Makes torch's real allocator fail in the last layer, given the pass's number of tokens."""

    def hook(module, arguments):
        if condition(arguments[0].shape[1]):
            torch.empty(2**60, dtype=torch.uint8)

    engine._model.module.model.layers[-1].mlp.register_forward_pre_hook(hook)


def test_generation_shrinks_midway_and_gives_the_same_results(tiny_model):
    settings = {"n": 3, "max_new_tokens": 30, "stop": list("abcdefghij")}
    unbroken, engine = (engine_for("generate", tiny_model, **settings) for _ in range(2))
    run_out_when(
        engine, lambda _: engine.model_tokens > 230 and engine.job.given["max_num_seqs"] > 2
    )
    assert drain(engine, mixed_prompts()) == drain(unbroken, mixed_prompts())
    assert engine.generated_tokens == unbroken.generated_tokens
    assert "max_num_seqs=2" in engine.notes[-1]


def test_precompute_shrinks_and_gives_the_same_results(tiny_model):
    unbroken, engine = (engine_for("precompute", tiny_model) for _ in range(2))
    run_out_when(engine, lambda count: count > 200)
    expected = [each.chosen for each in drain(unbroken, mixed_pairs())]
    assert [each.chosen for each in drain(engine, mixed_pairs())] == pytest.approx(
        expected, abs=1e-3
    )
    assert engine.job.settings.max_num_batched_tokens == 128


def test_shrinking_frees_the_old_cache_at_once(tiny_model):
    engine = engine_for("generate", tiny_model)
    drain(engine, mixed_prompts())
    keys = weakref.ref(engine._cache.prompts.layers[0][0])
    run_out_when(engine, lambda _: engine.job.settings.max_num_seqs == 8)
    engine.submit(mixed_prompts()[0])
    engine.step()
    assert keys() is None


def test_a_row_too_long_for_the_memory_fails_alone(tiny_model):
    engine = engine_for("generate", tiny_model, longest_prompt_length=20)
    run_out_when(engine, lambda count: count > 100)
    results = drain(engine, prompts(tokens(0, 9), tokens(1, 900), tokens(2, 9)))
    assert [type(result) for result in results] == [Completions, RowError, Completions]
    assert engine.job.settings.max_num_seqs == 8


def test_when_nothing_fits_no_row_is_blamed(tiny_model):
    engine = engine_for("precompute", tiny_model)
    run_out_when(engine, lambda _: True)
    with pytest.raises(DoesNotFitError, match="devices_per_replica"):
        drain(engine, mixed_pairs())


def test_only_allocation_failures_count_as_out_of_memory():
    with pytest.raises(RuntimeError) as mismatch:
        torch.ones(2) @ torch.ones(3)
    assert not is_out_of_memory(mismatch.value)
    assert is_out_of_memory(torch.OutOfMemoryError("CUDA out of memory."))


@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize("kind", ["generate", "precompute"])
def test_stress_runs_the_largest_pass_and_leaves_results_alone(tiny_model, kind, is_packed):
    requests = mixed_prompts() if kind == "generate" else mixed_pairs()
    fresh, engine = (engine_for(kind, tiny_model, max_num_batched_tokens=256) for _ in range(2))
    if not is_packed:
        fresh._model.packed_tokens = engine._model.packed_tokens = 0
    sizes = []
    mlp = engine._model.module.model.layers[0].mlp
    mlp.register_forward_pre_hook(lambda _, arguments: sizes.append(arguments[0].numel()))
    engine.stress(requests)
    stressed = max(sizes)
    assert engine.idle
    assert drain(engine, requests) == drain(fresh, requests)
    assert max(sizes) == stressed


def test_a_split_model_is_loaded_with_half_of_its_layers_on_each_gpu(tiny_model, monkeypatch):
    """transformers takes the map that two GPUs would get, with the CPU standing in for both."""
    asked, load = {}, AutoModelForCausalLM.from_pretrained

    def load_on_the_cpu(*arguments, device_map=None, **options):
        asked.update(device_map or {})
        return load(*arguments, device_map=device_map and dict.fromkeys(asked, "cpu"), **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load_on_the_cpu)
    monkeypatch.setattr("vramplan.engine.torch_problem", lambda _: None)
    split = load_engine(Job("precompute", tiny_model, dtype="fp32"), ["cuda:0", "cuda:1"])
    half = split.job.shape.layers // 2
    places = [asked[f"model.layers.{layer}"] for layer in range(2 * half)]
    assert places == ["cuda:0"] * half + ["cuda:1"] * half
    assert (asked["model.embed_tokens"], asked["lm_head"]) == ("cuda:0", "cuda:1")
    assert drain(split, mixed_pairs()) == drain(engine_for("precompute", tiny_model), mixed_pairs())


def test_a_folder_without_weights_is_explained(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(InputError, match="Cannot load the weights"):
        engine_for("generate", tmp_path)


def test_missing_weights_are_refused_not_made_up(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    weights = load_file(tiny_model / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        engine_for("precompute", tmp_path)


def test_a_quantization_that_loading_cannot_make_is_refused(tiny_model):
    with pytest.raises(InputError, match="stored so"):
        engine_for("precompute", tiny_model, quantization="fp8")
