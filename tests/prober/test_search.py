"""The search itself, against machines whose true memory differs from the prediction."""

import math

import pytest

from vramplan import Hardware, Job, Measurement, Predictor, planner
from vramplan.prober.budget import Budget
from vramplan.prober.observation import Observation
from vramplan.prober.search import TrialSearch
from vramplan.prober.speed import Speed
from vramplan.prober.study import Study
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


def timed_machine(seconds_of, trial_seconds=10.0):
    """One that holds everything, and whose whole run takes `seconds_of` a tuning."""

    def attempt(tuned):
        speed = Speed(None, seconds_of(tuned), 0.02)
        return Observation("within_margin", trial_seconds, 20_000.0, speed=speed)

    return attempt


def wasted_on_padding(tuned):
    """Against the prediction, a micro-batch two steps under the largest is the fastest."""
    pick = planner.suggest(JOB, HARDWARE).best.tuned["actor_micro_batch"]
    return 10_000 * (1 + 0.08 * math.log2(4 * tuned["actor_micro_batch"] / pick) ** 2)


def test_the_measured_speed_overrules_the_prediction():
    search = new_search()
    tried = [tuned for tuned, _ in search.run(timed_machine(wasted_on_padding), Budget())]
    assert wasted_on_padding(tried[0]) > 1.3 * 10_000
    assert wasted_on_padding(search.best) == 10_000
    assert len(tried) < len(TUNINGS)


def test_no_trial_costs_more_than_it_may_save():
    search = new_search()
    assert len(list(search.run(timed_machine(wasted_on_padding, 5000.0), Budget()))) == 1
    assert "would not pay" in search.stop_reason


def test_the_study_has_named_parameters_the_speed_and_the_memory_constraint():
    search = new_search()
    search.recall(TUNINGS[0], Observation("memory_failure", 1.0))
    search.queue(TUNINGS[1])
    search.queue(TUNINGS[3])
    list(search.run(timed_machine(wasted_on_padding), Budget(attempts=2)))
    failed, *fitted = search.study.trials
    assert [set(each.params) for each in (failed, *fitted)] == [{"actor_micro_batch"}] * 3
    assert [max(each.constraints.values()) > 0 for each in (failed, *fitted)] == [
        True,
        False,
        False,
    ]
    assert max(each.value for each in fitted) == 1 / wasted_on_padding(search.best)


def test_the_sampler_stays_among_the_allowed_and_leans_to_what_was_fast():
    tunings = [{"size": 2**n, "twice": 2 ** (n + 1), "on": on} for n in range(12) for on in (0, 1)]
    study = Study(tunings)
    assert study.names == ["size", "on"]
    for index in (0, 5, 10, 13, 18, 21):
        study.tell(study.enqueued(index), speed=index, share_over_limit=-0.1)
    allowed, picks = [1, 2, 3, 19, 20, 22], []
    for _ in range(20):
        trial, index = study.sampled(allowed)
        study.drop(trial)
        picks.append(index)
    assert set(picks) <= set(allowed)
    assert sum(index > 18 for index in picks) > 15
