import msgspec
import pytest

from vramplan import Hardware, Job, Measurement, Predictor
from vramplan.core import store
from vramplan.predictor.calibration import SHIPPED_TRAINER_RUNS
from vramplan.predictor.tables import measurements_from_tables

A100, H100S = Hardware("A100-80GB"), Hardware("H100-80GB", 8)
MISTRAL, QWEN = "mistralai/Mistral-7B-v0.1", "Qwen/Qwen2.5-1.5B-Instruct"
OLD_SFT = Job(
    "sft",
    MISTRAL,
    trl_version="0.13",
    transformers_version="4.48",
    dtype="bfloat16",
    lora_rank=16,
    max_length=4096,
    actor_micro_batch=6,
)


@pytest.mark.parametrize("framework", ["verl", "trl", "nemo-rl"])
def test_vllms_budget_adds_nothing_to_the_interval(predictor, framework):
    job = Job("grpo", QWEN, framework, actor_micro_batch=1, lora_rank=8)
    job = job.replace(use_vllm=True) if job.applies("use_vllm") else job
    low, high = (
        predictor.predict(job.replace(gpu_memory_utilization=u), H100S) for u in (0.5, 0.7)
    )
    widths = [each.peak_high_mib - each.peak_low_mib for each in (low, high)]
    assert high.peak_mib > low.peak_mib + 15_000
    assert widths[1] == pytest.approx(widths[0], rel=0.01)
    assert widths[1] < 0.15 * high.peak_mib


def test_the_chance_is_capped_where_nothing_similar_was_measured(predictor):
    small = {"lora_rank": 8, "actor_micro_batch": 1, "dtype": "bfloat16"}
    jobs = OLD_SFT, Job("rm", QWEN, **small), Job("sft", QWEN, "nemo-rl", **small)
    predictions = [predictor.predict(job, A100) for job in jobs]
    assert [(each.basis, round(each.p_fit, 2)) for each in predictions] == [
        ("interpolated", 1),
        ("extrapolated", 0.95),
        ("analytic", 0.9),
    ]
    assert all(each.approved for each in predictions)


def test_a_servers_margin_is_what_its_utilization_leaves(predictor):
    job, card = Job("serve", QWEN, max_num_seqs=256, max_model_len=4096), Hardware("L4")
    assert predictor.predict(job, card).approved
    assert predictor.predict(job, card.replace(margin_mib=2048)).label == "above_margin"


def test_cache_is_given_back_before_a_run_fails(predictor):
    roomy = predictor.predict(OLD_SFT, A100)
    assert roomy.allocated_mib < roomy.reserved_mib < roomy.peak_mib
    cache_mib = roomy.reserved_mib - roomy.allocated_mib

    def on(less_mib):
        return predictor.predict(OLD_SFT, A100.replace(memory_mib=round(roomy.peak_mib - less_mib)))

    squeezed = on(cache_mib / 4)
    assert (squeezed.label, squeezed.approved) == ("above_margin", False)
    assert squeezed.allocated_mib == roomy.allocated_mib
    assert sum(squeezed.terms["training"].values()) == pytest.approx(squeezed.peak_mib, abs=0.1)
    assert on(cache_mib).label == "memory_failure"


def test_a_paged_optimizer_spills_where_another_fails(predictor):
    job = Job("sft", "Qwen/Qwen2.5-7B-Instruct", dtype="bfloat16", actor_micro_batch=1)
    card = A100.replace(memory_mib=50_000)
    assert predictor.predict(job, card).label == "memory_failure"
    paged = predictor.predict(job.replace(optim="paged_adamw_32bit"), card)
    assert paged.label != "memory_failure"
    assert paged.allocated_mib < 40_000


def test_varying_lengths_raise_only_the_upper_end(predictor):
    varying, full = (predictor.predict(OLD_SFT.replace(packing=each), A100) for each in (0, 1))
    assert (varying.peak_mib, varying.peak_low_mib) == (full.peak_mib, full.peak_low_mib)
    assert varying.peak_high_mib > full.peak_high_mib + 5000
    assert "varying length" in " ".join(varying.notes)


def test_a_cpu_has_no_counters(predictor):
    cpu = A100.replace(card=msgspec.structs.replace(A100.card, name="cpu", backend="cpu"))
    assert predictor.predict(OLD_SFT, cpu).allocated_mib is None


def test_one_frameworks_runs_size_the_terms_that_another_shares():
    runs = measurements_from_tables(SHIPPED_TRAINER_RUNS)
    finished = [run for run in runs if run.peak_mib and run.hardware.card.name == "T4"]
    heavier = [
        msgspec.structs.replace(run, peak_mib=run.peak_mib + 100, counters_mib={})
        for run in finished
    ]
    job, t4 = Job("sft", QWEN, "nemo-rl", lora_rank=8), Hardware("T4")
    usual, raised = (Predictor.fit(each).predict(job, t4) for each in (finished, heavier))
    assert raised.terms["training"]["context"] > usual.terms["training"]["context"] + 5


def test_a_trainers_table_is_read_like_with_like(tmp_path):
    (tmp_path / "trainer_runs.csv").write_text(
        "model,algorithm,device,outcome,peak_reserved_mib,peak_nvml_mib,nvml_has_driver_reserve\n"
        f"{QWEN},sft,T4,ran,9000,9141,false\n{QWEN},sft,T4,ran,14000,,\n{QWEN},sft,T4,oom,,,\n"
    )
    read = [(each.outcome, each.peak_mib) for each in measurements_from_tables(tmp_path)]
    assert read == [("within_margin", 9141 + 460), ("above_margin", None), ("memory_failure", None)]


def test_a_logged_counter_is_kept_and_learned(predictor):
    before = predictor.predict(OLD_SFT, A100)
    logged = {"reserved": 1.15 * before.reserved_mib}
    store.append(Measurement.of(OLD_SFT, A100, "within_margin", counters_mib=logged))
    after = Predictor.load().predict(OLD_SFT, A100)
    assert after.reserved_mib == pytest.approx(logged["reserved"], rel=0.06)
