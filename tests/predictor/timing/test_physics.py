"""What must hold of a step's time whatever the fit, and figures that can be worked out by hand."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramplan import Hardware, Job, Predictor
from vramplan.core import cards
from vramplan.core.framework import frameworks
from vramplan.memory.timing.rates import rates_of
from vramplan.predictor.timing.calibration import step_of

QWEN_7B, MIXTURE = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen3-30B-A3B"
H100 = Hardware("H100-80GB", 8)
SFT = Job("sft", QWEN_7B, dtype="bf16", train_batch_size=128, max_length=2048, mean_length=2048)
GRPO = Job(
    "grpo", QWEN_7B, mean_prompt_length=200, mean_response_length=300, max_response_length=4096
)
EVERY_JOB = [(kind, tool.name) for tool in frameworks() for kind in tool.kinds]
SHIPPED = Predictor.load(learned=False)


def seconds(job, hardware=H100, stage=None, **changes):
    prediction = SHIPPED.predict(job.replace(**changes), hardware)
    return prediction.stage_seconds[stage] if stage else prediction.step_seconds


def nominal(term, job, hardware=H100, **changes):
    phases = step_of(job.replace(**changes), hardware).phases
    return sum(phase.repeats * phase.terms.get(term, 0) for phase in phases)


@pytest.mark.parametrize("model", [QWEN_7B, MIXTURE])
@pytest.mark.parametrize(("kind", "framework"), EVERY_JOB)
def test_every_job_has_a_time_inside_its_interval_that_its_stages_add_up_to(kind, framework, model):
    job = Job(kind, model, framework)
    told = SHIPPED.predict(job, H100)
    assert 0 < told.step_seconds_low < told.step_seconds < told.step_seconds_high < math.inf
    assert sum(told.stage_seconds.values()) == pytest.approx(told.step_seconds, rel=2e-3)
    assert SHIPPED.step_seconds(job, H100) == pytest.approx(told.step_seconds, rel=1e-3)
    assert bool(told.tokens_per_second) == (framework in ("builtin", "vllm"))


@given(
    st.sampled_from(EVERY_JOB),
    st.sampled_from([1, 3, 16]),
    st.sampled_from([1, 7, 4096]),
    st.sampled_from([2, 100, 100_000]),
    st.sampled_from([0.5, 50, 10**6]),
    st.sampled_from([0.01, 0.9]),
)
def test_odd_settings_still_give_a_time(of, gpus, batch, cap, mean, share):
    job = Job(of[0], "Qwen/Qwen3-0.6B", of[1])
    odd = dict.fromkeys(("max_length", "max_prompt_length", "max_response_length"), cap)
    odd |= dict.fromkeys(("mean_length", "mean_prompt_length", "mean_response_length"), mean)
    odd |= {"train_batch_size": batch, "input_rows": batch, "vllm_gpu_memory_utilization": share}
    job = job.replace(**{name: value for name, value in odd.items() if job.applies(name)})
    told = SHIPPED.predict(job, Hardware("L4", gpus))
    assert 0 < told.step_seconds_low < told.step_seconds < told.step_seconds_high < math.inf


@pytest.mark.parametrize("card", [name for name, each in cards.catalog().items() if each.bf16])
def test_no_card_trains_faster_than_its_peak_or_below_a_tenth_of_it(card):
    hardware = Hardware(card)
    flops = 8 * SFT.shape.parameters * 128 * 2048
    assert 0.1 < flops / seconds(SFT, hardware) / (hardware.card.tflops * 1e12) < 1


def test_products_are_two_flops_a_weight_for_each_sweep():
    job = SFT.replace(gradient_checkpointing=False, loss_head="full_logits")
    shape = job.shape
    weights = (
        shape.parameters - shape.vocab_size * shape.hidden_size
    )  # A look-up multiplies nothing.
    expected = 3 * 2 * weights * 128 * 2048 / 8 / rates_of(H100).flops
    assert nominal("matmul", job) == pytest.approx(expected, rel=1e-3)
    assert nominal("matmul", job, lora_rank=1) == pytest.approx(expected * 2 / 3, rel=0.01)


def test_ddp_reduces_once_a_step_and_fsdp_gathers_in_every_pass():
    ring_seconds = 2 * SFT.shape.parameters * 7 / 8 / rates_of(H100).link_bytes
    for size, passes in ((16, 1), (2, 8)):
        job = SFT.replace(actor_micro_batch=size)
        assert nominal("gpu_link", job, strategy="ddp") == pytest.approx(2 * ring_seconds)
        assert nominal("gpu_link", job, strategy="fsdp2") == pytest.approx(
            3 * passes * ring_seconds
        )
    assert nominal("gpu_link", SFT, Hardware("H100-80GB"), strategy="fsdp2") == 0


def test_a_ring_between_nodes_goes_at_the_pace_of_their_network():
    job = SFT.replace(strategy="fsdp2", actor_micro_batch=1)
    spread = Hardware("H100-80GB", 8, nodes=8)
    assert seconds(job, spread) > 1.5 * seconds(job)
    assert any("400 Gb/s" in note for note in SHIPPED.predict(job, spread).notes)


def test_sharding_costs_more_without_nvlink():
    def slowdown(card):
        times = [
            seconds(SFT, Hardware(card, 8), strategy=s, actor_micro_batch=1)
            for s in ("fsdp2", "ddp")
        ]
        return times[0] / times[1]

    assert slowdown("H100-PCIe") > 2 * slowdown("H100-80GB") > 2


def test_every_card_with_links_is_in_the_catalog():
    linked = {name for card in cards.catalog().values() for name in cards.links_of(card).cards}
    assert "H200" in linked
    assert linked <= cards.catalog().keys()


@pytest.mark.parametrize(
    "slower",
    [
        {"parameter_offload": True},
        {"optimizer_offload": True},
        {"activation_offload": True},
        {"enforce_eager": True},
        {"use_remove_padding": False},
        {"actor_micro_batch": 1},
        {"vllm_gpu_memory_utilization": 0.22},
        {"max_num_seqs": 16},
        {"strategy": "fsdp2", "offload_policy": True},
        {"reward_model": QWEN_7B},
        {"total_training_steps": 1},
    ],
    ids=str,
)
def test_what_adds_work_to_a_verl_step_adds_time(slower):
    assert seconds(GRPO, **slower) > 1.01 * seconds(GRPO)


def test_a_pool_that_holds_every_sequence_gains_nothing_from_growing():
    assert seconds(GRPO, vllm_gpu_memory_utilization=0.8) == seconds(GRPO)


def test_a_rollout_waits_for_its_longest_response():
    few = GRPO.replace(train_batch_size=32)
    assert seconds(few, stage="rollout") > 2 * seconds(
        few, stage="rollout", max_response_length=300
    )


def test_more_bandwidth_speeds_the_rollout_more_than_the_update():
    job, h200 = GRPO.replace(mean_response_length=3000), Hardware("H200", 8)
    gain = {at: seconds(job, stage=at) / seconds(job, h200, at) for at in ("rollout", "update")}
    assert gain["rollout"] > gain["update"] > 1


def test_rollouts_on_gpus_of_their_own_overlap_with_training():
    beside = SHIPPED.predict(GRPO.replace(rollout_gpus=8), Hardware("H100-80GB", 16))
    assert beside.stage_seconds["update"] == seconds(GRPO, stage="update")
    assert beside.stage_seconds["rollout"] < seconds(GRPO, stage="rollout") / 2


def test_only_fsdp1_from_verl_09_puts_the_whole_model_together_to_send_an_adapter():
    job = GRPO.replace(lora_rank=64, verl_version="0.9.1")
    whole = seconds(job, stage="weight_sync")
    assert whole > 5 * seconds(job, stage="weight_sync", verl_version="0.8.0")
    assert whole > 5 * seconds(job, stage="weight_sync", strategy="fsdp2")


def test_a_pipeline_idles_where_an_update_has_few_passes():
    job = GRPO.replace(strategy="megatron", train_pp_size=4, actor_micro_batch=16)
    assert seconds(job, stage="update", ppo_mini_batch_size=32) > 1.3 * seconds(job, stage="update")


def test_experts_on_other_nodes_are_reached_through_the_network():
    job = Job("sft", MIXTURE, "verl", strategy="megatron", train_etp_size=1)
    two_nodes = Hardware("H100-80GB", 16)
    assert seconds(job, two_nodes, train_ep_size=16) > 1.2 * seconds(
        job, two_nodes, train_ep_size=8
    )


def test_a_pass_is_padded_to_its_longest_row_unless_rows_are_packed():
    varying = SFT.replace(mean_length=500)
    padded = nominal("matmul", varying, actor_micro_batch=16)
    assert padded > 1.5 * nominal("matmul", varying, actor_micro_batch=1)
    assert seconds(varying, packing=True) == seconds(SFT, packing=True)


def test_a_round_of_generation_is_shared_out_over_the_steps_that_it_feeds():
    job = Job("grpo", QWEN_7B, "trl", use_vllm=True, train_batch_size=64, rollout_n=8)
    quarter = seconds(job, stage="generation", completions_per_step=128)
    assert quarter == pytest.approx(seconds(job, stage="generation") / 4, rel=2e-3)


def test_workers_multiply_the_tokens_a_second():
    job = Job("generate", QWEN_7B, rollout_n=4, mean_response_length=100)
    one, eight = (SHIPPED.predict(job, Hardware("H200", count)) for count in (1, 8))
    assert eight.tokens_per_second == pytest.approx(8 * one.tokens_per_second, rel=2e-3)
    assert one.tokens_per_second * one.step_seconds == pytest.approx(400, rel=2e-3)


def test_a_prefix_of_all_rows_slows_decoding_less_than_a_prompt_of_each_rows_own():
    job = Job("generate", QWEN_7B, rollout_n=1, mean_prompt_length=4100)
    shared, own = (seconds(job, stage="decode", shared_prefix_length=n) for n in (4000, 0))
    assert seconds(job, stage="decode", mean_prompt_length=100) < shared < own
