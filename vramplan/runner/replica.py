"""One copy of the model inside a worker. A local process and a Ray actor both run this."""

import time
from collections.abc import Callable
from typing import Any

import torch

from vramplan import engine
from vramplan.core import MIB, Job, VramplanError
from vramplan.core.work import Request, Result
from vramplan.devices.torch_counters import device_peak_mib
from vramplan.frameworks.builtin.engines import uses_vllm
from vramplan.runner.pool import Death, Event, Reply

# Long enough to hide the round trip to the dispatcher; a crash loses at most this much.
SLICE_SECONDS = 0.2  # Chosen.


class Replica:
    """An engine behind two calls. Neither raises: a failure comes back as a `Death`."""

    def load(self, job: Job, gpus: int, cap_mib: int | None) -> Event:
        return _guarded(self._load, job, gpus, cap_mib)

    def advance(self, requests: list[Request]) -> Event:
        return _guarded(self._advance, requests)

    def _load(self, job: Job, gpus: int, cap_mib: int | None) -> Reply:
        self._gpus = [f"cuda:{index}" for index in range(gpus)]  # A worker sees only its own.
        engine.require_usable(self._gpus)
        if cap_mib is not None and not uses_vllm(job):  # Its utilization is its cap.
            for gpu in self._gpus:
                _cap_allocator(gpu, cap_mib)
        self._engine = engine.load_engine(job, self._gpus or ["cpu"])
        return self._advance([])

    def _advance(self, requests: list[Request]) -> Reply:
        model_tokens, generated_tokens = self._engine.model_tokens, self._engine.generated_tokens
        for request in requests:
            self._engine.submit(request)
        results: list[Result] = []
        deadline = time.monotonic() + SLICE_SECONDS
        while not self._engine.idle and time.monotonic() < deadline:
            results += self._engine.step()
        return Reply(
            wants=self._engine.wants(),
            results=results,
            model_tokens=self._engine.model_tokens - model_tokens,
            generated_tokens=self._engine.generated_tokens - generated_tokens,
            notes=list(self._engine.notes),
            has_shrunk=self._engine.has_shrunk,
            gpu_peaks_mib=[device_peak_mib(gpu) for gpu in self._gpus],
        )


def _guarded(call: Callable[..., Reply], *arguments: Any) -> Event:
    try:
        return call(*arguments)
    except VramplanError as error:
        return Death(str(error), error=error)
    except Exception as error:
        cause = f"{type(error).__name__}: {error!s:.500}"
        return Death(cause, out_of_memory=engine.is_out_of_memory(error))


def _cap_allocator(gpu: str, cap_mib: int) -> None:
    """Make `--memory` an out-of-memory error, which the engine survives by shrinking."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(gpu)
    room_bytes = cap_mib * MIB - (total_bytes - free_bytes)
    torch.cuda.set_per_process_memory_fraction(min(max(room_bytes / total_bytes, 0.0), 1.0), gpu)
