import msgspec
import pytest

from vramplan import Hardware, Job, Measurement, Predictor
from vramplan.core import store

SMALL = "Qwen/Qwen2.5-0.5B-Instruct"
A100 = Hardware("A100-40GB", 2)
CPU = Hardware("A100-40GB").replace(
    card=msgspec.structs.replace(A100.card, name="cpu", backend="cpu", usable_mib=40960),
    memory_mib=8192,
)

# A job of each family, its hardware, and a setting that raises its peak: below, at and above.
FAMILIES = {
    "verl": (
        Job("grpo", SMALL, lora_rank=16, free_cache_engine=False, gpu_memory_utilization=0.3),
        A100,
        "actor_micro_batch",
        (4, 8, 9),
    ),
    "trl": (Job("dpo", SMALL, train_batch_size=144), A100, "actor_micro_batch", (4, 8, 9)),
    "vllm": (
        Job("serve", SMALL, max_num_seqs=1024, max_num_batched_tokens=8192),
        A100,
        "vllm_gpu_memory_utilization",
        (0.48, 0.5, 0.55),
    ),
    "builtin": (Job("precompute", SMALL), CPU, "max_num_batched_tokens", (2048, 8192, 9216)),
}


@pytest.fixture(params=FAMILIES)
def ladder(request):
    job, hardware, name, values = FAMILIES[request.param]
    return *(job.replace(**{name: value}) for value in values), hardware


def finished(job, hardware, peak_mib, **observed):
    outcome = "within_margin" if peak_mib <= hardware.limit_mib else "above_margin"
    return Measurement.of(job, hardware, outcome, peak_mib=peak_mib, **observed)


@pytest.mark.parametrize("factor", [0.8, 1.3])
def test_a_peak_overrides_its_setting_and_moves_its_neighbour(predictor, ladder, factor):
    _, job, neighbour, hardware = ladder
    peak_mib = round(factor * predictor.predict(job, hardware).peak_mib)
    taught = predictor.with_measurements([finished(job, hardware, peak_mib)])
    prediction = taught.predict(job, hardware)
    assert (prediction.peak_mib, prediction.basis) == (peak_mib, "measured")
    before, after = (each.predict(neighbour, hardware) for each in (predictor, taught))
    assert after.peak_mib == pytest.approx(factor * before.peak_mib, rel=0.06)
    assert after.basis != "measured"
    assert "Corrected by 1 of your measurements." in after.notes


def test_an_expected_peak_narrows_the_neighbours_interval(predictor, ladder):
    _, job, neighbour, hardware = ladder
    measurement = finished(job, hardware, predictor.predict(job, hardware).peak_mib)
    before = predictor.predict(neighbour, hardware)
    after = predictor.with_measurements([measurement]).predict(neighbour, hardware)
    assert after.peak_high_mib - after.peak_low_mib < before.peak_high_mib - before.peak_low_mib


def test_a_failure_rules_out_its_setting_and_heavier_ones(predictor, ladder):
    lighter, job, heavier, hardware = ladder
    assert predictor.predict(heavier, hardware).approved
    taught = predictor.with_measurements([Measurement.of(job, hardware, "memory_failure")])
    for each in (job, heavier):
        prediction = taught.predict(each, hardware)
        assert (prediction.label, prediction.approved) == ("memory_failure", False)
        assert prediction.p_fit <= 0.01
    assert 0.01 < taught.predict(lighter, hardware).p_fit < predictor.predict(job, hardware).p_fit


def test_a_fit_approves_its_setting_and_lighter_ones_against_the_prior(predictor, ladder):
    lighter, job, _, hardware = ladder
    cap_mib = round(0.9 * predictor.predict(lighter, hardware).peak_mib)
    tight = hardware.replace(memory_mib=cap_mib, margin_mib=100)
    assert predictor.predict(lighter, tight).label == "memory_failure"
    taught = predictor.with_measurements([finished(job, tight, tight.limit_mib - 1)])
    assert taught.predict(job, tight).approved
    assert taught.predict(lighter, tight).approved


def test_the_worse_of_two_runs_counts(predictor, grpo):
    runs = [Measurement.of(grpo(), A100, "memory_failure"), finished(grpo(), A100, 30_000)]
    assert predictor.with_measurements(runs).predict(grpo(), A100).label == "memory_failure"
    runs = [finished(grpo(), A100, 39_500), finished(grpo(), A100, 30_000)]
    assert predictor.with_measurements(runs).predict(grpo(), A100).label == "above_margin"


def test_a_failure_under_a_cap_does_not_rule_out_the_whole_card(predictor, grpo):
    failure = Measurement.of(grpo(), A100.replace(memory_mib=20_000), "memory_failure")
    assert predictor.with_measurements([failure]).predict(grpo(), A100).approved


def test_what_other_processes_held_is_not_learned(predictor, grpo):
    alone = predictor.predict(grpo(), A100).peak_mib
    shared = finished(grpo(), A100.replace(occupied_mib=3000), alone + 3000)
    taught = predictor.with_measurements([shared])
    assert taught.predict(grpo(), A100).peak_mib == pytest.approx(alone, abs=1)


def test_a_short_runs_peak_carries_over_with_the_growth_of_a_long_one(predictor, grpo):
    short = grpo(total_training_steps=2, max_num_seqs=256, train_batch_size=256)
    long = short.replace(total_training_steps=500)
    short_mib, long_mib = (predictor.predict(job, A100).peak_mib for job in (short, long))
    taught = predictor.with_measurements([finished(short, A100, short_mib + 500)])
    assert taught.predict(long, A100).peak_mib == pytest.approx(long_mib + 500, abs=250)


def test_another_stack_card_or_job_is_left_alone(predictor, grpo):
    job = grpo(vllm_version="0.24.0")
    taught = predictor.with_measurements([finished(job, A100, 38_000)])
    for other, hardware in [
        (job.replace(vllm_version="0.18.0"), A100),
        (job, Hardware("MI250X", 2)),
        (job, Hardware("H100-80GB", 2)),
        (Job("grpo", job.model, "trl"), A100),
        (Job("dpo", job.model), A100),
        (Job("serve", job.model), A100),
    ]:
        assert taught.predict(other, hardware) == predictor.predict(other, hardware)


def test_another_models_unexplained_failure_barely_counts(predictor, grpo):
    taught = predictor.with_measurements([Measurement.of(grpo(SMALL), A100, "memory_failure")])
    before, after = (each.predict(grpo(), A100) for each in (predictor, taught))
    assert after.peak_mib == pytest.approx(before.peak_mib, abs=200)
    assert after.approved


def test_an_upgrade_retires_the_old_stacks_measurements(predictor):
    job = Job("dpo", SMALL)
    old = Measurement.of(job, A100, "memory_failure", stack={"trl": "1.19.0"}, created="2026-01")
    new = finished(job, A100, 12_000, stack={"trl": "1.20.1"}, created="2026-02")
    assert predictor.with_measurements([new, old]).predict(job, A100).peak_mib == 12_000


def test_a_refusal_teaches_nothing_about_the_peak(predictor, grpo):
    refused = Measurement.of(grpo(vllm_gpu_memory_utilization=0.15), A100, "memory_failure")
    taught = predictor.with_measurements([refused])
    assert taught.predict(grpo(), A100).peak_mib == predictor.predict(grpo(), A100).peak_mib


def test_a_kv_pool_that_was_too_small_calls_for_a_higher_utilization(predictor, grpo):
    job = grpo(vllm_gpu_memory_utilization=0.25)
    assert predictor.predict(job, A100).approved
    failure = Measurement.of(job, A100, "memory_failure", kv_cache_mib=0.0)
    taught = predictor.with_measurements([failure])
    assert "Raise" in taught.predict(job, A100).refusal
    assert "Raise" in taught.predict(job.replace(vllm_gpu_memory_utilization=0.24), A100).refusal
    assert taught.predict(job.replace(vllm_gpu_memory_utilization=0.4), A100).approved


def test_a_start_up_log_corrects_the_kv_pool(predictor):
    job = Job("serve", SMALL, gpu_memory_utilization=0.8)
    other = job.replace(gpu_memory_utilization=0.5)
    pool_mib, other_pool_mib = (predictor.predict(j, A100).kv_cache_mib for j in (job, other))
    log = Measurement.of(job, A100, "within_margin", kv_cache_mib=pool_mib - 1500)
    corrected = predictor.with_measurements([log]).predict(other, A100)
    assert corrected.kv_cache_mib == pytest.approx(other_pool_mib - 1500, abs=1)


def test_load_uses_the_stored_measurements_and_skips_what_it_cannot_read(grpo, caplog):
    good = finished(grpo(), A100, 31_234)
    store.append(msgspec.structs.replace(good, settings={"setting_of_the_future": 1}))
    store.append(good)
    assert Predictor.load().predict(grpo(), A100).peak_mib == 31_234
    assert "setting_of_the_future" in caplog.text
    assert Predictor.load(learned=False).predict(grpo(), A100).peak_mib != 31_234
