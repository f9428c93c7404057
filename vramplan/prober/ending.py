"""How a trial's process ended, and the outcome that follows from it."""

from dataclasses import dataclass, replace
from typing import Any

from vramplan.core import Hardware, Job, Label, Measurement, format_mib
from vramplan.core.plan import Timeline
from vramplan.devices.software import package_versions
from vramplan.prober.log_watch import LogWatch
from vramplan.prober.observation import Observation, finished_label


@dataclass(frozen=True)
class Ending:
    exit_code: int | None
    """None where it had to be stopped."""
    seconds: float
    peak_mib: float
    timeline: Timeline
    over_cap: bool
    log: LogWatch
    result: Any = None  # of a supervised function that got that far

    @property
    def out_of_memory(self) -> bool:
        """Whatever the exit code: a script may hide a crash behind `| tee`."""
        return self.over_cap or self.log.memory_line is not None

    @property
    def finished(self) -> bool:
        """A server counts once it is up."""
        return self.exit_code == 0 or self.log.ready

    def with_peak(self, peak_mib: float) -> "Ending":
        return replace(self, peak_mib=peak_mib)

    def completed(self, job: Job, hardware: Hardware, growth_mib: float = 0.0) -> Observation:
        """The predictor learns what was measured; the verdict is on the long run."""
        if self.peak_mib > hardware.capacity_mib:  # A GPU does not enforce --memory.
            return self.memory_failure(job, hardware)
        measurement = self._measurement(job, hardware, finished_label(self.peak_mib, hardware))
        peak_mib = self.peak_mib + growth_mib
        growth = f"The peak includes {format_mib(growth_mib)} that a long run is expected to add."
        message = growth if growth_mib >= 1 else ""
        outcome = finished_label(peak_mib, hardware)
        return Observation(outcome, self.seconds, peak_mib, message, measurement, self.timeline)

    def memory_failure(self, job: Job, hardware: Hardware, **observed: Any) -> Observation:
        message = self.log.memory_line or f"It needs more than {format_mib(hardware.capacity_mib)}."
        measurement = self._measurement(job, hardware, "memory_failure", **observed)
        return Observation("memory_failure", self.seconds, self.peak_mib, message, measurement)

    def unfinished(self) -> Observation:
        """As a timeout or an error."""
        if self.exit_code is None:
            message = self._with_tail("It was still running when the budget ended.")
            return Observation("timeout", self.seconds, self.peak_mib, message)
        if self.exit_code < 0:
            return self.error(f"Signal {-self.exit_code} ended it.")
        return self.error(f"It exited with status {self.exit_code}.")

    def error(self, cause: str) -> Observation:
        return Observation("error", self.seconds, self.peak_mib, self._with_tail(cause))

    def _with_tail(self, cause: str) -> str:
        tail = self.log.tail()
        return f"{cause}\nThe end of its log:\n{tail}" if tail else cause

    def _measurement(
        self, job: Job, hardware: Hardware, label: Label, **observed: Any
    ) -> Measurement:
        return Measurement.of(
            job,
            hardware,
            label,
            peak_mib=round(self.peak_mib, 1),
            seconds=round(self.seconds, 1),
            stack=package_versions(),
            source="probe",
            **observed,
        )
