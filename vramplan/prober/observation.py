"""What one trial showed: how its process ended, and the outcome that follows from it."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import msgspec

from vramplan.core import Hardware, Job, Label, Measurement, format_mib
from vramplan.core.plan import Outcome, Timeline
from vramplan.prober.log_watch import LogWatch
from vramplan.prober.speed import Speed
from vramplan.runner.records import finished_label, measured_here

_OF_A_TIMED_STEP = (
    *("train_batch_size", "gradient_accumulation_steps"),
    *("mean_length", "longest_length", "mean_prompt_length", "mean_response_length"),
)
LABELS: tuple[Label, ...] = get_args(Label)
"""The outcomes that say something about memory. A timeout or another error does not."""


@dataclass(frozen=True)
class Observation:
    outcome: Outcome
    seconds: float
    peak_mib: float | None = None
    """The peak of a whole run, growth included; the highest seen, if it did not finish."""
    message: str = ""
    measurement: Measurement | None = None
    """What the predictor should learn from it, if anything."""
    timeline: Timeline | None = None
    speed: Speed | None = None

    def timed(self, speed: Speed, job: Job, **learned: float) -> "Observation":
        """With the speed of `job`, which `learned` gives by the fields of a measurement."""
        if self.measurement is None or self.outcome == "memory_failure":
            return self
        held = self.measurement.job().to_dict()
        other = {n: v for n, v in job.given.items() if n in _OF_A_TIMED_STEP and v != held.get(n)}
        rounded = {name: float(f"{value:.4g}") for name, value in learned.items()}
        measurement = msgspec.structs.replace(
            self.measurement, timed_settings=other or msgspec.UNSET, **rounded
        )
        return replace(self, speed=speed, measurement=measurement)

    def summary(self) -> str:
        """A line for the log. An error's message is left out: it is shown when the probe ends."""
        peak = f", peak {format_mib(self.peak_mib)}" if self.peak_mib else ""
        message = "" if self.outcome == "error" else self.message
        rate = self.speed and self.speed.tokens_per_second
        speed = f", {rate:,.0f} tokens/s" if rate else ""
        return f"{self.outcome} after {self.seconds:.0f} s{peak}{speed}. {message}".strip()


@dataclass
class Ending:
    exit_code: int | None
    """The exit code, or None where the process had to be stopped."""
    seconds: float
    peak_mib: float
    timeline: Timeline
    out_of_memory: bool
    log: LogWatch
    result: Any = None  # of a supervised function that got that far

    def measured(
        self, job: Job, hardware: Hardware, growth_mib: float = 0.0, **observed: Any
    ) -> Observation:
        """The verdict on a run that grows by `growth_mib`. The predictor learns only what ran."""
        # A GPU does not enforce --memory.
        failed = self.out_of_memory or self.peak_mib > hardware.capacity_mib
        label: Label = "memory_failure" if failed else finished_label(self.peak_mib, hardware)
        observed |= {"peak_mib": round(self.peak_mib, 1), "seconds": round(self.seconds, 1)}
        measurement = measured_here(job, hardware, label, source="probe", **observed)
        if failed:
            why = self.log.memory_line or f"It needs more than {format_mib(hardware.capacity_mib)}."
            return Observation(label, self.seconds, self.peak_mib, why, measurement)
        peak_mib = self.peak_mib + growth_mib
        growth = f"The peak includes {format_mib(growth_mib)} that a long run is expected to add."
        message = growth if growth_mib >= 1 else ""
        outcome = finished_label(peak_mib, hardware)
        return Observation(outcome, self.seconds, peak_mib, message, measurement, self.timeline)

    def unfinished(self) -> Observation:
        if self.exit_code is None:
            return self.error("It was still running when the budget ended.", "timeout")
        if self.exit_code < 0:
            return self.error(f"Signal {-self.exit_code} ended it.")
        return self.error(f"It exited with status {self.exit_code}.")

    def error(self, cause: str, outcome: Outcome = "error") -> Observation:
        tail = self.log.tail()
        message = f"{cause}\nThe end of its log:\n{tail}" if tail else cause
        return Observation(outcome, self.seconds, self.peak_mib, message)
