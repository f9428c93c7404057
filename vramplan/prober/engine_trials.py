"""Trials of the built-in engines: one worker, in a fresh process, on the longest real rows."""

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
            find = partial(inputs.longest_requests, job, self._data, LONGEST_ROWS)
            monitor = Monitor(self._hardware, enforce=False)
            ending = supervise(find, {}, monitor, self._budget, scratch / "log")
            self._requests = ending.result
            if self._requests is None:
                ending.peak_mib = 0
                return ending.unfinished()
        return self._stress(job, self._requests, scratch)

    def _stress(self, job: Job, requests: list[Request], scratch: Path) -> Observation:
        """Run the worst case on the first worker, which holds the same as every other."""
        count = job.settings.devices_per_replica
        names = ["cpu"] if self._hardware.is_cpu else [f"cuda:{index}" for index in range(count)]
        used = self._hardware.replace(gpu_count=count, devices=self._hardware.devices[:count])
        env = worker_env(self._hardware, range(count))
        work = partial(_hold_worst_case, job, names, requests)
        ending = supervise(work, env, Monitor(used), self._budget, scratch / "log")
        ran_out, gpu_peak_mib = ending.result or (False, 0.0)
        ending.out_of_memory |= ran_out
        ending.peak_mib = max(ending.peak_mib, gpu_peak_mib)
        if ending.out_of_memory or ending.result:
            return ending.measured(job, self._hardware)
        return ending.unfinished()


def _hold_worst_case(job: Job, devices: list[str], requests: list[Request]) -> tuple[bool, float]:
    """Whether memory ran out, and torch's own peak: all that some cards tell of their memory."""
    from vramplan import engine

    try:
        engine.load_engine(job, devices).stress(requests)
    except Exception as error:
        if not engine.is_out_of_memory(error):
            raise
        return True, 0.0
    peaks_mib = [device_peak_mib(device) for device in devices if device != "cpu"]
    return False, max(peaks_mib, default=0.0)
