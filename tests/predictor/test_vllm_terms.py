"""Logged figures are from the llm-d planner project's start-ups on an H100 (Apache-2.0)."""

import msgspec
import pytest

from vramplan import Hardware, Job
from vramplan.core.shape import RecurrentState
from vramplan.memory import inference as vllm

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
H100 = Hardware("H100-80GB")


def serve(model=LLAMA, **changes):
    job = Job(
        "serve", model, vllm_version="0.19.0", gpu_memory_utilization=0.95, max_model_len=8192
    )
    return job.replace(**changes)


@pytest.mark.parametrize(
    ("job", "logged_gib"),
    [
        (serve(), 58.11),
        (serve(dtype="float32"), 42.8),
        (serve(rollout_tp_size=4), 67.44),
        (serve("Qwen/Qwen3-30B-A3B"), 15.41),
        (serve("Qwen/Qwen3-14B", vllm_version="0.16.0"), 41.94),
    ],
)
def test_the_kv_pool_matches_vllms_log(predictor, job, logged_gib):
    prediction = predictor.predict(job, Hardware("H100-80GB", job.settings.rollout_tp_size))
    assert prediction.kv_cache_mib / 1024 == pytest.approx(logged_gib, rel=0.01)


def test_one_request_must_fit_the_pool(predictor):
    job = serve("Qwen/Qwen3-32B", vllm_version="0.11.0", gpu_memory_utilization=0.9)
    assert predictor.predict(job.replace(max_model_len=16000), H100).label == "within_margin"
    refused = predictor.predict(job.replace(max_model_len=32000), H100)
    assert refused.label == "memory_failure"
    assert "one request of 32,000 tokens" in refused.refusal
    halved = job.replace(max_model_len=32000, kv_cache_dtype="fp8")
    assert predictor.predict(halved, H100).label == "within_margin"


def test_a_neighbour_on_the_gpu_makes_vllm_refuse_until_0_34(predictor):
    shared = H100.replace(occupied_mib=10_000)
    assert "refuses to start" in predictor.predict(serve(), shared).refusal
    newest = predictor.predict(serve(vllm_version="0.34.0"), shared)
    assert newest.refusal is None
    assert H100.capacity_mib - 2048 < newest.peak_mib <= H100.capacity_mib - 1024


def test_graphs_come_out_of_the_pool_from_0_21_on_nvidia():
    def graphs_taken_mib(hardware):
        old, new = (vllm.engine(serve(vllm_version=v), hardware) for v in ("0.19.0", "0.21.0"))
        return old.kv_cache_mib - new.kv_cache_mib

    assert graphs_taken_mib(H100) == pytest.approx(0.91 * 1024, rel=0.1)
    assert graphs_taken_mib(Hardware("MI300X")) == 0


def test_the_second_runner_leaves_graphs_out_of_the_budget_until_0_29():
    def above_budget_mib(version):
        share = vllm.engine(serve(vllm_version=version), H100)
        parts = (share.weights_mib, share.activations_mib, share.buffers_mib, share.graphs_mib)
        return sum(parts) + share.kv_cache_mib - share.budget_mib

    graphs_mib = vllm.engine(serve(), H100).graphs_mib
    assert above_budget_mib("0.28.0") - above_budget_mib("0.29.0") == pytest.approx(graphs_mib)


def test_a_colocated_hybrid_engine_needs_its_state_blocks_too():
    hybrid = msgspec.structs.replace(
        serve().shape, attention_layers=8, state=RecurrentState(24, 24576, 524288, is_float32=True)
    )
    job = Job("grpo", "hybrid", "verl", shape=hybrid, vllm_version="0.24.0", max_model_len=2048)
    job = job.replace(gpu_memory_utilization=0.3, enforce_eager=False)
    few, many = (
        vllm.engine(job.replace(max_num_seqs=n), H100).admissions(0)[-1] for n in (64, 1024)
    )
    assert few.need_mib < few.available_mib
    assert many.need_mib == 1024 * 8 * 528 * 4096 / 2**20 > many.available_mib


def test_quantisation_shrinks_the_layers_and_not_the_embeddings():
    full, fp8 = (vllm.engine(serve(quantization=q), H100).weights_mib for q in ("none", "fp8"))
    assert full - fp8 == pytest.approx((8_030_261_248 - 2 * 128_256 * 4096) / 2**20)


def test_a_latent_cache_is_not_split_by_tensor_parallelism():
    latent = msgspec.structs.replace(serve().shape, latent_kv_dim=576)
    for size in (1, 4):
        job = Job("serve", "latent", shape=latent, max_model_len=8192, rollout_tp_size=size)
        assert vllm.engine(job, H100).request_mib == 8192 * 32 * 576 * 2 / 2**20


def test_sliding_layers_hold_only_their_window_and_one_batch():
    sliding = msgspec.structs.replace(serve().shape, sliding_window=1025, sliding_layers=32)
    job = Job("serve", "sliding", shape=sliding, max_num_batched_tokens=1024)
    assert vllm.engine(job, H100).request_mib == (2048 + 16) * 32 * 2 * 8 * 128 * 2 / 2**20
