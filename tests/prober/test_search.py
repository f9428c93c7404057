"""The search itself, against machines whose true memory differs from the prediction."""

import pytest

from vramplan import Hardware, Job, Measurement, Predictor, planner
from vramplan.prober.budget import Budget
from vramplan.prober.observation import Observation
from vramplan.prober.search import TrialSearch
from vramplan.runner.records import finished_label

HARDWARE = Hardware("A100-40GB", 1)
JOB = planner.prepare(
    Job("sft", "Qwen/Qwen2.5-0.5B-Instruct", train_batch_size=256, gradient_checkpointing=True),
    HARDWARE,
)
TUNINGS = planner.tunings(JOB, HARDWARE)


def machine(error):
    """One on which everything takes `error` times what the untaught predictor says."""

    def attempt(tuned):
        job = JOB.replace(**tuned)
        peak_mib = error * Predictor.load().predict(job, HARDWARE).peak_mib
        failed = peak_mib > HARDWARE.capacity_mib
        label = "memory_failure" if failed else finished_label(peak_mib, HARDWARE)
        measurement = Measurement.of(job, HARDWARE, label, peak_mib=None if failed else peak_mib)
        return Observation(label, 1.0, measurement.peak_mib, measurement=measurement)

    return attempt


def new_search():
    return TrialSearch(JOB, HARDWARE, TUNINGS, Predictor.load())


def cost(tuned):
    return planner.cost(JOB.replace(**tuned), HARDWARE)


@pytest.mark.parametrize("error", [0.5, 1.0, 1.3, 2.0, 3.0])
def test_it_ends_near_the_fastest_that_fits_after_few_launches(error):
    search, attempt = new_search(), machine(error)
    tried = [tuned for tuned, _ in search.run(attempt, Budget())]
    fastest = next(tuned for tuned in TUNINGS if attempt(tuned).outcome == "within_margin")
    assert attempt(search.best).outcome == "within_margin"
    assert cost(search.best) <= 1.02 * cost(fastest)
    assert len(tried) <= (1 if error == 1 else 4)
    assert tried[0] == planner.suggest(JOB, HARDWARE).best.tuned
    assert search.stop_reason == "nothing else is likely to be faster and fit"


def test_where_nothing_fits_it_gives_up_without_trying_everything():
    search = new_search()
    tried = list(search.run(machine(10), Budget()))
    assert search.best is None
    assert len(tried) <= 4 < len(TUNINGS)


@pytest.mark.parametrize("outcome", ["timeout", "error"])
def test_a_timeout_or_an_error_ends_it_and_changes_no_prediction(outcome):
    search = new_search()
    [(tuned, _)] = search.run(lambda _: Observation(outcome, 1.0), Budget())
    assert search.best is None
    assert search.prediction(tuned) == new_search().prediction(tuned)
    assert search.peek() == tuned


def test_it_starts_no_trial_that_the_rest_of_the_budget_cannot_hold():
    search = new_search()
    tried = list(search.run(lambda _: Observation("above_margin", 400.0), Budget(300)))
    assert len(tried) == 1
    assert "cannot hold another trial" in search.stop_reason
