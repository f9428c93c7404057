"""What a run or a trial on this machine leaves for the predictor to learn from."""

from typing import Any

from vramplan.core import Hardware, Job, Label, Measurement, store
from vramplan.devices.software import package_versions


def finished_label(peak_mib: float, hardware: Hardware) -> Label:
    return "within_margin" if peak_mib <= hardware.limit_mib else "above_margin"


def measured_here(job: Job, hardware: Hardware, label: Label, **observed: Any) -> Measurement:
    return Measurement.of(job, hardware, label, stack=package_versions(), **observed)


def record_run(job: Job, hardware: Hardware, label: Label, **observed: Any) -> None:
    store.append(measured_here(job, hardware, label, source="run", **observed))
