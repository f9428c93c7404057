"""Cards that NVML cannot see (AMD, unified memory), through torch. Importing this is cheap."""

import contextlib
import dataclasses
import logging
import os
import subprocess
from pathlib import Path
from typing import Any, cast

from vramplan.core import MIB
from vramplan.devices.gpu import Gpu
from vramplan.devices.interpreter import Interpreter
from vramplan.devices.process import KILL_SECONDS

logger = logging.getLogger(__name__)

PCI_DEVICES = Path("/sys/bus/pci/devices")
LISTING_SECONDS = 120  # Chosen: torch may have to be imported from a cold network disk.
FIRST_BF16_MAJOR = 8  # Ampere, as in torch.cuda.is_bf16_supported.


def device_peak_mib(device: str) -> float:
    """The device's peak as the calling worker can tell it; hand it to `Monitor.report`.

    The allocator's high-water mark, plus what the device holds outside the allocator now.
    """
    import torch

    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    outside_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(device)
    return (torch.cuda.max_memory_reserved(device) + outside_bytes) / MIB


def torch_problem(device: str) -> str | None:
    """Why this process's torch cannot compute on the GPU, if so."""
    import torch

    def failure() -> str | None:
        try:
            torch.zeros(1, device=device).add_(1).item()
        except (AssertionError, RuntimeError) as error:
            return str(error).strip().partition("\n")[0].rstrip(".")
        return None

    cause = failure()
    is_expandable = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if cause and is_expandable and torch.cuda.is_available():
        # Some virtual GPUs and WSL lack the driver calls that it needs.
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")
        cause = failure()
    if cause is None:
        return None
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    built_for = f"ROCm {torch.version.hip}" if torch.version.hip else built_for
    return (
        f"torch {torch.__version__}, built for {built_for}, cannot use the GPU: {cause}. Install a "
        "torch for this card and driver, or use --devices cpu."
    )


def first_gpus_problem() -> str | None:
    """The same for the first visible GPU, asked in a child."""
    child = Interpreter(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with child:
        child.send(torch_problem, "cuda:0")
        with contextlib.suppress(EOFError):
            if child.socket.poll(LISTING_SECONDS):
                return cast(str | None, child.receive())
    return "torch ended, or gave no answer, when it was asked to use the GPU."


def sysfs_used_mib(pci_address: str) -> float | None:
    """The whole device's level, which the amdgpu driver publishes."""
    try:
        return int((PCI_DEVICES / pci_address / "mem_info_vram_used").read_text()) / MIB
    except OSError:
        return None


def listed_gpus() -> list[Gpu]:
    """torch's visible devices, asked in a child so that this process holds no GPU memory."""
    child = Interpreter(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with child:
        child.send(_describe_all)
        with contextlib.suppress(EOFError):
            if child.socket.poll(LISTING_SECONDS):
                return [_with_best_counter(gpu) for gpu in child.receive()]
        status = child.wait(KILL_SECONDS)
    cause = f"no answer in {LISTING_SECONDS} s" if status is None else f"exit status {status}"
    logger.warning("torch could not list the GPUs: %s.", cause)
    return []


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
    """The device's entry in HIP's variable, which picks among those of ROCR_VISIBLE_DEVICES."""
    variable = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    return variable.split(",")[ordinal].strip() if variable else str(ordinal)


def _describe_all() -> list[Gpu]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [_describe(ordinal) for ordinal in range(count)]
