"""The dispatcher's rules, against workers whose every failure is scripted."""

import itertools
import threading
import time

import pytest

from vramplan.core.errors import DoesNotFitError, InputError, RunError
from vramplan.core.job import Job
from vramplan.core.work import PairLogps, PromptRequest, RowError
from vramplan.runner.backlog import READ_AHEAD_ROWS, Backlog
from vramplan.runner.dispatch import Dispatcher, Tally
from vramplan.runner.pool import Death, Reply

JOB = Job("generate", "Qwen/Qwen2.5-7B-Instruct", max_num_seqs=64, max_num_batched_tokens=512)


class ScriptedPool:
    """A worker holds 16 rows and finishes one for each call, unless `fault` gives a death."""

    def __init__(self, workers, fault=lambda worker, job, held: None):
        self.workers, self.fault = workers, fault
        self.held, self.jobs, self.events = {}, {}, []
        self.done_by = [[] for _ in range(workers)]

    def arrange(self, devices_per_replica):
        return self.workers

    def load(self, worker, job):
        self.held[worker], self.jobs[worker] = [], job
        self.advance(worker, [])

    def advance(self, worker, requests):
        held = self.held[worker]
        held += [request.row for request in requests]
        event = self.fault(worker, self.jobs[worker], held)
        if event is None:
            rows, held[:] = held[:1], held[1:]
            self.done_by[worker] += rows
            results = [PairLogps(row, 0, 0) for row in rows]
            event = Reply(16 - len(held), results, model_tokens=len(rows))
        self.events.append((worker, event))

    def wait(self, timeout_seconds):
        time.sleep(0 if self.events else 0.001)
        events, self.events = self.events, []
        return events


def dispatch(pool, rows, source=None):
    results, tally = [], Tally(JOB, rows)
    source = source or (PromptRequest(row, [1]) for row in range(rows))
    Dispatcher(pool, tally, results.extend).run(source, lambda: None)
    assert sorted(result.row for result in results) == list(range(rows))
    return {one.row: one.message for one in results if isinstance(one, RowError)}, tally


@pytest.mark.parametrize("rows", [1, 3, 4, 8, 16, 64, 65])
def test_rows_spread_over_the_workers_whatever_their_count(rows):
    pool, is_read = ScriptedPool(4), threading.Event()

    def source():
        yield from (PromptRequest(row, [1]) for row in range(rows))
        is_read.set()

    wait = pool.wait
    pool.wait = lambda seconds: is_read.wait() and wait(seconds)  # As while a model loads.
    errors, tally = dispatch(pool, rows, source())
    assert (errors, tally.model_tokens) == ({}, rows)
    assert sum(map(bool, pool.done_by)) == min(rows, 4)


def test_a_worker_that_hangs_is_replaced_and_its_rows_are_done(monkeypatch, caplog):
    monkeypatch.setattr("vramplan.runner.dispatch.LEAST_PATIENCE_SECONDS", 0.2)
    pool, stopped = ScriptedPool(2), []
    advance, pool.stop = pool.advance, stopped.append
    pool.advance = lambda worker, rows: (worker and rows and not stopped) or advance(worker, rows)
    assert (dispatch(pool, 64)[0], stopped) == ({}, [1])
    assert "Worker 1 stopped (it gave no answer" in caplog.text


def test_a_lost_workers_rows_go_to_another():
    lost = []

    def fault(worker, job, held):
        if worker == 0 and (held or lost):
            lost.extend(held)
            return Death("its node is gone")
        return None

    pool = ScriptedPool(2, fault)
    errors, _ = dispatch(pool, 40)
    assert not errors
    assert lost
    assert set(lost) <= set(pool.done_by[1])


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("poison", [{0}, {5, 6, 7}, {3, 39}])
def test_only_poison_rows_end_as_errors(workers, poison):
    pool = ScriptedPool(workers, lambda _, job, held: Death("boom") if poison & {*held} else None)
    errors, _ = dispatch(pool, 40)
    assert errors.keys() == poison
    assert all("boom" in message for message in errors.values())


def test_running_out_of_memory_shrinks_the_batch_and_blames_no_row():
    def fault(worker, job, held):
        too_large = held and job.settings.max_num_seqs > 4
        return Death("cap", out_of_memory=True) if too_large else None

    errors, tally = dispatch(ScriptedPool(2, fault), 40)
    assert not errors
    assert 2 <= tally.job.settings.max_num_seqs <= 4
    assert tally.out_of_memory[0] == JOB


@pytest.mark.parametrize(
    ("death", "at_load", "error", "message"),
    [
        (Death("boom"), False, RunError, "keep stopping.*boom"),
        (Death("boom"), True, RunError, "could load.*boom"),
        (Death("cap", out_of_memory=True), False, DoesNotFitError, "--memory"),
        (Death("cap", out_of_memory=True), True, DoesNotFitError, "--memory"),
        (Death("", error=InputError("no weights")), True, InputError, "no weights"),
    ],
)
def test_a_fault_that_never_passes_ends_the_run(death, at_load, error, message):
    pool = ScriptedPool(2, lambda worker, job, held: death if held or at_load else None)
    with pytest.raises(error, match=message):
        dispatch(pool, 40)


def test_the_input_is_read_only_a_bounded_way_ahead():
    pool, leads = ScriptedPool(2), []

    def source():
        for row in range(5 * READ_AHEAD_ROWS):
            leads.append(row - sum(map(len, pool.done_by)))
            yield PromptRequest(row, [1])

    dispatch(pool, 5 * READ_AHEAD_ROWS, source())
    assert max(leads) <= READ_AHEAD_ROWS + 2 * 16 + 1


def test_closing_the_backlog_ends_a_reader_that_waits_for_room():
    is_full = threading.Event()

    def source():
        for row in itertools.count():
            if row == READ_AHEAD_ROWS:
                is_full.set()
            yield PromptRequest(row, [1])

    backlog = Backlog(source(), print)
    is_full.wait()
    backlog.close()
    backlog._reader.join(60)
    assert not backlog._reader.is_alive()


def test_a_failure_of_the_reader_reaches_the_caller():
    def source():
        yield PromptRequest(0, [1])
        raise InputError("cut short")

    with pytest.raises(InputError, match="cut short"):
        dispatch(ScriptedPool(1), 2, source())
