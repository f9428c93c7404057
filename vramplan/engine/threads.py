"""How many threads to compute with on a CPU that other processes use too.

Every operator waits for its slowest thread, so one that shares its core stalls them all.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_WINDOW_SECONDS = 0.5  # Chosen: fifty ticks of the kernel's counters.


class Threads:
    """Gives up a thread for each core that others keep busy, and takes it back when they end."""

    def __init__(self, device: torch.device) -> None:
        self._cores = os.sched_getaffinity(0) if psutil.LINUX and device.type == "cpu" else set()
        self._free_cores = len(self._cores)
        self._since = time.monotonic(), self._others_seconds()

    @contextmanager
    def fitted(self) -> Iterator[None]:
        """Sets torch's threads for a step. The caller's count is the most, and is put back."""
        most = torch.get_num_threads()
        # Half stay whatever happens: the scheduler's shares go by thread.
        count = max(min(most, self._measure_free_cores()), -(-most // 2)) if self._cores else most
        if count == most:
            yield
            return
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(most)

    def _measure_free_cores(self) -> int:
        (then, before_seconds), now = self._since, time.monotonic()
        if now - then >= _WINDOW_SECONDS:
            self._since = now, self._others_seconds()
            busy_cores = (self._since[1] - before_seconds) / (now - then)
            self._free_cores = len(self._cores) - round(busy_cores)
        return self._free_cores

    def _others_seconds(self) -> float:
        """The time that other processes have had on this one's cores."""
        ours = [t for core, t in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        return sum(each.user + each.nice + each.system for each in ours) - time.process_time()
