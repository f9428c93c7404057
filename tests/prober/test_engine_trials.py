"""The built-in engines' trials: the real engine, in a fresh process."""

import json
import logging
import signal

import pytest

import vramplan
from vramplan import inputs, prober
from vramplan.core import store

pytestmark = pytest.mark.slow


def make_plan(folder, kind, model, rows, memory_mib=2048, **settings):
    data = folder / "rows.jsonl"
    data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    hardware = vramplan.local_hardware("cpu", memory_mib)
    return vramplan.suggest(vramplan.Job(kind, model, **settings), hardware, data=data)


@pytest.fixture
def plan(tmp_path, tiny_model):
    rows = [{"prompt": f"Question {index}"} for index in range(20)]
    return make_plan(tmp_path, "generate", tiny_model, rows, max_response_length=8)


def test_a_tiny_job_is_probed_when_asked_and_then_not_again(cli, plan, tmp_path, caplog):
    path = tmp_path / "plan.yaml"
    plan.save(path)
    result = cli("probe", path, "--attempts", 1, "--json")
    [trial] = result.json["trials"]
    assert (result.status, trial["outcome"]) == (0, "within_margin")
    assert trial["peak_mib"] == pytest.approx(plan.best.prediction.peak_mib, rel=0.25)
    [measurement] = store.load()
    assert measurement.kind == "generate"
    assert measurement.tokens_per_second == pytest.approx(trial["tokens_per_second"], rel=0.01)

    plan = vramplan.Plan.load(path)
    with caplog.at_level(logging.INFO, "vramplan"):
        prober.probe_before_run(plan, rows=10**9)
    assert len(plan.trials) == 1
    assert "not probed again" in caplog.text
    plan.data.write_text(plan.data.read_text() + '{"prompt": "One more"}\n')
    assert not prober.is_confirmed_here(plan)


def test_the_longest_row_is_found_at_the_end_and_the_cap_is_real(tmp_path, tiny_model):
    """The plan was made before the row was added, so only the trial can know of it."""
    short = {"prompt": "Why?", "chosen": "Yes", "rejected": "No"}
    plan = make_plan(tmp_path, "precompute", tiny_model, [short] * 3000, max_length=2048)
    long = {"prompt": "Why?", "chosen": "a" * 2000, "rejected": "b" * 2000}
    plan.data.write_text(f"{plan.data.read_text()}{json.dumps(long)}\n")
    [request, *_], _ = inputs.trial_requests(plan.tuned_job, plan.data, 2)
    assert request.row == 3000

    plan.hardware = plan.hardware.replace(memory_mib=150)
    with pytest.raises(vramplan.DoesNotFitError, match="No trial fitted"):
        prober.probe_before_run(plan, rows=3001, budget="2m")
    assert [trial.outcome for trial in plan.trials] == ["memory_failure"] * 2
    pick, smallest = (trial.tuned["max_num_batched_tokens"] for trial in plan.trials)
    assert smallest < pick


def test_a_tiny_job_skips_the_probe_inside_run(plan):
    prober.probe_before_run(plan, rows=20)
    assert plan.trials == []


def find_rows_for_ever(job, data, count):
    data.with_name("searching").touch()
    signal.pause()


def test_a_budget_too_short_to_find_the_rows_confirms_nothing_and_the_run_goes_on(
    plan, caplog, monkeypatch, budget_runs_once
):
    monkeypatch.setattr(inputs, "trial_requests", find_rows_for_ever)
    budget_runs_once(plan.data.with_name("searching").exists)
    prober.probe_before_run(plan, rows=20, budget=2)
    assert ([trial.outcome for trial in plan.trials], plan.confirmed) == (["timeout"], None)
    assert "Going on with the prediction" in caplog.text


def test_an_input_that_is_gone_or_was_never_given_is_bad_input(plan):
    plan.data.unlink()
    with pytest.raises(vramplan.InputError, match=r"rows\.jsonl"):
        vramplan.probe(plan)
    plan.data = None
    with pytest.raises(vramplan.InputError, match="--data FILE"):
        vramplan.probe(plan)
    with pytest.raises(vramplan.InputError, match="Leave out the command"):
        vramplan.probe(plan, command=["true"])
