"""Planning generation by vLLM, which needs no vLLM."""

from pathlib import Path

import pytest

from vramplan import (
    Hardware,
    InputError,
    Job,
    Measurement,
    Plan,
    Predictor,
    local_hardware,
    suggest,
)
from vramplan.core.cards import sized_card
from vramplan.frameworks.builtin import engines
from vramplan.frameworks.builtin.with_vllm import as_server

QWEN = "Qwen/Qwen2.5-7B-Instruct"
H100 = Hardware("H100-80GB")


@pytest.fixture
def installed_vllm(tmp_path, monkeypatch):
    """As much of the package as the choice reads."""
    (models := tmp_path / "vllm" / "model_executor" / "models").mkdir(parents=True)
    (tmp_path / "vllm" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(engines, "is_installed", lambda: True)
    engines._obstacle.cache_clear()
    return models / "registry.py"


@pytest.mark.parametrize(
    ("registry", "settings", "device", "engine"),
    [
        ('{"LlamaForCausalLM": ()}', {"engine": "auto"}, "H100-80GB", "vllm"),
        ('{"LlamaForCausalLM": ()}', {"engine": "builtin"}, "H100-80GB", "builtin"),
        ('{"LlamaForCausalLM": ()}', {}, "cpu", "builtin"),
        ('{"LlamaForCausalLM": ()}', {"quantization": "nf4"}, "H100-80GB", "builtin"),
        ('_PREVIOUSLY_SUPPORTED_MODELS = {"LlamaForCausalLM": ""}', {}, "H100-80GB", "builtin"),
    ],
)
def test_auto_takes_vllm_where_it_can(
    installed_vllm, tiny_model, registry, settings, device, engine
):
    installed_vllm.write_text(registry)
    hardware = local_hardware("cpu") if device == "cpu" else H100
    assert suggest(Job("generate", tiny_model, **settings), hardware).settings["engine"] == engine


def test_a_plan_of_version_1_stays_with_the_built_in_engine(installed_vllm):
    plan = Plan.load(Path(__file__).parents[1] / "samples" / "plan-v1.yaml")
    assert not engines.uses_vllm(plan.tuned_job)


@pytest.mark.parametrize(
    ("model", "card", "gpus", "split"),
    [(QWEN, "L4", 2, 1), ("meta-llama/Llama-3.1-70B-Instruct", "A100-40GB", 8, 4)],
)
def test_a_worker_is_planned_as_a_server_that_starts(model, card, gpus, split):
    plan = suggest(Job("generate", model, engine="vllm"), Hardware(card, gpus))
    served = Predictor.load().predict(as_server(plan.tuned_job), Hardware(card, split))
    assert (plan.fits, plan.settings["devices_per_replica"]) == (True, split)
    assert (served.refusal, served.peak_mib) == (None, plan.best.prediction.peak_mib)


def test_one_engines_runs_do_not_correct_the_others():
    ours, theirs = (Job("generate", QWEN, engine=name) for name in ("builtin", "vllm"))
    predictor = Predictor.load()
    peak_mib = 1.1 * predictor.predict(ours, H100).peak_mib
    taught = predictor.with_measurements(
        [Measurement.of(ours, H100, "within_margin", peak_mib=peak_mib)]
    )
    assert taught.predict(ours, H100).basis == "measured"
    assert taught.predict(theirs, H100) == predictor.predict(theirs, H100)


def test_a_schema_needs_vllm():
    with pytest.raises(InputError, match="Only vLLM follows a JSON schema"):
        suggest(Job("generate", QWEN, engine="builtin", json_schema={"type": "object"}), H100)


def test_a_model_is_not_split_over_mig_instances():
    instance = sized_card("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9728)
    assert not suggest(Job("generate", QWEN), Hardware(instance, 7)).fits


def test_offline_a_catalog_model_is_known_by_its_type(installed_vllm, monkeypatch):
    def offline(model):
        raise InputError("no network")

    monkeypatch.setattr(engines, "config_file", offline)
    installed_vllm.write_text('"Qwen2ForCausalLM": ("qwen2", "Qwen2ForCausalLM"),')
    models = ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen3-8B")
    jobs = (Job("generate", model) for model in models)
    assert [engines.choose(job, Hardware("H100")) for job in jobs] == ["vllm", "builtin"]
