"""What runs on the nodes of a Ray cluster. Importing it needs neither torch nor Ray."""

import os

from vramplan.core import MIB, Job, format_mib
from vramplan.core.work import Request
from vramplan.devices.resident import ResidentTree
from vramplan.devices.variables import allocator_env, cpu_env
from vramplan.runner.pool import Death, Event, Reply


class ReplicaActor:
    """A `Replica` that also tells its own memory, since the driver cannot see other machines."""

    def load(self, job: Job, gpus: int, cap_mib: int | None) -> tuple[Event, list[float]]:
        # torch reads them when it is imported.
        os.environ.update(allocator_env() if gpus else cpu_env())

        from vramplan.runner.replica import Replica

        self._replica = Replica()
        self._resident = ResidentTree(os.getpid())
        self._cap_mib = cap_mib
        return self._measured(self._replica.load(job, gpus, cap_mib))

    def advance(self, requests: list[Request]) -> tuple[Event, list[float]]:
        return self._measured(self._replica.advance(requests))

    def _measured(self, event: Event) -> tuple[Event, list[float]]:
        """The event, with each device's highest level, in MiB."""
        if not isinstance(event, Reply):
            return event, []
        if event.gpu_peaks_mib:
            return event, event.gpu_peaks_mib
        highest_mib = self._resident.sample()[1] / MIB
        if self._cap_mib is not None and highest_mib > self._cap_mib:
            cause = f"it passed the memory cap of {format_mib(self._cap_mib)}"
            event = Death(cause, out_of_memory=True)
        return event, [highest_mib]
