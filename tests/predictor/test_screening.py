import json
import math

import msgspec
import pytest

from vramplan import Hardware, Job, Measurement, Predictor
from vramplan.core import store

LARGE, SMALL = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"
A100, H200 = Hardware("A100-40GB", 4), Hardware("H200")
TOO_LARGE = Job("grpo", LARGE, lora_rank=64, actor_micro_batch=64, gpu_memory_utilization=0.8)
SERVER = Job("serve", LARGE, gpu_memory_utilization=0.8)
TINY = Job("sft", SMALL, lora_rank=8, actor_micro_batch=2, train_batch_size=16)


def fitted(job, hardware=A100, **observed):
    return Measurement.of(job, hardware, "within_margin", **observed)


def assert_ignored(predictor, rows, caplog, says):
    """Neither the rows' own job nor the same job of another model moves."""
    job, hardware = rows[0].job(), rows[0].hardware.build()
    other = Job(job.kind, "Qwen/Qwen2.5-3B-Instruct", job.framework, **job.given)
    taught = predictor.with_measurements(rows)
    for each in (job, other):
        assert taught.predict(each, hardware) == predictor.predict(each, hardware)
    assert says in caplog.text
    assert "vramplan learn --remove" in caplog.text


@pytest.mark.parametrize(
    "job",
    [
        TOO_LARGE,
        Job("grpo", LARGE, "nemo-rl"),
        Job("sft", LARGE),
        Job("generate", LARGE),
        SERVER,
    ],
    ids=lambda job: job.framework,
)
def test_a_peak_below_the_certain_terms_is_never_learned(predictor, job, caplog):
    rows = [fitted(job, peak_mib=7000 + n, source="probe") for n in range(5)]
    assert_ignored(predictor, rows, caplog, "alone take")


@pytest.mark.parametrize(
    ("job", "observed", "says"),
    [
        (Job("sft", LARGE), {}, "said to fit"),
        (TOO_LARGE, {"peak_mib": 33_000}, "alone take"),
        (TINY.replace(actor_micro_batch=16, max_length=32768), {"peak_mib": 5000}, "are expected"),
        (TINY, {"counters_mib": {"allocated": 7.5}}, "allocated memory"),
        (TINY, {"counters_mib": {"reserved": math.nan}}, "nan MiB"),
        (SERVER, {"peak_mib": 22_000}, "alone take"),
        (SERVER, {"peak_mib": 33.5}, "in MiB"),
        (SERVER, {"peak_mib": 0.0}, "in MiB"),
        (SERVER, {"peak_mib": 3.5e10}, "Check the unit"),
        (SERVER, {"peak_mib": math.nan}, "nan MiB"),
        (SERVER, {"peak_mib": math.inf}, "inf MiB"),
        (SERVER, {"peak_mib": -1.0}, "-1 MiB"),
        (SERVER, {"kv_cache_mib": 39_000.0}, "more than the weights leave"),
        (SERVER, {"kv_cache_mib": 15.0}, "KV pool"),
        (SERVER, {"kv_cache_mib": math.nan}, "nan MiB"),
        (SERVER.replace(gpu_memory_utilization=0.1), {}, "cannot start"),
        (TOO_LARGE.replace(actor_micro_batch=1), {"stages": {"update": 900.0}}, "update stage"),
        (TOO_LARGE.replace(actor_micro_batch=1), {"stages": {"update": -5.0}}, "-5 MiB"),
    ],
)
def test_a_wrong_figure_changes_nothing(predictor, job, observed, says, caplog):
    assert_ignored(predictor, [fitted(job, **observed)], caplog, says)


def test_a_peak_far_above_the_interval_changes_nothing(predictor, caplog):
    others = [fitted(TINY.replace(lora_rank=rank), H200) for rank in (4, 16)]
    expected = predictor.with_measurements(others).predict(TINY, H200)
    taught = predictor.with_measurements([*others, fitted(TINY, H200, peak_mib=130_000)])
    assert taught.predict(TINY, H200) == expected
    assert "another program" in caplog.text


@pytest.mark.parametrize("outcome", ["memory_failure", "above_margin"])
def test_a_tiny_jobs_failure_stops_only_that_setting(predictor, outcome):
    taught = predictor.with_measurements([Measurement.of(TINY, H200, outcome, source="probe")])
    assert (taught.predict(TINY, H200).label, taught.predict(TINY, H200).approved) == (outcome, 0)
    for other in (TINY.replace(actor_micro_batch=1), TINY.replace(actor_micro_batch=4)):
        assert taught.predict(other, H200) == predictor.predict(other, H200)


def test_two_probes_that_fail_rule_out_heavier_settings_but_one_table_does_not(predictor):
    def approved_after(source):
        jobs = (TINY.replace(actor_micro_batch=size) for size in (2, 4))
        rows = [Measurement.of(job, H200, "memory_failure", source=source) for job in jobs]
        heavier = TINY.replace(actor_micro_batch=8)
        return predictor.with_measurements(rows).predict(heavier, H200).approved

    assert (approved_after("probe"), approved_after("ours.csv")) == (False, True)


@pytest.mark.parametrize(
    ("job", "hardware", "peak_mib", "source"),
    [(TINY, H200, 60_000, "ours.csv"), (SERVER, A100, 22_000, "probe")],
)
def test_runs_that_agree_win_but_copies_and_scattered_runs_do_not(
    predictor, job, hardware, peak_mib, source
):
    def peak_after(*factors):
        rows = [fitted(job, hardware, peak_mib=f * peak_mib, source=source) for f in factors]
        return predictor.with_measurements(rows).predict(job, hardware).peak_mib

    assert peak_after(1, 0.99, 0.98) == peak_mib
    assert peak_after(1, 0.99) == peak_after(1, 1, 1) == peak_after(1, 0.99, 0.7) == peak_after()


def test_rows_of_one_file_do_not_overrule_the_certain_terms(predictor, caplog):
    rows = [fitted(SERVER, peak_mib=22_000 + n, source="ours.csv") for n in range(9)]
    assert_ignored(predictor, rows, caplog, "until other runs agree")


def test_a_wrong_row_of_newer_software_does_not_retire_the_good_ones(predictor):
    good = fitted(SERVER, peak_mib=35_000, stack={"torch": "2.8"}, created="2026-01")
    wrong = fitted(SERVER, peak_mib=5_000, stack={"torch": "9.9"}, created="2026-02")
    assert predictor.with_measurements([good, wrong]).predict(SERVER, A100).peak_mib == 35_000


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("", {"peak_mib": 1e300}),
        ("", {"framework": "unheard-of"}),
        ("", {"kind": "dance"}),
        ("settings", {"max_num_seqs": 10**400}),
        ("settings", {"shape": 1}),
        ("settings", {"vllm_version": [1]}),
        ("shape", {"layers": 0, "attention_layers": 0, "kv_heads": 0}),
        ("shape", {"parameters": -(10**12)}),
        ("shape", {"parameters": 10**400}),
        ("hardware", {"gpu_count": 0}),
        ("hardware", {"occupied_mib": -(10**9)}),
        ("hardware", {"card": {"name": "Z1", "total_mib": 1, "usable_mib": 1}}),
    ],
)
def test_an_absurd_stored_row_costs_only_itself(cli, part, change):
    store.append(fitted(SERVER, peak_mib=35_000))
    expected = Predictor.load().predict(SERVER, A100)
    row = json.loads(msgspec.json.encode(fitted(SERVER, peak_mib=34_000)))
    (row[part] if part else row).update(change)
    with store.path().open("a") as file:
        file.write(json.dumps(row))
    assert Predictor.load().predict(SERVER, A100) == expected
    listing = cli("learn", "--list")
    assert listing.status == 0
    assert "set aside" in listing.stderr or "not used" in listing.stderr
