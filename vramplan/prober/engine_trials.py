"""Trials of the built-in engines: one worker, in a fresh process, on the longest real rows."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vramplan import inputs
from vramplan.core import Hardware, InputError, Job, Plan
from vramplan.core.work import Request
from vramplan.devices import Monitor, worker_env
from vramplan.devices.torch_counters import device_peak_mib
from vramplan.prober.budget import Budget
from vramplan.prober.observation import Observation
from vramplan.prober.supervision import supervise

LONGEST_ROWS = 8


class EngineTrials:
    def __init__(self, plan: Plan, hardware: Hardware, budget: Budget) -> None:
        if plan.data is None:
            raise InputError(
                "The plan has no input, and a trial runs on its longest rows. Plan again with "
                "`vramplan suggest ... --data FILE`."
            )
        self._data = plan.data
        self._hardware = hardware
        self._budget = budget
        self._requests: list[Request] | None = None

    def __call__(self, job: Job, scratch: Path) -> Observation:
        if self._requests is None:
            # In a process too: reading a huge file or waiting for the hub must end with the budget.
            find = partial(_longest_requests, job, self._data)
            monitor = Monitor(self._hardware, enforce=False)
            ending = supervise(find, {}, monitor, self._budget, scratch / "log")
            self._requests = ending.result
            if self._requests is None:
                return ending.with_peak(0).unfinished()
        return self._stress(job, self._requests, scratch)

    def _stress(self, job: Job, requests: list[Request], scratch: Path) -> Observation:
        """Every worker holds the same, so the first stands for all."""
        count = job.settings.devices_per_replica
        names = ["cpu"] if self._hardware.is_cpu else [f"cuda:{index}" for index in range(count)]
        used = self._hardware.replace(gpu_count=count, devices=self._hardware.devices[:count])
        env = worker_env(self._hardware, range(count))
        work = partial(_hold_worst_case, job, names, requests)
        ending = supervise(work, env, Monitor(used), self._budget, scratch / "log")
        held: _Held | None = ending.result
        if ending.out_of_memory or (held and held.out_of_memory):
            return ending.memory_failure(job, self._hardware)
        if held is None:
            return ending.unfinished()
        peak_mib = max(ending.peak_mib, held.gpu_peak_mib)
        return ending.with_peak(peak_mib).completed(job, self._hardware)


@dataclass(frozen=True)
class _Held:
    out_of_memory: bool = False
    gpu_peak_mib: float = 0.0
    """By torch's counters: the only reading of a card that cannot be sampled from outside."""


def _longest_requests(job: Job, data: Path) -> list[Request]:
    paths = [data, Path(job.settings.eval_data)] if job.settings.eval_data else [data]
    return [each for path in paths for each in inputs.longest_requests(job, path, LONGEST_ROWS)]


def _hold_worst_case(job: Job, devices: list[str], requests: list[Request]) -> _Held:
    from vramplan import engine

    try:
        engine.load_engine(job, devices).stress(requests)
    except Exception as error:
        if not engine.is_out_of_memory(error):
            raise
        return _Held(out_of_memory=True)
    peaks_mib = [device_peak_mib(device) for device in devices if device != "cpu"]
    return _Held(gpu_peak_mib=max(peaks_mib, default=0.0))
