"""Start-ups that vLLM's users reported. The configs are close to the real ones, not copies."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from vramplan import Hardware, Job, Predictor
from vramplan.cli.main import main
from vramplan.core.cards import catalog
from vramplan.core.carriage import with_margin
from vramplan.frameworks.vllm.settings import server_defaults
from vramplan.memory.inference import engine

SMALL, HYBRID = "Qwen3-4B-Instruct-2507", "Qwen3.6-27B-FP8"
UTILIZATION = "--gpu-memory-utilization"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, config in json.loads(Path(__file__).with_name("configs.json").read_text()).items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def check(models, tmp_path):
    def run(model, flags, card, version, gpus=1):
        script = tmp_path / "serve.sh"
        script.write_text(f"vllm serve {model if '/' in model else models / model} {flags}\n")
        where = ["--gpu", card, "--gpus", str(gpus), "--set", f"vllm_version={version}"]
        return json.loads(CliRunner().invoke(main, ["check", str(script), *where, "--json"]).stdout)

    return run


@pytest.mark.parametrize(("gpus", "logged_mib"), [(1, 12104), (2, 15753)])
def test_the_defaults_serve_on_an_l4(check, gpus, logged_mib):
    found = check(SMALL, f"--max-model-len 4096 -tp {gpus}", "L4", "0.32.0", gpus)
    assert found["fits"]
    assert found["kv_cache_mib"] == pytest.approx(logged_mib, rel=0.02)


def test_a_budget_that_left_no_room_for_the_warm_up_is_not_approved(check):
    found = check("gpt-oss-20b", f"{UTILIZATION} 0.95 --max-model-len 8192", "H100-80GB", "0.19.0")
    assert not found["fits"]
    assert found["fix"]["vllm_gpu_memory_utilization"] < 0.95
    assert found["kv_cache_mib"] == pytest.approx(59873, rel=0.02)
    assert found["terms"]["serving"]["vllm_weights"] / 1024 == pytest.approx(13.64, rel=0.01)


def test_the_old_engine_profiles_a_whole_prompt(check):
    flags = f"{UTILIZATION} 0.9 --max-model-len 29000"
    found = check("meta-llama/Llama-3.1-8B-Instruct", flags, "RTX-3090", "0.6.4")
    assert found["label"] == "memory_failure"
    assert found["kv_cache_mib"] / 1024 == pytest.approx(2.89, rel=0.05)


def test_suggest_gives_the_old_engine_room_for_a_whole_prompt():
    job = ["serve", "--model", "Qwen/Qwen2.5-7B-Instruct", "--set", "vllm_version=0.6.4"]
    result = CliRunner().invoke(main, ["suggest", *job, "--gpu", "A100-80GB", "--json"])
    assert json.loads(result.stdout)["candidates"][0]["settings"]["max_num_batched_tokens"] == 32768


def test_gemma_4_starts_because_most_layers_slide(check):
    flags = f"--max-model-len 131072 {UTILIZATION} 0.9 --enforce-eager"
    found = check("gemma-4-26B-A4B", flags, "A100-80GB", "0.19.0")
    assert found["label"] == "within_margin"
    assert found["kv_cache_mib"] / 1024 == pytest.approx(21.5, rel=0.02)
    assert found["terms"]["serving"]["vllm_weights"] / 1024 == pytest.approx(48.5, rel=0.01)


def test_profiling_a_video_leaves_a_small_budget_no_pool(check):
    found = check("Qwen2.5-VL-3B-Instruct", f"{UTILIZATION} 0.3", "A100-80GB", "0.8.5")
    assert found["label"] == "memory_failure"
    assert any("vision" in note for note in found["notes"])


def test_a_hybrid_model_needs_a_state_block_for_each_sequence(check):
    def found(flags="", version="0.23.0"):
        return check(HYBRID, f"{UTILIZATION} 0.95 {flags}", "H100-80GB", version)

    assert "Mamba cache blocks" in found()["refusal"]
    assert found("--max-num-seqs 512")["fits"]
    assert found("--enforce-eager")["label"] == "within_margin"
    assert found(version="0.19.0")["label"] == "within_margin"


def test_the_state_blocks_are_those_that_vllm_counted(models):
    job = Job("serve", str(models / HYBRID), vllm_version="0.23.0", gpu_memory_utilization=0.95)
    vllm = engine(job, Hardware("H100-80GB"))
    assert vllm.kv_cache_mib / vllm.block_mib == pytest.approx(856, rel=0.02)


def test_suggest_keeps_within_the_state_blocks(models):
    arguments = ["suggest", "serve", "--model", str(models / HYBRID), "--gpu", "H100-80GB"]
    best = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)["candidates"][0]
    assert 256 <= best["settings"]["max_num_seqs"] <= 856


@pytest.mark.parametrize(
    ("version", "utilization"), [("0.19.1", 0.9), ("0.20.0", 0.92), ("0.33.0", 0.92), ("0.34.0", 1)]
)
def test_the_default_utilization_is_the_releases(check, version, utilization):
    found = check("Qwen/Qwen2.5-7B-Instruct", "", "H100-80GB", version)
    assert found["settings"]["vllm_gpu_memory_utilization"] == utilization
    assert found["fits"]


def test_the_utilizations_other_name_is_read_and_mended(check):
    flags = "--device-memory-utilization 0.1"
    found = check("Qwen/Qwen2.5-7B-Instruct", flags, "H100-80GB", "0.35.0")
    assert found["label"] == "memory_failure"
    (mended,) = [line for line in found["diff"].splitlines() if line.startswith("+vllm")]
    assert mended.count("memory-utilization") == 1


@pytest.mark.parametrize(("version", "tokens"), [("0.27.0", 8192), ("0.28.0", 16384)])
def test_the_largest_cards_batch_more_tokens(check, version, tokens):
    found = check("Qwen/Qwen2.5-7B-Instruct", "", "B200", version)
    assert found["settings"]["max_num_batched_tokens"] == tokens


@pytest.mark.parametrize(("version", "fits"), [("0.27.0", True), ("0.28.0", False)])
def test_bitsandbytes_is_refused_where_vllm_lacks_it(check, version, fits):
    found = check("Qwen/Qwen2.5-7B-Instruct", "-q bitsandbytes", "H100-80GB", version)
    assert found["fits"] == fits
    assert any("bitsandbytes" in problem for problem in found["problems"]) != fits


@pytest.mark.parametrize("minor", [6, 8, 11, 19, 20, 24, 26, 28, 32, 35])
def test_vllms_defaults_are_approved_on_every_card(minor):
    predictor = Predictor.load(learned=False)
    job = Job("serve", "Qwen/Qwen3-4B", vllm_version=f"0.{minor}.4", max_model_len=4096)
    # Where CUDA graphs are outside the budget, they all but fill the smaller V100.
    for card in catalog().keys() - {"V100-16GB"}:
        hardware = with_margin(job, Hardware(card))
        usual = job.unless_given(server_defaults(job, hardware))
        assert predictor.predict(usual, hardware).approved, card


def test_a_checkpoint_that_is_expanded_is_sized_in_16_bits(models):
    job = Job("grpo", str(models / "gpt-oss-20b"), "verl", quantization="none")
    weights_mib = engine(job, Hardware("H100-80GB")).weights_mib
    assert weights_mib == pytest.approx(2 * job.shape.parameters / 2**20, rel=0.001)
