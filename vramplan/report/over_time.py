"""Memory over time: one line for each device."""

from dataclasses import dataclass

from vramplan.core import Plan
from vramplan.report.axis import Axis, memory_axis, time_axis


@dataclass(frozen=True)
class Line:
    device: str
    peak_mib: int
    path: str
    """SVG path data in a box of 100 by 100. Steps, since each value is the peak of an interval."""


@dataclass(frozen=True)
class TimeChart:
    time: Axis
    memory: Axis
    lines: list[Line]


def time_chart(plan: Plan) -> TimeChart | None:
    if plan.timeline is None or not any(plan.timeline.device_mib):
        return None
    step_seconds, all_mib = plan.timeline.step_seconds, plan.timeline.device_mib
    time = time_axis(step_seconds * max(map(len, all_mib)))
    memory = memory_axis(max(plan.hardware.capacity_mib, *map(max, filter(None, all_mib))))
    lines = []
    for index, levels_mib in enumerate(all_mib):
        steps = "".join(
            f"V{100 - memory.percent(mib):.2f}H{time.percent((step + 1) * step_seconds)}"
            for step, mib in enumerate(levels_mib)
        )
        lines.append(Line(_device_name(plan, index), max(levels_mib, default=0), f"M0 100{steps}"))
    return TimeChart(time, memory, lines)


def _device_name(plan: Plan, index: int) -> str:
    if plan.hardware.is_cpu:
        return f"worker {index}"
    devices = plan.hardware.devices
    return devices[index] if index < len(devices) else f"GPU {index}"
