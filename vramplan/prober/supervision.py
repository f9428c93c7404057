"""One trial's process: started, sampled, watched and ended within the budget."""

import logging
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from vramplan.devices import Monitor
from vramplan.devices.interpreter import Interpreter
from vramplan.devices.process import Supervised
from vramplan.prober.budget import Budget
from vramplan.prober.log_watch import CHUNK_BYTES, LogWatch
from vramplan.prober.observation import Ending

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.05
GRACE_SECONDS = 0.5
TRACEBACK_SECONDS = 1.0
"""The wait after an out-of-memory line for the log to name the stage. Then the job may hang."""
FREEING_SECONDS = 60.0


def supervise(
    work: Sequence[str] | Callable[[], object],
    env: Mapping[str, str],
    monitor: Monitor,
    budget: Budget,
    log_path: Path,
    is_ready: Callable[[str], bool] | None = None,
) -> Ending:
    """Run a command or a function until its tree is gone and its memory back, or time is up."""
    started = time.monotonic()
    log = LogWatch(is_ready)
    with monitor, log_path.open("wb") as writer, log_path.open("rb") as reader:
        process = _start(work, env={"PYTHONUNBUFFERED": "1", **env}, stdout=writer, stderr=writer)
        try:
            monitor.watch(0, process.pid)
            exit_code, result = _follow(process, reader, log, budget)
            monitor.sample()
        finally:
            process.stop(GRACE_SECONDS)
    seconds = time.monotonic() - started
    wait_seconds = min(FREEING_SECONDS, budget.left_seconds)
    if wait_seconds > 0 and not monitor.wait_until_freed(wait_seconds):
        logger.warning("Device memory has not come back. Is another program using the devices?")
    ran_out = monitor.exceeded(0) or log.memory_line is not None
    return Ending(exit_code, seconds, monitor.peak_mib, monitor.timeline, ran_out, log, result)


def _start(work: Sequence[str] | Callable[[], object], **options: Any) -> Supervised:
    if not callable(work):
        return Supervised(work, stdin=subprocess.DEVNULL, **options)
    child = Interpreter(**options)
    child.send(work)
    return child


def _follow(
    process: Supervised, reader: BinaryIO, log: LogWatch, budget: Budget
) -> tuple[int | None, Any]:
    """Read the log, then return the exit code (None if it runs on) and a function's result."""
    while budget.left_seconds > 0 and not log.ready:
        exit_code = process.poll()
        chunk = reader.read(CHUNK_BYTES)
        log.feed(chunk)
        if log.memory_line is not None:
            return process.wait(max(min(TRACEBACK_SECONDS, budget.left_seconds), 0)), None
        if not chunk:
            if exit_code is not None:
                return exit_code, None
            if isinstance(process, Interpreter) and process.socket.poll():
                with suppress(EOFError):  # The exit code will tell of that.
                    return None, process.receive()
            process.wait(POLL_SECONDS)
    return None, None
