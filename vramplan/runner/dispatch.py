"""Keeping every worker fed, and the run alive when one of them dies."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from vramplan.core import DoesNotFitError, Job, RunError, VramplanError
from vramplan.core.work import Request, Result, RowError
from vramplan.frameworks.builtin.layout import smaller
from vramplan.runner.backlog import DEATHS_BEFORE_ISOLATION, Backlog
from vramplan.runner.pool import Death, Pool, Reply

logger = logging.getLogger(__name__)

WAIT_SECONDS = 0.05  # Chosen: the longest that a new row waits for an idle worker.
MAX_FAILED_LOADS = 3  # Chosen: a passing fault gets two more tries.
# Enough for a few poison rows side by side. Past it, the rows are not what is wrong.
MAX_DEATHS_WITHOUT_RESULT = DEATHS_BEFORE_ISOLATION + 4
# Chosen. A call hangs once it takes this long, and this many times the longest one so far.
LEAST_PATIENCE_SECONDS, _PATIENCE_IN_CALLS = 60.0, 10
# Before any call has shown what is usual, patience is this many times the least.
_FIRST_PATIENCE = 10


@dataclass
class Tally:
    """What this invocation has done so far."""

    job: Job
    """The settings in force: smaller than the planned ones after running out of memory."""
    rows_left: int
    model_tokens: int = 0
    generated_tokens: int = 0
    is_loading: bool = True
    out_of_memory: list[Job] = field(default_factory=list)


@dataclass
class _Worker:
    job: Job
    held: dict[int, Request] = field(default_factory=dict)
    wants: int = 0
    is_loading: bool = True
    is_busy: bool = True
    called: float = 0
    failed_loads: int = 0
    deaths_without_result: int = 0


class Dispatcher:
    """Hands rows to workers. `record` gets each result exactly once, in the order of finishing."""

    def __init__(
        self, pool: Pool, tally: Tally, record: Callable[[Sequence[Result]], None]
    ) -> None:
        self._pool = pool
        self._tally = tally
        self._record = record
        self._said: set[str] = set()
        self._longest_call_seconds = 0.0
        count = pool.arrange(tally.job.settings.devices_per_replica)
        self._workers = {index: _Worker(tally.job) for index in range(count)}

    def run(self, source: Iterator[Request | RowError], show_progress: Callable[[], None]) -> None:
        for index, worker in self._workers.items():
            self._pool.load(index, worker.job)
        self._backlog = Backlog(source, lambda error: self._finish([error]))
        try:
            while self._tally.rows_left and not self._has_run_dry():
                for index, event in self._pool.wait(WAIT_SECONDS):
                    if isinstance(event, Reply):
                        self._on_reply(self._workers[index], event)
                    else:
                        self._on_death(index, event)
                self._replace_hung_workers()
                self._feed()
                show_progress()
        finally:
            self._backlog.close()

    def _has_run_dry(self) -> bool:
        """Whether no row is queued or held. With rows left, that means the input shrank."""
        return self._backlog.is_exhausted and not any(w.held for w in self._workers.values())

    def _feed(self) -> None:
        """Give idle workers rows, up to their share of what is left, so a few rows spread too."""
        share = math.ceil(self._tally.rows_left / len(self._workers))
        for index, worker in self._workers.items():
            if worker.is_busy:
                continue
            requests = self._backlog.take(min(worker.wants, share - len(worker.held)), worker.held)
            worker.held.update((request.row, request) for request in requests)
            if worker.held:
                worker.is_busy, worker.called = True, time.monotonic()
                self._pool.advance(index, requests)

    def _replace_hung_workers(self) -> None:
        """A call that was merely slow gets longer the next time, since this one counts too."""
        longest = self._longest_call_seconds
        least = LEAST_PATIENCE_SECONDS * (1 if longest else _FIRST_PATIENCE)
        for index, worker in list(self._workers.items()):
            seconds = time.monotonic() - worker.called
            is_at_work = worker.is_busy and not worker.is_loading
            if is_at_work and seconds > max(least, _PATIENCE_IN_CALLS * longest):
                self._longest_call_seconds = seconds / 2
                self._pool.stop(index)
                self._on_death(index, Death(f"it gave no answer for {seconds:,.0f} s"))

    def _finish(self, results: Sequence[Result]) -> None:
        self._record(results)
        self._tally.rows_left -= len(results)

    def _on_reply(self, worker: _Worker, reply: Reply) -> None:
        if not worker.is_loading:
            seconds = time.monotonic() - worker.called
            self._longest_call_seconds = max(self._longest_call_seconds, seconds)
        worker.wants, worker.failed_loads = reply.wants, 0
        worker.is_busy = worker.is_loading = self._tally.is_loading = False
        self._tally.model_tokens += reply.model_tokens
        self._tally.generated_tokens += reply.generated_tokens
        if reply.has_shrunk:
            self._shrink(worker.job)
        for note in reply.notes:
            if note not in self._said:
                self._said.add(note)
                logger.warning("%s", note)
        if reply.results:
            self._finish(reply.results)
            for result in reply.results:
                del worker.held[result.row]
            for other in self._workers.values():
                other.deaths_without_result = 0

    def _on_death(self, index: int, death: Death) -> None:
        if death.error:
            raise death.error
        worker = self._workers[index]
        has_shrunk = death.out_of_memory and self._shrink(worker.job)
        worker.failed_loads += worker.is_loading
        worker.deaths_without_result += not has_shrunk
        if worker.deaths_without_result > MAX_DEATHS_WITHOUT_RESULT:
            raise _give_up("Workers keep stopping before any row is done", death)
        suspected_of = None if has_shrunk else death.cause
        self._backlog.give_back(worker.held.values(), suspected_of=suspected_of)
        if worker.failed_loads >= MAX_FAILED_LOADS:
            self._retire(index, death)
            return
        how = " with a smaller batch" if has_shrunk else ""
        logger.warning("Worker %d stopped (%s); restarting it%s.", index, death.cause, how)
        worker.job, worker.held = self._tally.job, {}
        worker.is_busy = worker.is_loading = True
        self._pool.load(index, worker.job)

    def _shrink(self, failed: Job) -> bool:
        """Go on with settings smaller than those that failed; False if there are none."""
        if failed not in self._tally.out_of_memory:
            self._tally.out_of_memory.append(failed)
            self._tally.job = smaller(failed) or failed
        return self._tally.job != failed

    def _retire(self, index: int, death: Death) -> None:
        del self._workers[index]
        if not self._workers:
            raise _give_up("No worker could load the model", death)
        logger.warning("Worker %d cannot start (%s); the others go on.", index, death.cause)


def _give_up(what: str, death: Death) -> VramplanError:
    if death.out_of_memory:
        way_out = "Allow more --memory, or use a smaller model or --dtype."
        return DoesNotFitError(f"{what}: {death.cause}. {way_out}")
    return RunError(f"{what}: {death.cause}")
