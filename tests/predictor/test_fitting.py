import json
from pathlib import Path

import msgspec
import pytest

from benchmarks import accuracy, accuracy_plot, fine_tuning, learning
from benchmarks.harness import Options
from vramplan import Hardware, InputError, Job, Measurement, Predictor
from vramplan.predictor.calibration import SHIPPED_FIT, read_fit

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[1] / "samples" / "fit-v1.json"
A100 = Hardware("A100-40GB", 4)


def test_the_shipped_fit_is_what_the_shipped_tables_give(tmp_path):
    """If this fails after a change to the terms, run `python -m vramplan.predictor`."""
    Predictor.fit().save(tmp_path / "fit.json")
    fits = read_fit(tmp_path / "fit.json").frameworks
    for framework, backend in ((name, backend) for name in fits for backend in fits[name]):
        fresh = fits[framework][backend]
        shipped = read_fit(SHIPPED_FIT).frameworks[framework][backend]
        assert shipped.coefficients == pytest.approx(fresh.coefficients, abs=2e-3)
        assert shipped.deviations == pytest.approx(fresh.deviations, abs=2e-3)
        assert shipped.residuals_mib == pytest.approx(fresh.residuals_mib, abs=2)
        assert shipped.error_scale == pytest.approx(fresh.error_scale, rel=0.01)
        assert (shipped.ranges, shipped.measured) == (fresh.ranges, fresh.measured)


@pytest.mark.parametrize("benchmark", [accuracy, fine_tuning, learning])
def test_the_held_out_targets_are_met(benchmark, tmp_path):
    results = benchmark.measure(Options(scratch=tmp_path, quick=True))
    with_target = [result for result in results if result.target is not None]
    assert with_target
    for result in with_target:
        sign = 1 if result.higher_is_better else -1
        assert sign * result.samples[0] >= sign * result.target, result


def test_the_plot_is_drawn(predictor, study, tmp_path):
    accuracy_plot.draw(accuracy.score(predictor, study[::20]), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_fit_follows_its_own_rows_and_not_the_shipped_ones(study, grpo):
    rows = [row for row in study if row.hardware.card.name == "A100-40GB" and row.peak_mib]
    lighter = [msgspec.structs.replace(row, peak_mib=row.peak_mib - 900, stages={}) for row in rows]
    usual, shifted = (Predictor.fit(each).predict(grpo(), A100) for each in (rows, lighter))
    assert usual.peak_mib - shifted.peak_mib == pytest.approx(900, abs=200)


def test_a_failure_is_an_inequality(grpo):
    hardware = Hardware("A100-40GB", 2)

    def peak_after(utilization, **observed):
        job = grpo(
            vllm_gpu_memory_utilization=utilization, actor_micro_batch=32, free_cache_engine=0
        ).replace(verl_version="0.9.0")
        failure = Measurement.of(job, hardware, "memory_failure", **observed)
        return Predictor.fit([failure] * 5).predict(job.replace(actor_micro_batch=32), hardware)

    # What was last seen of a failed run does not pull the prediction down to it.
    assert peak_after(0.7, peak_mib=9000).peak_mib == peak_after(0.7).peak_mib > 45_000
    surprising = peak_after(0.25)
    assert surprising.peak_mib > 38_000 > surprising.peak_mib - 3000


def test_names_are_no_features(predictor, grpo):
    job = grpo()
    renamed = Job("grpo", "someone/else", shape=job.shape, **job.given)
    assert predictor.predict(renamed, A100) == predictor.predict(job, A100)


def test_the_basis_says_how_far_the_data_reach(predictor, study, grpo):
    assert predictor.predict(study[0].job(), study[0].hardware.build()).basis == "measured"
    assert predictor.predict(grpo(), A100).basis == "interpolated"
    assert predictor.predict(Job("serve", grpo().model), A100).basis == "analytic"
    only_a100 = Predictor.fit(row for row in study[:40] if row.hardware.card.backend == "cuda")
    assert only_a100.predict(grpo(), Hardware("MI250X", 4)).basis == "analytic"


@pytest.mark.parametrize(
    ("changes", "hardware", "named"),
    [
        ({"rollout_tp_size": 2}, A100, "tensor parallelism"),
        ({"optimizer_offload": True}, A100, "optimizer offload"),
        ({"use_dynamic_bsz": True}, A100, "dynamic batching"),
        ({"mean_response_length": 1500}, A100, "response length"),
        ({"model": "meta-llama/Llama-3.1-8B-Instruct"}, A100, "model size"),
        ({"model": "Qwen/Qwen3-30B-A3B"}, A100, "a mixture of experts"),
        ({}, Hardware("A100-40GB", 8), "GPU count"),
        ({}, Hardware("L40S", 4), "this card"),
    ],
)
def test_what_was_never_measured_is_named_and_less_sure(predictor, grpo, changes, hardware, named):
    inside, outside = predictor.predict(grpo(), A100), predictor.predict(grpo(**changes), hardware)
    assert outside.basis == "extrapolated"
    assert named in outside.notes[-1]
    assert outside.peak_high_mib - outside.peak_mib > inside.peak_high_mib - inside.peak_mib


def test_a_likely_fit_is_not_approved_while_a_crash_is_plausible(predictor, grpo):
    job = grpo(vllm_gpu_memory_utilization=0.6)
    peak_mib = round(predictor.predict(job, A100).peak_mib)
    cushioned = predictor.predict(job, A100.replace(memory_mib=peak_mib + 2448, margin_mib=2048))
    bare = predictor.predict(job, A100.replace(memory_mib=peak_mib + 400, margin_mib=0))
    assert cushioned.p_fit == bare.p_fit > 0.8
    assert cushioned.approved
    assert not bare.approved


def test_a_stored_fit_of_version_1_opens(grpo):
    terms = Predictor.load(SAMPLE).predict(grpo(), A100).terms["rollout"]
    assert (terms["contexts"], terms["residual"]) == (2400, 50)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 99}, "Upgrade vramplan"), ({"backends": {"cuda": 1}}, "not a fitted model")],
)
def test_another_file_is_refused(tmp_path, change, message):
    (tmp_path / "fit.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(InputError, match=message):
        Predictor.load(tmp_path / "fit.json")


def test_nothing_to_fit_on_is_an_error():
    with pytest.raises(InputError, match="no run"):
        Predictor.fit([])
