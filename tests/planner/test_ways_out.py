import re

import pytest

import vramplan
from vramplan import Hardware, Job, Predictor, planner

pytestmark = pytest.mark.slow

QWEN_7B = "Qwen/Qwen2.5-7B-Instruct"
FOUR_A100 = Hardware("A100-40GB", 4)
GIVEN_IN_FULL = Job(
    "grpo",
    QWEN_7B,
    lora_rank=64,
    actor_micro_batch=8,
    rollout_logprob_micro_batch=8,
    vllm_gpu_memory_utilization=0.46,
    parameter_offload=False,
    rollout_tp_size=1,
    assume_lengths="cap",
)


def test_the_fewest_gpus_fit_and_one_step_fewer_do_not():
    job = Job("grpo", QWEN_7B, train_batch_size=840)
    plan = planner.compare(job, [Hardware("A100-80GB")], fewest=True)[0]
    assert plan.fits
    assert not vramplan.suggest(job, Hardware("A100-80GB", plan.hardware.gpu_count - 1)).fits


def test_every_way_out_really_fits():
    job, hardware = Job("sft", "Qwen/Qwen3-4B"), Hardware("RTX-4090")
    plan = vramplan.suggest(job, hardware)
    assert not plan.fits
    assert plan.best.prediction.shortfall_mib > 0
    assert len(plan.ways_out) >= 3
    for way in plan.ways_out:
        count, card = re.search(r"--gpus (\d+)", way), re.search(r"--gpu (\S+)\.", way)
        other = Hardware(card[1] if card else "RTX-4090", int(count[1]) if count else 1)
        changes = dict(re.findall(r"--set (\w+)=(\S+)", way))
        assert vramplan.suggest(job.replace(**changes), other).fits, way


def test_a_pinned_setting_that_is_to_blame_is_named_first():
    plan = vramplan.suggest(Job("grpo", QWEN_7B, lora_rank=64, actor_micro_batch=256), FOUR_A100)
    assert plan.ways_out[0] == "Leave actor_micro_batch to the planner."


def test_settings_that_fit_need_no_fix():
    assert planner.smallest_fix(GIVEN_IN_FULL, FOUR_A100, Predictor.load()) == {}


def test_one_bad_setting_gets_one_change():
    job = GIVEN_IN_FULL.replace(actor_micro_batch=128)
    fix = planner.smallest_fix(job, FOUR_A100, Predictor.load())
    assert list(fix) == ["actor_micro_batch"]
    assert Predictor.load().predict(job.replace(**fix), FOUR_A100).approved


def test_a_broken_rule_is_fixed_too():
    job = GIVEN_IN_FULL.replace(actor_micro_batch=7)
    fix = planner.smallest_fix(job, FOUR_A100, Predictor.load())
    assert planner.problems(job, FOUR_A100)
    assert not planner.problems(job.replace(**fix), FOUR_A100)


def test_more_gpus_are_the_last_resort():
    fix = planner.smallest_fix(GIVEN_IN_FULL, Hardware("A100-40GB", 1), Predictor.load())
    more = Hardware("A100-40GB", fix.pop("gpu_count"))
    assert Predictor.load().predict(GIVEN_IN_FULL.replace(**fix), more).approved


def test_a_fix_for_trl_keeps_the_effective_batch():
    hardware = Hardware("A100-40GB", 1)
    job = Job("sft", "Qwen/Qwen3-1.7B", actor_micro_batch=256, gradient_accumulation_steps=2)
    fix = planner.smallest_fix(planner.prepare(job, hardware), hardware, Predictor.load())
    assert fix["actor_micro_batch"] * fix["gradient_accumulation_steps"] == 512
