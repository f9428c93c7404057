import math

import pytest

import vramplan
from vramplan import Hardware, Job, Predictor
from vramplan.core import Measurement, store
from vramplan.devices import local_hardware

QWEN_3B = "Qwen/Qwen2.5-3B-Instruct"
H200 = Hardware("H200", 2)
SFT = Job("sft", QWEN_3B, train_batch_size=32, actor_micro_batch=4, mean_length=1024)
SHIPPED = Predictor.load(learned=False)


def taking(ratio, job=SFT, hardware=H200, outcome="within_margin", **more):
    """A run that took so many times its prediction."""
    seconds = ratio * SHIPPED.step_seconds(job, hardware)
    return Measurement.of(job, hardware, outcome, step_seconds=seconds, **more)


def ratio(measurements, job=SFT, hardware=H200):
    learned = SHIPPED.with_measurements(measurements)
    told = learned.predict(job, hardware).step_seconds
    assert told == pytest.approx(learned.step_seconds(job, hardware), rel=1e-3)
    return pytest.approx(told / SHIPPED.step_seconds(job, hardware), rel=2e-3)


def width(measurements, job):
    told = SHIPPED.with_measurements(measurements).predict(job, H200)
    return math.log(told.step_seconds_high / told.step_seconds_low)


def test_a_setting_gets_its_own_time_and_the_others_the_median():
    runs = [taking(r, SFT.replace(actor_micro_batch=n)) for r, n in ((1.2, 2), (1.5, 4), (3, 8))]
    assert [ratio(runs, SFT.replace(actor_micro_batch=n)) for n in (2, 4, 8, 16)] == [
        1.2,
        1.5,
        3,
        1.5,
    ]


def test_settings_that_the_formulas_cannot_tell_apart_keep_their_own_times():
    starved, fed = (SFT.replace(dataloader_num_workers=count) for count in (0, 4))
    runs = [taking(2, starved), taking(1.1, fed)]
    assert (ratio(runs, starved), ratio(runs, fed)) == (2, 1.1)


def test_one_wild_repeat_does_not_decide():
    assert ratio([taking(1.3), taking(1.3), taking(40)]) == 1.3


def test_the_nearer_the_runs_the_narrower_the_interval():
    other_model = Job("sft", "Qwen/Qwen3-1.7B", **SFT.given)
    jobs = (SFT, SFT.replace(actor_micro_batch=8), other_model)
    same, setting, model = (width([taking(2)], job) for job in jobs)
    assert same < setting < model < width([], other_model)
    assert ratio([taking(2)], other_model) == 2


@pytest.mark.parametrize(
    "run",
    [
        taking(2, hardware=Hardware("H100-80GB", 2)),
        taking(2, Job("sft", QWEN_3B, "verl")),
        taking(2, outcome="memory_failure"),
        *map(taking, (0, -1, math.nan, math.inf)),
    ],
)
def test_another_card_or_framework_a_failure_and_an_impossible_time_teach_nothing(run):
    assert ratio([run]) == 1


def test_a_run_of_unknown_lengths_says_nothing_once_they_are_given():
    at_cap = SFT.without(["mean_length"])
    runs = [taking(0.3, at_cap, source="run")]
    assert (ratio(runs, at_cap), ratio(runs, SFT.replace(mean_length=300))) == (0.3, 1)


def test_a_small_step_that_is_mostly_overhead_moves_a_full_one_less():
    full = Job("grpo", QWEN_3B, lora_rank=64, mean_prompt_length=100, mean_response_length=300)
    runs = [taking(0.5, full.replace(train_batch_size=2))]
    assert 0.6 < ratio(runs, full).expected < 0.95


def test_one_cpu_workers_measured_rate_comes_back_from_the_store_for_two():
    job = Job("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", max_num_seqs=16)
    one = local_hardware("cpu")
    store.append(Measurement.of(job, one, "within_margin", tokens_per_second=7.5))
    two = one.replace(gpu_count=2, devices=("cpu", "cpu"))
    told = [Predictor.load().predict(job, each).tokens_per_second for each in (one, two)]
    assert told == [7.5, 15]


def test_suggest_passes_over_a_setting_that_was_measured_slow():
    job = SFT.without(["actor_micro_batch"])
    plan = vramplan.suggest(job, H200, predictor=SHIPPED)
    first, *others = (plan.job_with(each.tuned) for each in plan.candidates)
    learned = SHIPPED.with_measurements([taking(3, first), *(taking(1, each) for each in others)])
    assert vramplan.suggest(job, H200, predictor=learned).best.tuned != plan.best.tuned
