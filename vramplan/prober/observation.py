"""What one trial showed, whatever kind of trial it was."""

from dataclasses import dataclass

from vramplan.core import Hardware, Label, Measurement, format_mib
from vramplan.core.plan import Outcome, Timeline

LABELS: dict[Outcome, Label] = {
    "within_margin": "within_margin",
    "above_margin": "above_margin",
    "memory_failure": "memory_failure",
}
"""The outcomes that say something about memory. A timeout or another error does not."""


@dataclass(frozen=True)
class Observation:
    outcome: Outcome
    seconds: float
    peak_mib: float | None = None
    """For the whole run, growth included. Of a trial that did not finish, the highest seen."""
    message: str = ""
    measurement: Measurement | None = None
    """What the predictor should learn from it, if anything."""
    timeline: Timeline | None = None

    def summary(self) -> str:
        """An error's message is left out: it is shown when the probe ends."""
        peak = f", peak {format_mib(self.peak_mib)}" if self.peak_mib else ""
        message = "" if self.outcome == "error" else self.message
        return f"{self.outcome} after {self.seconds:.0f} s{peak}. {message}".strip()


def finished_label(peak_mib: float, hardware: Hardware) -> Label:
    return "within_margin" if peak_mib <= hardware.limit_mib else "above_margin"
