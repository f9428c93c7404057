import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from vramplan import Hardware, Job
from vramplan.core import cards, models

CUDA_CARDS = [card for card in cards.catalog().values() if card.backend == "cuda"]
SHARDED = ("weights", "gradients", "optimizer_state", "critic_weights", "critic_optimizer_state")

gpu_counts = st.sampled_from([1, 2, 3, 4, 8, 16, 64, 512])
hardware = st.builds(Hardware, st.sampled_from(["A100-40GB", "H100-80GB", "MI250X"]), gpu_counts)
rl_jobs = st.builds(
    Job,
    st.sampled_from(["grpo", "ppo"]),
    st.sampled_from(sorted(models.catalog())),
    lora_rank=st.sampled_from([0, 8, 64]),
    train_batch_size=st.integers(1, 2048),
    rollout_n=st.integers(1, 16),
    actor_micro_batch=st.integers(1, 64),
    max_prompt_length=st.integers(16, 4096),
    max_response_length=st.integers(16, 8192),
    mean_prompt_length=st.none() | st.integers(8, 2048),
    mean_response_length=st.none() | st.integers(8, 4096),
    assume_lengths=st.sampled_from(["typical", "cap"]),
    total_training_steps=st.sampled_from([1, 5, 500]),
    vllm_gpu_memory_utilization=st.floats(0.1, 0.9),
    vllm_version=st.sampled_from([None, "0.18.0", "0.24.0"]),
    rollout_tp_size=st.sampled_from([1, 2]),
    sequence_parallel_size=st.sampled_from([1, 2]),
    strategy=st.sampled_from(["fsdp", "fsdp2"]),
    parameter_offload=st.booleans(),
    optimizer_offload=st.booleans(),
    free_cache_engine=st.booleans(),
    use_dynamic_bsz=st.booleans(),
    use_remove_padding=st.booleans(),
    use_fused_kernels=st.booleans(),
    gradient_checkpointing=st.booleans(),
)
serve_jobs = st.builds(
    Job,
    st.just("serve"),
    st.sampled_from(sorted(models.catalog())),
    vllm_gpu_memory_utilization=st.floats(0.1, 0.95),
    max_model_len=st.integers(128, 32768),
)


@pytest.mark.parametrize(
    "name",
    [
        "actor_micro_batch",
        "ppo_max_token_len_per_gpu",
        "max_prompt_length",
        "max_response_length",
        "mean_prompt_length",
        "mean_response_length",
        "total_training_steps",
    ],
)
@given(job=rl_jobs, hardware=hardware, more=st.integers(1, 2000))
def test_more_work_never_lowers_a_stage(predictor, name, job, hardware, more):
    value = getattr(job.settings, name) or 100
    smaller = predictor.predict(job.replace(**{name: value}), hardware)
    larger = predictor.predict(job.replace(**{name: value + more}), hardware)
    assert all(larger.stages[stage] >= mib for stage, mib in smaller.stages.items())


@given(job=rl_jobs, hardware=hardware, more=st.integers(1, 64))
def test_more_gpus_never_raise_a_sharded_term(predictor, job, hardware, more):
    fewer = predictor.predict(job, hardware).terms
    many = predictor.predict(job, hardware.replace(gpu_count=hardware.gpu_count + more)).terms
    for stage, terms in fewer.items():
        assert all(many[stage].get(name, 0) <= terms.get(name, 0) for name in SHARDED)


@settings(max_examples=100)
@given(job=rl_jobs | serve_jobs, gpu_count=gpu_counts, card=st.sampled_from(CUDA_CARDS))
def test_a_larger_card_never_turns_a_fit_into_a_failure(predictor, job, gpu_count, card):
    """One card grows: vLLM's kernels and batch differ between cards of one size."""
    larger = [
        replace(card, total_mib=card.total_mib + more_mib, usable_mib=card.usable_mib + more_mib)
        for more_mib in (0, 16_000, 32_000, 64_000, 128_000)
    ]
    failures = [
        predictor.predict(job, Hardware(each, gpu_count)).label == "memory_failure"
        for each in larger
    ]
    assert failures == sorted(failures, reverse=True)


@settings(max_examples=200)
@given(job=rl_jobs | serve_jobs, hardware=hardware)
def test_a_predictions_fields_agree(predictor, job, hardware):
    prediction = predictor.predict(job, hardware)
    assert prediction.peak_low_mib < prediction.peak_mib < prediction.peak_high_mib
    assert prediction.peak_mib == max(prediction.stages.values())
    assert prediction.limiting_stage in prediction.stages
    for stage, terms in prediction.terms.items():
        assert sum(terms.values()) == pytest.approx(prediction.stages[stage], abs=0.1)
    if prediction.label == "within_margin":
        assert 0.5 <= prediction.p_fit <= 1
    else:
        assert 0 <= prediction.p_fit <= 0.5
        assert not prediction.approved
