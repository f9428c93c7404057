"""Start a command in a process tree of its own, and end exactly that tree."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

KEEPER = Path(__file__).with_name("keeper.py")
GRACE_SECONDS = 1.0  # These three are chosen, so that stopping overruns a probe's budget by little.
KILL_SECONDS = 1.0
POLL_SECONDS = 0.02


def descendants(root: psutil.Process) -> list[psutil.Process]:
    try:
        return root.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def signal_all(processes: Sequence[psutil.Process], number: int) -> None:
    """Signal each process. psutil checks its start time, so a reused pid is left alone."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.send_signal(number)


class Supervised:
    """A running command. Nothing that it starts outlives it, `stop` or this process.

    `env` is added to this process's environment; other keywords (`stdout`, `pass_fds`, `cwd`...)
    go to `subprocess.Popen`. The tree has its own session, so Ctrl-C reaches it only through
    `send_signal`. `pid` is the root of the tree, which is what `Monitor.watch` wants. A command
    that cannot be started exits with status 127 and the reason on its stderr.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        **popen_options: Any,
    ) -> None:
        self._keeper = subprocess.Popen(
            [sys.executable, KEEPER, str(os.getpid()), *command],
            env={**os.environ, **(env or {})},
            start_new_session=True,
            **popen_options,
        )
        self.pid = self._keeper.pid
        self._root = psutil.Process(self.pid)
        self.stdin = self._keeper.stdin
        self.stdout = self._keeper.stdout
        self.stderr = self._keeper.stderr

    def __enter__(self) -> "Supervised":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def poll(self) -> int | None:
        """The command's exit code (-N after signal N) once its whole tree has ended."""
        return self.wait(0)

    def wait(self, timeout_seconds: float | None = None) -> int | None:
        """As `poll`, after waiting; None if the tree is still running by then."""
        if self._keeper.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if self._keeper.wait(timeout_seconds) == -signal.SIGKILL:
                    self._signal_group(signal.SIGKILL)  # the keeper may not have tidied up
        return self._keeper.returncode

    def pids(self) -> list[int]:
        return [process.pid for process in descendants(self._root)]

    def cpu_seconds(self) -> float:
        """What the processes that are alive now have computed for."""
        seconds = 0.0
        for process in descendants(self._root):
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:2])
        return seconds

    def send_signal(self, number: int) -> None:
        """Signal the command's process group, as a terminal or a scheduler would."""
        if self.poll() is None:
            self._signal_group(number)

    def stop(self, grace_seconds: float = GRACE_SECONDS) -> int | None:
        """SIGTERM to the tree, then SIGKILL; returns within the grace and one more second.

        The result is the exit code, or None if the kernel has not let go of a killed process.
        """
        if self.poll() is None and grace_seconds > 0:
            signal_all(descendants(self._root), signal.SIGTERM)
            self.wait(grace_seconds)
        deadline = time.monotonic() + KILL_SECONDS
        while self.poll() is None and time.monotonic() < deadline:
            signal_all(descendants(self._root), signal.SIGKILL)
            self.wait(POLL_SECONDS)
        self.send_signal(signal.SIGKILL)
        return self.wait(POLL_SECONDS)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
