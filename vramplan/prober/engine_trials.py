"""Trials of the built-in engines: one worker, in a fresh process, on real rows."""

import time
from functools import partial
from pathlib import Path

from vramplan import inputs
from vramplan.core import DoesNotFitError, Hardware, InputError, Job, Plan
from vramplan.core.work import Request
from vramplan.devices import Monitor, worker_env
from vramplan.devices.torch_counters import device_peak_mib
from vramplan.prober.budget import Budget
from vramplan.prober.engine_timing import RowSpeed, time_rows
from vramplan.prober.observation import Observation
from vramplan.prober.speed import Speed, timing_seconds
from vramplan.prober.supervision import supervise

LONGEST_ROWS = 8
REPORT_SECONDS = 1.0
"""Timing ends this long before the budget, so that the peak is not lost with it."""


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
        self._requests: tuple[list[Request], list[Request]] | None = None

    def __call__(self, job: Job, scratch: Path) -> Observation:
        if self._requests is None:
            # In a process too: reading a huge file or waiting for the hub must end with the budget.
            find = partial(inputs.trial_requests, job, self._data, LONGEST_ROWS)
            monitor = Monitor(self._hardware, enforce=False)
            ending = supervise(find, {}, monitor, self._budget, scratch / "log")
            self._requests = ending.result
            if self._requests is None:
                ending.peak_mib = 0
                return ending.unfinished()
        longest, sample = self._requests
        return self._try(job, longest, sample, scratch)

    def _try(
        self, job: Job, longest: list[Request], sample: list[Request], scratch: Path
    ) -> Observation:
        """Run on the first worker, which holds the same as every other."""
        hardware, count = self._hardware, job.settings.devices_per_replica
        names = ["cpu"] if hardware.is_cpu else [f"cuda:{index}" for index in range(count)]
        used = hardware.replace(gpu_count=count, devices=hardware.devices[:count])
        started = time.monotonic()
        deadline = started + self._budget.left_seconds - REPORT_SECONDS
        work = partial(_hold_and_time, job, names, longest, sample, started, deadline)
        env = worker_env(hardware, range(count))
        ending = supervise(work, env, Monitor(used), self._budget, scratch / "log")
        ran_out, gpu_peak_mib, timed = ending.result or (False, 0.0, None)
        ending.out_of_memory |= ran_out
        ending.peak_mib = max(ending.peak_mib, gpu_peak_mib)
        if not (ending.out_of_memory or ending.result):
            return ending.unfinished()
        observation = ending.measured(job, hardware)
        if timed is None:
            return observation
        workers = max(1, hardware.gpus_per_node // count) * hardware.nodes
        run_seconds = (job.settings.input_rows or len(sample)) * timed.row_seconds / workers
        speed = Speed(workers * timed.tokens_per_second, run_seconds, timed.error)
        return observation.timed(speed, job, tokens_per_second=timed.tokens_per_second)


def _hold_and_time(
    job: Job,
    devices: list[str],
    longest: list[Request],
    sample: list[Request],
    started: float,
    deadline: float,
) -> tuple[bool, float, RowSpeed | None]:
    """Whether memory ran out; torch's own peak, which is all that some cards tell; the speed."""
    from vramplan import engine

    try:
        loaded = engine.load_engine(job, devices)
        loaded.stress(longest)
        seconds = timing_seconds(time.monotonic() - started)
        timed = time_rows(loaded, job, sample, seconds, deadline)
    except Exception as error:
        if not (engine.is_out_of_memory(error) or isinstance(error, DoesNotFitError)):
            raise
        return True, 0.0, None
    peaks_mib = [device_peak_mib(device) for device in devices if device != "cpu"]
    return loaded.has_shrunk, max(peaks_mib, default=0.0), timed
