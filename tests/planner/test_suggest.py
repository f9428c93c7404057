import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vramplan
from vramplan import Hardware, InputError, Job, Predictor, planner
from vramplan.core.settings import DECLARATIONS

QWEN_7B = "Qwen/Qwen2.5-7B-Instruct"
QWEN_3B = "Qwen/Qwen2.5-3B-Instruct"
FOUR_A100 = Hardware("A100-40GB", 4)

JOBS = [
    Job("grpo", QWEN_7B, lora_rank=64),
    Job("grpo", QWEN_3B, max_response_length=8192),
    Job("ppo", "Qwen/Qwen2.5-1.5B-Instruct"),
    Job("grpo", "Qwen/Qwen3-0.6B", "trl", use_vllm=True, train_batch_size=32),
    Job("grpo", "Qwen/Qwen3-0.6B", "nemo-rl"),
    Job("dpo", QWEN_3B, train_batch_size=64),
    Job("rm", QWEN_3B, "nemo-rl", max_length=2048),
    Job("sft", QWEN_7B, lora_rank=16, quantization="nf4"),
    Job("serve", QWEN_7B),
    Job("generate", QWEN_7B),
    Job("precompute", QWEN_7B),
]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: f"{job.kind}-{job.framework}")
def test_candidates_are_approved_valid_and_leave_the_result_alone(job):
    plan = vramplan.suggest(job, FOUR_A100)
    assert plan.fits
    for candidate in plan.candidates:
        tuned = plan.job_with(candidate.tuned)
        assert Predictor.load().predict(tuned, FOUR_A100) == candidate.prediction
        assert candidate.prediction.approved
        assert planner.problems(tuned, FOUR_A100) == []
        assert all(DECLARATIONS[name].tunable for name in candidate.tuned)
        assert not candidate.tuned.keys() & job.given.keys()


@pytest.mark.parametrize("job", [JOBS[0], JOBS[5], JOBS[8]], ids=lambda job: job.kind)
def test_the_search_finds_what_trying_everything_finds(job):
    plan, predictor = vramplan.suggest(job, FOUR_A100), Predictor.load()
    everything = (plan.job_with(each) for each in planner.tunings(plan.base_job, FOUR_A100))
    fastest = next(
        each for each in everything if predictor.predict(each, FOUR_A100).p_fit_if_modelled >= 0.9
    )
    found = min(planner.cost(plan.job_with(each.tuned), FOUR_A100) for each in plan.candidates)
    assert found <= planner.cost(fastest, FOUR_A100)


@pytest.mark.parametrize("model", [QWEN_3B, QWEN_7B])
def test_offload_is_left_off_where_there_is_room(model):
    job = Job("grpo", model, lora_rank=64, train_batch_size=32, rollout_n=2)
    settings = vramplan.suggest(job, FOUR_A100).settings
    assert not settings["parameter_offload"]
    assert not settings["optimizer_offload"]


def test_offload_is_chosen_where_a_large_step_gains_more_from_the_kv_pool_that_it_frees():
    job = Job("grpo", QWEN_7B, lora_rank=64, train_batch_size=1024, rollout_tp_size=1)
    free, pinned = (
        vramplan.suggest(job.replace(parameter_offload=each), FOUR_A100) for each in (None, False)
    )
    assert free.settings["parameter_offload"]
    assert free.best.prediction.kv_cache_mib > 2 * pinned.best.prediction.kv_cache_mib
    assert free.best.prediction.step_seconds < 0.95 * pinned.best.prediction.step_seconds


def test_long_responses_get_a_token_budget_unless_a_micro_batch_is_pinned():
    job = Job("grpo", QWEN_3B, lora_rank=64, max_response_length=8192)
    settings = vramplan.suggest(job, FOUR_A100).settings
    assert settings["use_dynamic_bsz"]
    assert settings["ppo_max_token_len_per_gpu"] * settings["sequence_parallel_size"] >= 8192 + 512
    pinned = vramplan.suggest(job.replace(actor_micro_batch=1), FOUR_A100).settings
    assert not pinned["use_dynamic_bsz"]


def test_known_short_responses_allow_more_than_planning_for_the_cap():
    job = Job("grpo", QWEN_7B, lora_rank=64, max_response_length=1536)
    at_cap = vramplan.suggest(job, FOUR_A100).settings
    known = job.replace(mean_prompt_length=100, mean_response_length=250)
    assert (
        vramplan.suggest(known, FOUR_A100).settings["actor_micro_batch"]
        > at_cap["actor_micro_batch"]
    )


@settings(max_examples=25)
@given(st.integers(1, 8), st.integers(1, 45), st.sampled_from(["dpo", "rm", "sft"]))
def test_accumulation_keeps_the_effective_batch(gpus, share, kind):
    job = Job(kind, "Qwen/Qwen3-1.7B", train_batch_size=gpus * share)
    plan = vramplan.suggest(job, Hardware("A100-80GB", gpus))
    for candidate in plan.candidates:
        tuned = candidate.tuned
        assert tuned["actor_micro_batch"] * tuned["gradient_accumulation_steps"] == share


def test_dpo_precomputes_the_reference_where_two_models_do_not_fit():
    job = Job("dpo", "Qwen/Qwen3-4B", dtype="bf16")
    settings = vramplan.suggest(job, Hardware("L40S")).settings
    assert settings["precompute_ref_log_probs"]
    assert settings["precompute_ref_batch_size"] > settings["actor_micro_batch"]


def test_a_batch_that_cannot_split_is_refused_but_a_default_one_is_rounded():
    three = Hardware("A100-80GB", 3)
    with pytest.raises(InputError, match=r"train_batch_size \(32\).*3 data-parallel"):
        vramplan.suggest(Job("grpo", QWEN_3B, train_batch_size=32, rollout_n=2), three)
    assert vramplan.suggest(Job("grpo", QWEN_3B), three).settings["train_batch_size"] % 3 == 0


@pytest.mark.parametrize(("cpus", "workers"), [(None, None), (4, 0), (16, 3), (256, 8)])
def test_data_loader_workers_follow_the_targets_cores(cpus, workers):
    plan = vramplan.suggest(Job("sft", "Qwen/Qwen3-0.6B"), FOUR_A100.replace(cpus=cpus))
    assert plan.settings.get("dataloader_num_workers") == workers


def test_rows_of_varying_length_get_the_micro_batch_before_padding_outweighs_it():
    job = Job("sft", "Qwen/Qwen3-1.7B", train_batch_size=256, max_length=2048, mean_length=300)
    plan, predictor = vramplan.suggest(job, Hardware("H200", 2)), Predictor.load()
    everything = [plan.job_with(each) for each in planner.tunings(plan.base_job, plan.hardware)]
    approved = [each for each in everything if predictor.predict(each, plan.hardware).approved]
    assert plan.tuned_job.settings == approved[0].settings
    assert plan.settings["actor_micro_batch"] < max(e.settings.actor_micro_batch for e in approved)
