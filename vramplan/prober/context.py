"""What a trial holds for: this job, on this machine and software, with this input and command."""

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec

from vramplan import devices
from vramplan.core import DoesNotFitError, Hardware, Plan

logger = logging.getLogger(__name__)

SAMPLED_BYTES = 2**20
DATA_FILES = 64


def hardware_here(plan: Plan) -> Hardware:
    """The plan's hardware as this machine has it now, since plans are often made on another."""
    planned = plan.hardware
    if planned.is_cpu:
        return planned.replace(devices=("cpu",) * planned.gpu_count)
    indices = planned.devices or [str(index) for index in range(planned.gpus_per_node)]
    local = devices.local_hardware(",".join(indices))
    return planned.replace(
        card=local.card, nodes=planned.nodes, devices=local.devices, occupied_mib=local.occupied_mib
    )


def context_digest(plan: Plan, hardware: Hardware, command: Sequence[str] = ()) -> str:
    job = plan.base_job
    inputs = [plan.data, job.settings.eval_data]
    context = {
        "job": [job.kind, job.framework, job.shape, job.to_dict(), sorted(plan.job.given)],
        "hardware": [hardware.gpu_count, hardware.nodes, hardware.capacity_mib, hardware.limit_mib],
        "environment": devices.environment(hardware),
        "inputs": [_fingerprint(Path(path)) for path in inputs if path],
        "command": [(word, _fingerprint_file(Path(word))) for word in command],
    }
    return hashlib.sha256(msgspec.json.encode(context, order="sorted")).hexdigest()[:16]


def is_confirmed_here(plan: Plan, command: Sequence[str] | None = None) -> bool:
    """Whether a trial confirmed the plan's settings as things are now. It logs what changed."""
    if plan.confirmed is None:
        return False
    hardware = hardware_here(plan)
    if plan.confirmed.context == context_digest(plan, hardware, command or ()):
        return plan.confirmed.tuned == plan.best.tuned
    then, now = plan.confirmed.environment, devices.environment(hardware)
    changes = [
        f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    ]
    logger.warning(
        "The plan's confirmation no longer holds: %s.",
        "; ".join(changes) or "its settings, memory limit, input or command changed",
    )
    return False


def check_confirmation(plan: Plan, command: Sequence[str]) -> None:
    """Before a command's real run: warn of settings that are not confirmed, or refuse them."""
    if is_confirmed_here(plan, command):
        return
    if plan.best.prediction.label == "memory_failure":
        raise DoesNotFitError(
            f"This plan is expected to run out of memory on {plan.hardware}. `vramplan check` "
            "names a change that fits, and `vramplan probe` tries it as it is."
        )
    logger.warning("These settings are not confirmed here. `vramplan probe` confirms them.")


def _fingerprint(path: Path) -> list[str]:
    files = sorted(path.glob("*"))[:DATA_FILES] if path.is_dir() else [path]
    return [_fingerprint_file(file) for file in files]


def _fingerprint_file(path: Path) -> str:
    """A digest of size, start and end: a copy has the same, and a huge file costs no time."""
    with contextlib.suppress(OSError):  # Most words of a command name no file.
        if path.is_file():
            size_bytes = path.stat().st_size
            with path.open("rb") as file:
                digest = hashlib.sha256(file.read(SAMPLED_BYTES))
                file.seek(max(size_bytes - SAMPLED_BYTES, 0))
                digest.update(file.read(SAMPLED_BYTES))
            return f"{size_bytes}:{digest.hexdigest()}"
    return ""
