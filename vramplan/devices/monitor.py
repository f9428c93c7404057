"""Sampling the memory of each device while a trial or a run goes on."""

import contextlib
import threading
import time

import psutil

from vramplan.core import MIB, Hardware
from vramplan.core.plan import Timeline
from vramplan.devices import nvml, torch_counters
from vramplan.devices.gpu import Gpu
from vramplan.devices.history import History
from vramplan.devices.local import gpus_of
from vramplan.devices.resident import ResidentTree

SAMPLE_SECONDS = 0.02  # Chosen. A GPU's spike that is shorter can be missed.
# Each sample stalls the worker's threads, and the kernel's high-water mark keeps what is missed.
CPU_SAMPLE_SECONDS = 0.1  # Chosen.
FREED_TOLERANCE_MIB = 128  # less than any CUDA context


class Monitor(History):
    """The memory of `hardware.devices`, by index, sampled in the background in a `with` block.

    A GPU is read whole, other programs included, since they take the same memory. A CPU device is
    the process tree given to `watch`, which is killed past the capacity unless `enforce` is off.
    Make the monitor before starting the work: its first reading is the idle baseline.
    """

    def __init__(self, hardware: Hardware, *, enforce: bool = True) -> None:
        self._gpus = gpus_of(hardware)
        self._is_cpu = hardware.is_cpu
        self._cap_mib = hardware.capacity_mib if enforce else float("inf")
        self._trees: dict[int, ResidentTree] = {}
        self._exceeded: set[int] = set()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, daemon=True)
        self._resources = contextlib.ExitStack()
        self.baseline_mib = self._read_gpus() or [0.0] * hardware.gpu_count
        super().__init__(self.baseline_mib)

    def __enter__(self) -> "Monitor":
        self._resources.enter_context(self._driver())
        self._started = time.monotonic()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        self.sample()
        self._resources.close()

    @property
    def peak_mib(self) -> float:
        """The highest level of any one device."""
        return max(self.peaks_mib)

    @property
    def timeline(self) -> Timeline:
        with self._lock:
            return super().timeline

    @property
    def sees_devices(self) -> bool:
        """Whether sampling shows the memory; if not, only a worker's own `report` can."""
        return all(gpu.counter != "torch" for gpu in self._gpus)

    def watch(self, index: int, pid: int) -> None:
        """Name the process tree that is this device's worker, again after each restart."""
        with self._lock, contextlib.suppress(psutil.NoSuchProcess):
            self._exceeded.discard(index)
            if self._is_cpu:
                self._trees[index] = ResidentTree(pid)

    def report(self, index: int, peak_mib: float) -> None:
        """Take a worker's own reading, which may hold a spike that sampling missed."""
        with self._lock:
            self.peaks_mib[index] = max(self.peaks_mib[index], peak_mib)
            if not self.sees_devices:
                self.current_mib[index] = peak_mib

    def exceeded(self, index: int) -> bool:
        """Whether the tree now watched at this index was killed for passing the cap."""
        return index in self._exceeded

    def sample(self) -> None:
        """Read every device now: worth doing just before a worker is told to exit."""
        with self._lock:
            read = self._sample_tree if self._is_cpu else self._sample_gpu
            self.add([read(index) for index in range(len(self.current_mib))])

    def wait_until_freed(self, timeout_seconds: float) -> bool:
        """Wait for every device to be back at its baseline; a driver frees some time after exit."""
        deadline = time.monotonic() + timeout_seconds
        with self._driver():
            while not self._is_freed():
                if time.monotonic() >= deadline:
                    return False
                time.sleep(SAMPLE_SECONDS)
        return True

    def _is_freed(self) -> bool:
        with self._lock:
            if self._is_cpu:
                return not any(tree.sample()[0] for tree in self._trees.values())
            levels = zip(self._read_gpus(), self.baseline_mib, strict=True)
            return all(now_mib <= idle_mib + FREED_TOLERANCE_MIB for now_mib, idle_mib in levels)

    def _sample_until_stopped(self) -> None:
        while not self._stopping.wait(CPU_SAMPLE_SECONDS if self._is_cpu else SAMPLE_SECONDS):
            self.sample()

    def _sample_tree(self, index: int) -> float:
        if index not in self._trees:
            return 0.0
        now_bytes, highest_bytes = self._trees[index].sample()
        self.current_mib[index] = now_bytes / MIB
        if highest_bytes / MIB > self._cap_mib:
            self._exceeded.add(index)
            self._trees[index].kill()
        return highest_bytes / MIB

    def _sample_gpu(self, index: int) -> float:
        if (level_mib := _used_mib(self._gpus[index])) is not None:
            self.current_mib[index] = level_mib
        return self.current_mib[index]

    def _read_gpus(self) -> list[float]:
        with self._driver():
            return [_used_mib(gpu) or 0.0 for gpu in self._gpus]

    def _driver(self) -> contextlib.AbstractContextManager[None]:
        needs_nvml = any(gpu.counter == "nvml" for gpu in self._gpus)
        return nvml.session() if needs_nvml else contextlib.nullcontext()


def _used_mib(gpu: Gpu) -> float | None:
    if gpu.counter == "nvml":
        return nvml.used_mib(gpu)
    return torch_counters.sysfs_used_mib(gpu.pci_address) if gpu.counter == "sysfs" else None
