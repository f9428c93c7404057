"""The resident memory of a process with its descendants: what a CPU worker occupies."""

import contextlib
import re
import signal
import time
from pathlib import Path

import psutil

from vramplan.devices.process import descendants, signal_all

PF_FORKNOEXEC = 0x40  # in the flags of /proc/PID/stat
SCAN_TIME_SHARE = 0.02  # listing descendants reads all of /proc, which is slow on a large host
LONGEST_SCAN_GAP_SECONDS = 0.5  # chosen, as is the share: the longest that a new child is unseen
RESIDENT_FIELDS = re.compile(rb"VmHWM:\s*(\d+) kB\s+VmRSS:\s*(\d+) kB")


def resident_and_high_water_bytes(process: psutil.Process) -> tuple[int, int]:
    if not psutil.LINUX:
        resident_bytes = process.memory_info().rss
        return resident_bytes, resident_bytes
    fields = RESIDENT_FIELDS.search(Path(f"/proc/{process.pid}/status").read_bytes())
    return (int(fields[2]) * 1024, int(fields[1]) * 1024) if fields else (0, 0)  # a zombie


def is_bare_fork(process: psutil.Process) -> bool:
    """Whether it still runs its parent's program, and so shares its parent's pages."""
    if not psutil.LINUX:
        return False
    after_name = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2]
    return bool(int(after_name.split()[6]) & PF_FORKNOEXEC)


def private_bytes(fork: psutil.Process) -> int:
    # Between vfork and exec a child has its parent's very address space, private pages and all.
    if fork.memory_info() == psutil.Process(fork.ppid()).memory_info():
        return 0
    return fork.memory_full_info().uss


class ResidentTree:
    """A process tree's memory. Each program counts in full; a fork only for its own pages."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._programs = [self._root]
        self._forks_bytes = 0
        self._high_water_bytes: dict[int, int] = {}
        self._next_scan = 0.0

    def sample(self) -> tuple[int, int]:
        """Bytes resident now, and the highest level since the last sample.

        The kernel's high-water mark gives away a spike that came and went between samples.
        """
        if time.monotonic() >= self._next_scan:
            self._scan()
        total_bytes, spike_bytes = self._forks_bytes, 0
        marks = {}
        for process in self._programs:
            with contextlib.suppress(psutil.Error, OSError):
                resident_bytes, marks[process.pid] = resident_and_high_water_bytes(process)
                total_bytes += resident_bytes
                if marks[process.pid] > self._high_water_bytes.get(process.pid, 0):
                    spike_bytes = max(spike_bytes, marks[process.pid] - resident_bytes)
        self._high_water_bytes = marks
        return total_bytes, total_bytes + spike_bytes

    def kill(self) -> None:
        signal_all([*descendants(self._root)[::-1], self._root], signal.SIGKILL)

    def _scan(self) -> None:
        started = time.thread_time()
        self._programs, self._forks_bytes = [], 0
        for process in filter(psutil.Process.is_running, (self._root, *descendants(self._root))):
            with contextlib.suppress(psutil.Error, OSError):
                if process is not self._root and is_bare_fork(process):
                    self._forks_bytes += private_bytes(process)
                else:
                    self._programs.append(process)
        gap_seconds = (time.thread_time() - started) / SCAN_TIME_SHARE
        self._next_scan = time.monotonic() + min(gap_seconds, LONGEST_SCAN_GAP_SECONDS)
