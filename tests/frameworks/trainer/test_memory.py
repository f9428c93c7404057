import pytest

from benchmarks.trl_memory import DEVELOPMENT_SEED, compare, draw_cases
from vramplan import Hardware, Job, Predictor
from vramplan.core.units import MIB
from vramplan.frameworks.nemo_rl import memory as nemo_rl
from vramplan.frameworks.trl import memory as trl

pytestmark = pytest.mark.slow

QWEN = "Qwen/Qwen2.5-7B-Instruct"
PARAMETERS_MIB = 7_615_616_512 / MIB
ONE, EIGHT = Hardware("H100-80GB"), Hardware("H100-80GB", 8)


def terms(kind="dpo", hardware=ONE, **settings):
    return trl.footprint(Job(kind, QWEN, "trl", **settings), hardware).terms


@pytest.mark.parametrize("index", [2, 5, 10, 11, 24])
def test_the_formula_matches_the_real_trainer(index, tmp_path):
    predicted, measured = compare(draw_cases(DEVELOPMENT_SEED, index + 1)[index], tmp_path)
    assert predicted == pytest.approx(measured, rel=0.05)


def test_trl_loads_fp32_unless_told():
    assert terms()["training"]["weights"] == 4 * PARAMETERS_MIB
    assert terms(dtype="bf16")["training"]["weights"] == 2 * PARAMETERS_MIB


@pytest.mark.parametrize(
    "settings", [{"lora_rank": 16}, {"precompute_ref_log_probs": True}, {"ref_logps_given": True}]
)
def test_dpo_can_do_without_a_reference_model(settings):
    assert terms()["training"]["reference_weights"] == 4 * PARAMETERS_MIB
    assert all("reference_weights" not in stage for stage in terms(**settings).values())


def test_the_precompute_batch_moves_only_its_own_stage():
    small, large = (
        terms(precompute_ref_log_probs=True, precompute_ref_batch_size=size) for size in (8, 32)
    )
    assert small["training"] == large["training"]
    assert large["precompute"]["inference_pass"] > small["precompute"]["inference_pass"]


def test_fsdp_holds_whole_gradients_unless_it_syncs_each_batch():
    accumulating = {"strategy": "fsdp2", "gradient_accumulation_steps": 4}
    assert "unreduced_gradients" not in terms("sft", EIGHT, **accumulating)["training"]
    unsynced = terms("sft", EIGHT, sync_each_batch=False, **accumulating)["training"]
    assert unsynced["unreduced_gradients"] + unsynced["gradients"] == 2 * PARAMETERS_MIB


def test_offload_moves_the_state_to_the_host():
    job = Job("sft", QWEN, strategy="zero2", optimizer_offload=True)
    footprint = trl.footprint(job, EIGHT)
    assert "optimizer_state" not in footprint.terms["training"]
    assert footprint.host_mib > 16 * PARAMETERS_MIB


def test_qlora_leaves_the_embeddings_in_full():
    weights_mib = terms("sft", lora_rank=8, load_in_4bit=True, dtype="bf16")["training"]["weights"]
    embeddings_mib = 2 * 152064 * 3584 / MIB
    expected = 2 * embeddings_mib + 0.5625 * (PARAMETERS_MIB - embeddings_mib)
    assert weights_mib == pytest.approx(expected, rel=0.01)


def test_only_nemo_rl_holds_full_logits():
    settings = {"actor_micro_batch": 8, "max_length": 8192, "lora_rank": 8}
    logits_mib = 8 * 8192 * 152064 * 4 / MIB
    nemo = nemo_rl.footprint(Job("sft", QWEN, "nemo-rl", **settings), EIGHT).terms["training"]
    chunked = terms("sft", EIGHT, strategy="fsdp2", **settings)["training"]
    assert nemo["output_head"] > logits_mib > chunked.get("output_head", 0)


def test_a_sleeping_engine_gives_its_pool_to_training():
    grpo = {"use_vllm": True, "lora_rank": 16, "dtype": "bf16"}
    assert terms("grpo", **grpo)["training"]["kv_cache"] > 0
    assert "kv_cache" not in terms("grpo", vllm_enable_sleep_mode=True, **grpo)["training"]


def test_vllm_refuses_to_start_beside_fp32_weights():
    job = Job("grpo", QWEN, "trl", use_vllm=True, lora_rank=16, vllm_gpu_memory_utilization=0.7)
    prediction = Predictor.load().predict(job, ONE)
    assert (prediction.label, prediction.basis) == ("memory_failure", "extrapolated")
    free_memory, _ = trl.footprint(job, ONE).admissions
    assert free_memory.need_mib > free_memory.available_mib
