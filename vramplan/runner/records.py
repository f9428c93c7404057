"""What a finished run leaves behind besides its output: measurements, and a record in the plan."""

from vramplan.core import Hardware, Label, store
from vramplan.core.measurement import Measurement, now
from vramplan.core.plan import Plan, RunRecord
from vramplan.devices.software import package_versions
from vramplan.runner.dispatch import Tally
from vramplan.runner.pool import Memory


def record_run(
    plan: Plan,
    hardware: Hardware,
    tally: Tally,
    memory: Memory,
    seconds: float,
    *,
    rows: int,
    failed: int,
) -> None:
    peak_mib = round(max(memory.peaks_mib), 1)
    plan.last_run = RunRecord(
        peak_mib=peak_mib, seconds=seconds, created=now(), rows=rows, failed=failed
    )
    plan.timeline = memory.timeline
    observed = {"stack": package_versions(), "source": "run"}
    for job in tally.out_of_memory:
        store.append(Measurement.of(job, hardware, "memory_failure", **observed))
    # After a shrink the peak is that of the settings that failed, not of those that finished.
    if tally.model_tokens and not tally.out_of_memory:
        label: Label = "within_margin" if peak_mib <= hardware.limit_mib else "above_margin"
        store.append(
            Measurement.of(
                tally.job, hardware, label, peak_mib=peak_mib, seconds=seconds, **observed
            )
        )
