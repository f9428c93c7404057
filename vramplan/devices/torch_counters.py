"""Cards that NVML cannot see (AMD, unified memory), through torch. Importing this is cheap."""

import dataclasses
import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from vramplan.core.units import MIB
from vramplan.devices.gpu import Gpu

logger = logging.getLogger(__name__)

PCI_DEVICES = Path("/sys/bus/pci/devices")
LISTING_SECONDS = 120
FIRST_BF16_MAJOR = 8


def device_peak_mib(device: str) -> float:
    """The device's peak as the calling worker can tell it; hand it to `Monitor.report`.

    The allocator's high-water mark, plus what the device holds outside the allocator now.
    """
    import torch

    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(device)
    return (torch.cuda.max_memory_reserved(device) + outside_bytes) / MIB


def sysfs_used_mib(pci_address: str) -> float | None:
    """The whole device's level, which the amdgpu driver publishes."""
    try:
        return int((PCI_DEVICES / pci_address / "mem_info_vram_used").read_text()) / MIB
    except OSError:
        return None


def listed_gpus() -> list[Gpu]:
    """torch's visible devices, asked in a child so that this process holds no GPU memory."""
    command = [sys.executable, "-m", __name__]
    try:
        listing = subprocess.run(
            command, capture_output=True, text=True, timeout=LISTING_SECONDS, check=True
        )
    except subprocess.SubprocessError as error:
        logger.warning("torch could not list the GPUs: %s", error)
        return []
    return [_with_best_counter(Gpu(**gpu)) for gpu in json.loads(listing.stdout.splitlines()[-1])]


def _with_best_counter(gpu: Gpu) -> Gpu:
    used_mib = sysfs_used_mib(gpu.pci_address)
    if used_mib is None:
        return gpu
    return dataclasses.replace(gpu, counter="sysfs", occupied_mib=int(used_mib))


def _describe(ordinal: int) -> Gpu:
    import torch

    card: Any = torch.cuda.get_device_properties(ordinal)  # its stub lacks the PCI fields
    is_rocm = torch.version.hip is not None
    return Gpu(
        name=card.name,
        backend="rocm" if is_rocm else "cuda",
        selector=_hip_selector(ordinal) if is_rocm else f"GPU-{card.uuid}",
        total_mib=card.total_memory // MIB,
        usable_mib=card.total_memory // MIB,
        occupied_mib=0,
        has_bf16=is_rocm or card.major >= FIRST_BF16_MAJOR,
        counter="torch",
        pci_address=f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0",
    )


def _hip_selector(ordinal: int) -> str:
    """HIP's variable picks among what ROCR_VISIBLE_DEVICES lets through, which stays as it is."""
    variable = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    return variable.split(",")[ordinal].strip() if variable else str(ordinal)


def _print_listing() -> None:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [dataclasses.asdict(_describe(ordinal)) for ordinal in range(count)]
    sys.stdout.write(f"\n{json.dumps(gpus)}\n")


if __name__ == "__main__":
    _print_listing()
