"""One trial's process: started, sampled, watched and ended within the budget."""

import logging
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from vramplan.devices import Monitor
from vramplan.devices.process import Supervised
from vramplan.prober.budget import Budget
from vramplan.prober.ending import Ending
from vramplan.prober.log_watch import CHUNK_BYTES, LogWatch

logger = logging.getLogger(__name__)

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
    """Returns once the process tree is gone and its memory is back, or the budget is spent."""
    started = time.monotonic()
    log = LogWatch(is_ready)
    with monitor, log_path.open("wb") as writer, log_path.open("rb") as reader:
        process = Supervised(
            command,
            env={"PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
        )
        try:
            monitor.watch(0, process.pid)
            exit_code = _follow(process, reader, log, budget)
            monitor.sample()
        finally:
            process.stop(GRACE_SECONDS)
    seconds = time.monotonic() - started
    wait_seconds = min(FREEING_SECONDS, budget.left_seconds)
    if wait_seconds > 0 and not monitor.wait_until_freed(wait_seconds):
        logger.warning("Device memory has not come back. Is another program using the devices?")
    return Ending(exit_code, seconds, monitor.peak_mib, monitor.timeline, monitor.exceeded(0), log)


def _follow(process: Supervised, reader: BinaryIO, log: LogWatch, budget: Budget) -> int | None:
    """The exit code, once the whole log is read; None where there is no point in waiting on."""
    while budget.left_seconds > 0 and not log.ready:
        exit_code = process.poll()
        chunk = reader.read(CHUNK_BYTES)
        log.feed(chunk)
        if log.memory_line is not None:
            return process.wait(max(min(TRACEBACK_SECONDS, budget.left_seconds), 0))
        if not chunk:
            if exit_code is not None:
                return exit_code
            process.wait(POLL_SECONDS)
    return None
