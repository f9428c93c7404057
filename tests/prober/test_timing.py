"""From the few steps of a trial to the speed of the job."""

import pytest

from vramplan import Hardware, Job, Measurement, Predictor
from vramplan.core import store
from vramplan.core.work import Completions, PromptRequest
from vramplan.launch.command import Timing
from vramplan.prober import engine_timing, speed, step_timing
from vramplan.prober.observation import Observation
from vramplan.prober.speed import Speed

JOB = Job("sft", "Qwen/Qwen2.5-0.5B-Instruct", total_training_steps=100)
TWO_GPUS = Hardware("A100-40GB", 2)


def report(*steps, reference=()):
    timed = [{"seconds": seconds, "passes": passes} for seconds, passes in steps]
    return {"timed": timed, "reference": list(reference), "is_last": False}


def test_a_short_step_stands_for_the_jobs_whole_accumulation():
    """Passes of 1 s, the last with 2 s of reduction, and an optimizer of 3 s."""
    short = (9.0, [(1.0, 100), (1.0, 100), (1.0, 100), (3.0, 100)])
    timing = Timing(JOB, passes=20, step_tokens=2 * 20 * 100)
    measured, step_seconds = step_timing.speed_of(report(short, short, short), timing, TWO_GPUS)
    assert (step_seconds, measured.run_seconds) == pytest.approx((25, 2500))
    assert (measured.tokens_per_second, measured.error) == pytest.approx((160, speed.LEAST_ERROR))
    scored = report(short, reference=[(1.0, 400)])
    assert step_timing.speed_of(scored, timing, TWO_GPUS)[1] == pytest.approx(30)


def test_rows_that_happen_to_be_short_do_not_make_a_setting_fast():
    timing = Timing(JOB, passes=1, step_tokens=2000)
    short, long = (report((tokens / 500, [(tokens / 500, tokens)])) for tokens in (100, 4000))
    assert step_timing.speed_of(short, timing, TWO_GPUS) == step_timing.speed_of(
        long, timing, TWO_GPUS
    )


def test_only_whole_rounds_of_generation_count():
    timing = Timing(JOB, passes=1, step_tokens=1000, cycle_steps=2)
    generates, reuses = (9.0, [(9.0, 0)]), (1.0, [(1.0, 0)])
    assert step_timing.speed_of(report(generates), timing, TWO_GPUS) is None
    assert step_timing.speed_of(report(generates, reuses, generates), timing, TWO_GPUS)[1] == 5


def test_noisy_steps_are_timed_for_longer():
    timing = Timing(JOB, passes=1, step_tokens=1000)
    steady, noisy = ([(s, [(s, 100)]) for s in each] for each in ([2, 2, 2], [1, 2, 3]))
    assert step_timing.is_enough(report(*steady), timing, start_up_seconds=30)
    assert not step_timing.is_enough(report(*noisy), timing, start_up_seconds=30)
    assert step_timing.is_enough(report(*noisy * 3), timing, start_up_seconds=30)


def test_a_step_of_a_smaller_batch_teaches_the_time_of_that_batch():
    job = JOB.replace(train_batch_size=64, actor_micro_batch=4, mean_length=300)
    short, before = job.replace(train_batch_size=8), Predictor.load()
    seconds = 3 * before.predict(short, TWO_GPUS).step_seconds
    ran = Observation(
        "within_margin", 1, measurement=Measurement.of(job, TWO_GPUS, "within_margin")
    )
    timed = ran.timed(Speed(None, 1, 0.1), short, step_seconds=seconds)
    store.append(timed.measurement)
    after = Predictor.load().predict(job, TWO_GPUS).step_seconds
    assert after == pytest.approx(3 * before.predict(job, TWO_GPUS).step_seconds, rel=0.05)


class Engine:
    """On a clock of its own: 1 ms to read a token, 50 ms for a decode step of up to 8 rows."""

    def __init__(self):
        self.now, self.model_tokens, self.generated_tokens = 0.0, 0, 0
        self.left, self.unread = {}, 0

    @property
    def idle(self):
        return not self.left

    def wants(self):
        return 8 - len(self.left)

    def submit(self, request):
        self.left[request.row] = 1000
        self.unread += len(request.token_ids)

    def step(self):
        self.now += 0.001 * self.unread + 0.05
        self.model_tokens += self.unread + len(self.left)
        self.generated_tokens += len(self.left)
        ended = [Completions(row, [], [], []) for row, left in self.left.items() if left == 1]
        self.left, self.unread = {row: n - 1 for row, n in self.left.items() if n > 1}, 0
        return ended


def test_a_window_that_is_mostly_prefill_gives_the_rate_of_whole_rows(monkeypatch):
    engine = Engine()
    monkeypatch.setattr(engine_timing.time, "monotonic", lambda: engine.now)
    lengths = {"mean_prompt_length": 500, "max_response_length": 1000}
    job = Job("generate", JOB.model, rollout_n=1, max_num_seqs=8, **lengths)
    rows = [PromptRequest(row, [1] * 500) for row in range(64)]
    timed = engine_timing.time_rows(engine, job, rows, seconds=2, deadline=60)
    assert engine.now < 5
    assert timed.row_seconds == pytest.approx(0.5 + 1000 * 0.05 / 8, rel=0.01)
    assert engine_timing.time_rows(Engine(), job, rows, seconds=2, deadline=0) is None
