"""Workers on this machine: a supervised process for each device, or group of devices."""

import functools
import gc
import os
import signal
import tempfile
from contextlib import ExitStack
from multiprocessing import connection
from typing import Any

from vramplan.core import Hardware, Job, format_mib
from vramplan.core.work import Request
from vramplan.devices import Monitor, worker_env
from vramplan.devices.interpreter import Interpreter
from vramplan.runner.pool import Death, Event, Reply

_EXIT_SECONDS = 2.0  # Past the half second that the keeper gives a dead worker's children.
_LOG_TAIL_BYTES = 500  # Chosen to hold a traceback's last line.


@functools.cache
def _replica() -> Any:
    """A worker's one `Replica`."""
    # The imports make a million objects that live for good; collecting among them is wasted.
    gc.disable()
    from vramplan.runner.replica import Replica

    gc.freeze()
    gc.enable()
    return Replica()


def _call_replica(method: str, *arguments: object) -> Any:
    return getattr(_replica(), method)(*arguments)


class _WorkerProcess(Interpreter):
    """A worker, with a log to explain its death. Its imports overlap the parent's planning."""

    def __init__(self, env: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(_replica, env=env, stdout=self._log, stderr=self._log)

    def cause_of_death(self) -> str:
        status = self.wait(_EXIT_SECONDS)
        if status is not None and status < 0:
            return f"ended by signal {-status} ({signal.strsignal(-status)})"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        last_lines = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"exit status {status}", *last_lines])

    def stop(self, grace_seconds: float = 0) -> int | None:
        with self._log:
            return super().stop(grace_seconds)


class LocalPool:
    """A `Pool` of local processes. Make it early: they take seconds to import torch."""

    def __init__(self, hardware: Hardware, devices_per_replica: int = 1) -> None:
        self._hardware = hardware
        self._processes: dict[int, _WorkerProcess] = {}
        self._groups: list[range] = []
        self._resources = ExitStack()
        self._resources.callback(self._stop_all)
        self._start_groups(devices_per_replica)
        self.device_names = [
            f"cpu:{index}" if hardware.is_cpu else name
            for index, name in enumerate(hardware.devices)
        ]

    def arrange(self, devices_per_replica: int) -> int:
        self._start_groups(devices_per_replica)
        self.memory = self._resources.enter_context(Monitor(self._hardware))
        return len(self._groups)

    def load(self, worker: int, job: Job) -> None:
        group = self._groups[worker]
        if worker not in self._processes:
            self._start(worker)
        self.memory.watch(group[0], self._processes[worker].pid)
        gpus = 0 if self._hardware.is_cpu else len(group)
        self._processes[worker].send(_call_replica, "load", job, gpus, self._hardware.memory_mib)

    def advance(self, worker: int, requests: list[Request]) -> None:
        self._processes[worker].send(_call_replica, "advance", requests)

    def wait(self, timeout_seconds: float) -> list[tuple[int, Event]]:
        sockets = {worker: process.socket for worker, process in self._processes.items()}
        ready = connection.wait(list(sockets.values()), timeout_seconds)
        return [(worker, self._receive(worker)) for worker in sockets if sockets[worker] in ready]

    def stop(self, worker: int) -> None:
        self._processes.pop(worker).stop()

    def close(self) -> None:
        self._resources.close()  # The monitor first: its last sample needs the workers alive.

    def _start_groups(self, devices_per_replica: int) -> None:
        last_start = len(self._hardware.devices) - devices_per_replica
        starts = range(0, last_start + 1, devices_per_replica)
        groups = [range(start, start + devices_per_replica) for start in starts]
        if groups != self._groups:
            self._stop_all()
            self._groups = groups
            for worker in range(len(groups)):
                self._start(worker)

    def _start(self, worker: int) -> None:
        self._processes[worker] = _WorkerProcess(worker_env(self._hardware, self._groups[worker]))

    def _stop_all(self) -> None:
        while self._processes:
            self._processes.popitem()[1].stop()

    def _receive(self, worker: int) -> Event:
        try:
            event: Event = self._processes[worker].receive()
        except EOFError:
            event = self._death(worker)
        if isinstance(event, Reply):
            for index, peak_mib in zip(self._groups[worker], event.gpu_peaks_mib, strict=False):
                self.memory.report(index, peak_mib)
        else:
            self._processes.pop(worker).stop()
        return event

    def _death(self, worker: int) -> Death:
        if self.memory.exceeded(self._groups[worker][0]):
            cap = format_mib(self._hardware.capacity_mib)
            return Death(f"it passed the memory cap of {cap}", out_of_memory=True)
        return Death(self._processes[worker].cause_of_death())
