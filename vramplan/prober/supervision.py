"""One trial's process: started, sampled, watched and ended within the budget."""

import logging
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from vramplan.devices import Monitor
from vramplan.devices.interpreter import Interpreter
from vramplan.devices.process import Supervised
from vramplan.prober.budget import Budget
from vramplan.prober.log_watch import CHUNK_BYTES, LogWatch
from vramplan.prober.observation import Ending

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.05
GRACE_SECONDS = 0.5
FREEING_SECONDS = 60.0
# A job often hangs after running out of memory. How long it must be silent for that is chosen.
IDLE_HANG_SECONDS = 4.0
"""After an exception's line, with no process computing."""
BUSY_HANG_SECONDS = 120.0
"""After that line with a core busy, as while a rank waits for the others; or after another such
line, with none."""
_IDLE_SHARE_OF_A_CORE = 0.1

Work = Sequence[str] | Callable[[], object]


class TrialProcess:
    """A command or a function, running from now until `end`, or the end of a `with` block."""

    def __init__(
        self,
        work: Work,
        env: Mapping[str, str],
        monitor: Monitor,
        budget: Budget,
        log_path: Path,
        is_ready: Callable[[str], bool] | None = None,
    ) -> None:
        self._monitor, self._budget = monitor, budget
        self._log = LogWatch(is_ready)
        self._result: Any = None
        self._hangs = False
        self._silent_since: tuple[float, float] | None = None
        self.grace_seconds = GRACE_SECONDS
        self.started = time.monotonic()
        with ExitStack() as resources:
            resources.enter_context(monitor)
            writer = resources.enter_context(log_path.open("wb"))
            self._reader = resources.enter_context(log_path.open("rb"))
            env = {"PYTHONUNBUFFERED": "1", **env}
            self.process = _start(work, env=env, stdout=writer, stderr=writer)
            resources.callback(lambda: self.process.stop(self.grace_seconds))
            monitor.watch(0, self.process.pid)
            self._resources = resources.pop_all()

    def __enter__(self) -> "TrialProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def follow(self, is_done: Callable[[], bool] = lambda: False, may_hang: bool = True) -> None:
        """Read the log until the work has ended, is up or is done, or time is up.

        Work that reports its own failures does not hang, whatever it prints.
        """
        while self._budget.left_seconds > 0 and not (self._log.ready or self._hangs or is_done()):
            has_ended = self.process.poll() is not None
            if chunk := self._reader.read(CHUNK_BYTES):
                self._log.feed(chunk)
                self._silent_since = None
                continue
            if isinstance(self.process, Interpreter) and self.process.socket.poll():
                with suppress(EOFError):  # The exit code will tell of that.
                    self._result = self.process.receive()
                    return
            if has_ended:
                return
            self._hangs = may_hang and self._log.memory_line is not None and self._has_hung()
            self.process.wait(POLL_SECONDS)

    def end(self) -> Ending:
        """Stop what is left, and wait until its memory is back."""
        exit_code, monitor = self.process.poll(), self._monitor
        monitor.sample()
        self._resources.close()
        seconds = time.monotonic() - self.started
        wait_seconds = min(FREEING_SECONDS, self._budget.left_seconds)
        if wait_seconds > 0 and not monitor.wait_until_freed(wait_seconds):
            logger.warning("Device memory has not come back. Is another program using the devices?")
        ran_out = (
            monitor.exceeded(0) or self._hangs or bool(exit_code and self._log.ended_for_memory)
        )
        return Ending(
            exit_code, seconds, monitor.peak_mib, monitor.timeline, ran_out, self._log, self._result
        )

    def _has_hung(self) -> bool:
        now = time.monotonic()
        self._silent_since = self._silent_since or (now, self.process.cpu_seconds())
        seconds = now - self._silent_since[0]
        if seconds < IDLE_HANG_SECONDS:
            return False
        busy_share = (self.process.cpu_seconds() - self._silent_since[1]) / seconds
        is_idle = busy_share < _IDLE_SHARE_OF_A_CORE
        if self._log.is_raised:
            return is_idle or seconds >= BUSY_HANG_SECONDS
        return is_idle and seconds >= BUSY_HANG_SECONDS


def supervise(
    work: Work,
    env: Mapping[str, str],
    monitor: Monitor,
    budget: Budget,
    log_path: Path,
    is_ready: Callable[[str], bool] | None = None,
) -> Ending:
    """Run a command or a function until its tree is gone and its memory back, or time is up."""
    with TrialProcess(work, env, monitor, budget, log_path, is_ready) as trial:
        trial.follow()
        return trial.end()


def _start(work: Work, **options: Any) -> Supervised:
    if not callable(work):
        return Supervised(work, stdin=subprocess.DEVNULL, **options)
    child = Interpreter(**options)
    child.send(work)
    return child
