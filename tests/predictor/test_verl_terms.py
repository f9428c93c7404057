import pytest

from vramplan import Hardware, Job
from vramplan.frameworks.verl import memory as verl
from vramplan.frameworks.verl import tokens as verl_tokens
from vramplan.frameworks.verl.fitted import PRIORS

QWEN_3B, QWEN_7B = "Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
MISTRAL = "mistralai/Mistral-7B-Instruct-v0.3"
A100, H100 = Hardware("A100-40GB", 4), Hardware("H100-80GB", 8)


def terms(job, hardware=A100):
    return verl.footprint(job, hardware).terms


def total(job, stage, hardware=A100):
    return sum(terms(job, hardware)[stage].values())


def test_the_frozen_base_is_stored_in_fp32_and_sharded(grpo):
    parameters, adapter = 3_085_938_688, 119_734_272
    update = terms(grpo())["update"]
    assert update["weights"] == pytest.approx((parameters + adapter) * 4 / 4 / 2**20)
    assert update["optimizer_state"] == pytest.approx(adapter * 8 / 4 / 2**20)
    assert terms(grpo(dtype="bf16"))["update"]["weights"] == pytest.approx(update["weights"] / 2)


@pytest.mark.parametrize("model", [QWEN_7B, MISTRAL])
def test_without_fitting_the_replay_gives_what_offload_saves(study, model):
    """Stranded cache is all that tells the two wake-ups apart, beside the shard."""
    resident, offloaded = (_gsm8k_run(study, model, each, 0.6) for each in (False, True))
    measured_mib = resident.stages["rollout"] - offloaded.stages["rollout"]
    nominal_mib = total(resident.job(), "rollout") - total(offloaded.job(), "rollout")
    assert nominal_mib == pytest.approx(measured_mib, abs=250)


@pytest.mark.parametrize("model", [QWEN_7B, MISTRAL])
def test_an_export_fills_the_stranded_cache_where_it_fits(study, model):
    """Of the 5 GiB that each strands, Qwen's first sync reuses next to none and Mistral's most."""
    resident, offloaded = (_gsm8k_run(study, model, each, 0.45) for each in (False, True))
    nominal_mib = total(resident.job(), "weight_sync") - total(offloaded.job(), "weight_sync")
    assert nominal_mib == pytest.approx(resident.peak_mib - offloaded.peak_mib, abs=500)


def _gsm8k_run(study, model, offload, utilization):
    wanted = (offload, utilization, 8, 1)
    return next(
        row
        for row in study
        if row.model == model and row.hardware.build().card == A100.card and "startup" in row.stages
        for s in [row.job().settings]
        if s.max_response_length == 2048
        and wanted
        == (
            s.parameter_offload,
            s.vllm_gpu_memory_utilization,
            s.actor_micro_batch,
            s.total_training_steps,
        )
    )


def test_two_gpus_and_a_tied_model_strand_next_to_nothing(grpo):
    assert terms(grpo(QWEN_7B), Hardware("MI250X", 2))["wake_up"]["stranded_cache"] < 300
    assert terms(grpo(QWEN_3B))["wake_up"].get("stranded_cache", 0) < 300


def test_a_resident_7b_trainer_makes_vllm_refuse(predictor, grpo):
    job = grpo(QWEN_7B, vllm_gpu_memory_utilization=0.7)
    refused = predictor.predict(job, A100)
    assert (refused.label, refused.limiting_stage) == ("memory_failure", "startup")
    assert "Lower vllm_gpu_memory_utilization" in refused.refusal
    assert predictor.predict(job.replace(parameter_offload=True), A100).approved


def test_offload_does_not_save_a_7b_sync_on_two_gpus(predictor, grpo):
    job = grpo(QWEN_7B, vllm_gpu_memory_utilization=0.45, parameter_offload=True)
    prediction = predictor.predict(job, Hardware("A100-40GB", 2))
    assert (prediction.label, prediction.limiting_stage) == ("memory_failure", "weight_sync")


def test_a_budget_below_the_weights_leaves_no_kv_pool(predictor, grpo):
    prediction = predictor.predict(grpo(QWEN_7B, vllm_gpu_memory_utilization=0.3), A100)
    assert prediction.label == "memory_failure"
    assert prediction.kv_cache_mib == 0
    assert "Raise vllm_gpu_memory_utilization" in prediction.refusal


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ({"optimizer_offload": True}, "wake_up"),
        ({"parameter_offload": True}, "wake_up"),
        ({"use_kl_reference": False}, "wake_up"),
        ({"sequence_parallel_size": 2}, "update"),
        ({"activation_offload": True}, "update"),
        ({"use_fused_kernels": True}, "update"),
        ({"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 3072}, "update"),
        ({"entropy_chunking": True}, "log_prob"),
        ({"rollout_tp_size": 4}, "weight_sync"),
        ({"strategy": "fsdp2"}, "weight_sync"),
        ({"vllm_version": "0.24.0"}, "rollout"),
    ],
)
def test_a_saving_lowers_its_stage(grpo, change, stage):
    job = grpo(QWEN_7B, lora_rank=0, train_batch_size=256, rollout_logprob_micro_batch=16)
    assert total(job.replace(**change), stage, H100) < total(job, stage, H100) - 200


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ({"gradient_checkpointing": False}, "update"),
        ({"entropy_coeff": 0.001}, "update"),
        ({"use_remove_padding": False}, "update"),
        ({"free_cache_engine": False}, "update"),
        ({"layered_summon": False}, "weight_sync"),
        ({"total_training_steps": 500}, "rollout"),
    ],
)
def test_a_cost_raises_its_stage(grpo, change, stage):
    assert total(grpo(**change), stage) > total(grpo(), stage) + 200


@pytest.mark.parametrize(
    ("settings", "holds_them"),
    [
        ({}, False),
        ({"vllm_version": "0.18.0"}, False),
        ({"verl_version": "0.9.0"}, True),
        ({"verl_version": "0.10.0.dev"}, True),
        ({"use_no_sync_for_gradient_accumulation": True}, True),
        ({"verl_version": "0.10.0.dev", "use_no_sync_for_gradient_accumulation": False}, False),
        # 0.9.0 has no such key.
        ({"verl_version": "0.9.0", "use_no_sync_for_gradient_accumulation": False}, True),
    ],
)
def test_unsharded_gradients_follow_verls_own_version(predictor, settings, holds_them):
    update = predictor.predict(Job("grpo", QWEN_7B, **settings), H100).terms["update"]
    assert ("unsharded_gradients" in update) == holds_them


def test_ppo_trains_a_whole_critic_of_its_own_size(grpo):
    same = terms(grpo(kind="ppo"))["critic"]
    small = terms(grpo(kind="ppo", critic_model="Qwen/Qwen2.5-0.5B-Instruct"))["critic"]
    assert same["critic_optimizer_state"] == pytest.approx(3_085_938_688 * 8 / 4 / 2**20)
    assert small["critic_optimizer_state"] == pytest.approx(494_032_768 * 8 / 4 / 2**20)


def test_the_critic_keeps_fp32_and_its_own_token_budget(grpo):
    job = grpo(kind="ppo", train_batch_size=1024)
    assert (
        terms(job.replace(dtype="bf16"))["critic"]["gradients"] == terms(job)["critic"]["gradients"]
    )
    assert verl_tokens.step_lengths(job, 4).critic_tokens == 32768
    assert verl_tokens.step_lengths(job.replace(critic_micro_batch=2), 4).critic_tokens < 4000


def test_only_rocm_keeps_the_cache_through_a_wake_up(grpo):
    assert "retained_logits" in terms(grpo(), Hardware("MI250X", 4))["wake_up"]
    assert "retained_logits" not in terms(grpo())["wake_up"]


def test_offload_costs_host_memory(grpo):
    job = grpo(QWEN_7B, lora_rank=0)
    resident = verl.footprint(job, A100).host_mib
    offloaded = verl.footprint(job.replace(parameter_offload=1, optimizer_offload=1), A100).host_mib
    assert offloaded - resident == pytest.approx(7_615_616_512 * 12 / 2**20, rel=0.01)


def test_too_little_host_memory_is_said_and_not_approved(predictor, grpo):
    job = grpo(QWEN_7B, parameter_offload=True)
    assert predictor.predict(job, A100.replace(host_memory_mib=512 * 1024)).approved
    short = predictor.predict(job, A100.replace(host_memory_mib=64 * 1024))
    assert (short.label, short.approved) == ("within_margin", False)
    assert "host RAM on a node that has 64.0 GiB" in short.notes[0]


def test_every_prior_belongs_to_a_term(grpo):
    changes = [{}, {"lora_rank": 0, "verl_version": "0.9.0"}, {"layered_summon": False}]
    changes += [{"use_fused_kernels": True}, {"use_torch_compile": False, "reward_model": QWEN_3B}]
    changes += [{"strategy": "megatron", "lora_rank": 0}, {"train_pp_size": 2, "lora_rank": 0}]
    changes += [{"gradient_checkpointing": False, "entropy_coeff": 0.1, "parameter_offload": True}]
    names = {
        name
        for change in changes
        for model in (QWEN_7B, MISTRAL, "microsoft/Phi-4-mini-instruct")
        for hardware in (A100, Hardware("MI250X", 2))
        for stage in terms(grpo(model, "ppo", total_training_steps=9, **change), hardware).values()
        for name in stage
    }
    experts = grpo("Qwen/Qwen3-30B-A3B", train_ep_size=4, use_fused_kernels=True)
    names |= terms(experts, A100)["update"].keys()
    assert names == PRIORS.keys() - {"other_processes", "stranding_doubt"}


def test_lengths_that_are_not_given_are_assumed_aloud():
    job = Job("grpo", QWEN_3B, max_response_length=4096, mean_prompt_length=100)
    typical = verl_tokens.step_lengths(job, 4)
    at_cap = verl_tokens.step_lengths(job.replace(assume_lengths="cap"), 4)
    assert (typical.response_tokens, at_cap.response_tokens) == (325, 4096)
    assert "responses of 325 tokens: typical" in verl_tokens.assumptions(typical)[0]
    assert "responses of 4,096 tokens: the cap" in verl_tokens.assumptions(at_cap)[0]
    known = job.replace(mean_response_length=200)
    assert verl_tokens.assumptions(verl_tokens.step_lengths(known, 4)) == []


def test_real_tokens_count_and_caps_do_not(grpo):
    assert terms(grpo(max_response_length=8192))["update"] == terms(grpo())["update"]


def test_without_offload_too_little_host_memory_only_warns(predictor, grpo):
    short = predictor.predict(
        grpo(parameter_offload=False), A100.replace(host_memory_mib=16 * 1024)
    )
    assert short.approved
    assert "host RAM" in short.notes[0]


@pytest.mark.parametrize("saving", ["activation_offload", "gradient_checkpointing"])
def test_the_critic_has_savings_of_its_own(grpo, saving):
    saved = grpo(kind="ppo", **{saving: True})
    without = saved.replace(**{f"critic_{saving}": False})
    assert total(without, "critic") > total(saved, "critic") + 200
    assert total(without, "update") == total(saved, "update")


def test_without_large_logits_a_layers_backward_pass_sets_the_peak(grpo):
    plain, fused = (
        terms(grpo(use_fused_kernels=each, actor_micro_batch=64, train_batch_size=256))["update"]
        for each in (False, True)
    )
    assert "layer_in_use" not in plain
    assert fused["layer_in_use"] > 0.5 * fused["layer_activations"]
