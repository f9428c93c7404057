"""One trial's process: started, sampled, watched and ended within the budget."""

import logging
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from vramplan.devices import Monitor
from vramplan.devices.interpreter import Interpreter
from vramplan.devices.process import Supervised
from vramplan.prober.budget import Budget
from vramplan.prober.ending import Ending
from vramplan.prober.log_watch import CHUNK_BYTES, LogWatch

logger = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 0.05
GRACE_SECONDS = 0.5
TRACEBACK_SECONDS = 1.0
"""After an out-of-memory line, for the log to say in which stage. Then the job may hang."""
FREEING_SECONDS = 60.0


def supervise(
    command: Sequence[str],
    env: Mapping[str, str],
    monitor: Monitor,
    budget: Budget,
    log_path: Path,
    is_ready: Callable[[str], bool] | None = None,
) -> Ending:
    """Run a command, until its process tree is gone and its memory back, or the budget spent."""
    start = partial(Supervised, command, stdin=subprocess.DEVNULL)
    return _watch(start, env, monitor, budget, log_path, LogWatch(is_ready))


def supervise_call(
    function: Callable[[], T], env: Mapping[str, str], monitor: Monitor, budget: Budget, log: Path
) -> tuple[Ending, T | None]:
    """As `supervise`, for one of our own functions, with its result if it got that far."""
    results: list[T] = []

    def start(**options: Any) -> Interpreter:
        child = Interpreter(**options)
        child.send(function)
        return child

    def has_answered(child: Interpreter) -> bool:
        with suppress(EOFError):  # Its exit code tells of that.
            if child.socket.poll():
                results.append(child.receive())
        return bool(results)

    ending = _watch(start, env, monitor, budget, log, LogWatch(), has_answered)
    return ending, results[0] if results else None


def _watch(
    start: Callable[..., Supervised],
    env: Mapping[str, str],
    monitor: Monitor,
    budget: Budget,
    log_path: Path,
    log: LogWatch,
    has_answered: Callable[[Any], bool] = lambda _: False,
) -> Ending:
    started = time.monotonic()
    with monitor, log_path.open("wb") as writer, log_path.open("rb") as reader:
        process = start(env={"PYTHONUNBUFFERED": "1", **env}, stdout=writer, stderr=writer)
        try:
            monitor.watch(0, process.pid)
            exit_code = _follow(process, reader, log, budget, has_answered)
            monitor.sample()
        finally:
            process.stop(GRACE_SECONDS)
    seconds = time.monotonic() - started
    wait_seconds = min(FREEING_SECONDS, budget.left_seconds)
    if wait_seconds > 0 and not monitor.wait_until_freed(wait_seconds):
        logger.warning("Device memory has not come back. Is another program using the devices?")
    return Ending(exit_code, seconds, monitor.peak_mib, monitor.timeline, monitor.exceeded(0), log)


def _follow(
    process: Supervised,
    reader: BinaryIO,
    log: LogWatch,
    budget: Budget,
    has_answered: Callable[[Any], bool],
) -> int | None:
    """The exit code, once the whole log is read; None where there is no point in waiting on."""
    while budget.left_seconds > 0 and not log.ready:
        exit_code = process.poll()
        chunk = reader.read(CHUNK_BYTES)
        log.feed(chunk)
        if log.memory_line is not None:
            return process.wait(max(min(TRACEBACK_SECONDS, budget.left_seconds), 0))
        if not chunk:
            if exit_code is not None or has_answered(process):
                return exit_code
            process.wait(POLL_SECONDS)
    return None
