"""Sharding and quantisation against the real libraries, on CPU ranks.

TRL's trainers take the arguments that vramplan writes, and run two steps under FSDP1, FSDP2,
DeepSpeed or bitsandbytes while torch's profiler records every allocation. The formulas have no
fitted coefficient, but their terms were found on the cases of DEVELOPMENT_SEEDS, so the score comes
from another seed.
"""

import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

from benchmarks.harness import Options, Result
from benchmarks.oracle.cases import GROUPS, SCORED_SEED, draw_cases, ranks_of
from benchmarks.oracle.ranks import measured_peak_bytes
from benchmarks.trainers import Case, predicted_peak_bytes, save_model
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.units import MIB
from vramplan.devices import local_hardware
from vramplan.frameworks.trl import export
from vramplan.memory import zero

CASES_IN_A_GROUP = 10
# DeepSpeed's buffers are sized for billions of weights, and would hide all else in a small model.
# Both sides divide their own defaults by this.
ZERO_SCALE = 500
_ZERO_SIZES = (
    "reduce_bucket_size",
    "allgather_bucket_size",
    "sub_group_size",
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
)


def compare(case: Case, folder: Path) -> tuple[float, float]:
    """The predicted and the measured peak, in bytes."""
    job, hardware = prepared(case, folder)
    return predicted(job, hardware), measured_peak_bytes(job, hardware, flags(job, hardware))


def prepared(case: Case, folder: Path) -> tuple[Job, Hardware]:
    save_model(case, folder)
    hardware = local_hardware("cpu").replace(gpu_count=ranks_of(case))
    return Job(case.kind, folder, "trl", **case.settings), hardware


def predicted(job: Job, hardware: Hardware) -> float:
    sizes = zero.Sizes(*(size // ZERO_SCALE for size in zero.DEFAULT_SIZES))
    with mock.patch.object(zero, "DEFAULT_SIZES", sizes):
        return predicted_peak_bytes(job, hardware)


def flags(job: Job, hardware: Hardware) -> list[str]:
    config = export.config(job, hardware)
    config["use_cpu"] = hardware.gpu_count == 1
    if job.settings.strategy == "fsdp":
        # It needs an accelerator, and every rank loads the same file anyway.
        config["fsdp_config"]["sync_module_states"] = False
        # torch's default, and that of TRL's config. The formula assumes it.
        config["fsdp_config"]["backward_prefetch"] = "BACKWARD_PRE"
    if job.settings.quantization == "nf4" and hardware.gpu_count > 1:
        # Packed into bytes, as they are by default, 4-bit weights cannot be sharded.
        config.setdefault("bnb_4bit_quant_storage", job.settings.dtype)
    if "deepspeed" in config:
        config["deepspeed"]["zero_optimization"] |= _scaled_zero_sizes()
    return export.arguments(config)


def _scaled_zero_sizes() -> dict[str, Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    fields = DeepSpeedZeroConfig.model_fields
    return {fields[name].alias or name: fields[name].default // ZERO_SCALE for name in _ZERO_SIZES}


def measure(options: Options) -> Iterator[Result]:
    for group, package in GROUPS.items():
        if package and not find_spec(package):
            print(f"Left out: {group} needs {package}, of the `oracle` extra.", file=sys.stderr)
            continue
        cases = draw_cases(group, SCORED_SEED, 1 if options.quick else CASES_IN_A_GROUP)
        errors = [_error_percent(case, options.scratch) for case in cases]
        yield Result(f"oracle-{group}-mean", (mean(errors),), "% error", higher_is_better=False)
        yield Result(f"oracle-{group}-worst", (max(errors),), "% error", 5, higher_is_better=False)


def _error_percent(case: Case, scratch: Path) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        predicted_bytes, measured_bytes = compare(case, Path(folder))
    error = predicted_bytes / measured_bytes - 1
    print(
        f"{case.kind:4} {case.regime:10} {measured_bytes / MIB:7.1f} MiB {error:+7.1%}  "
        f"{case.settings}",
        file=sys.stderr,
    )
    return 100 * abs(error)
