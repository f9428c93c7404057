"""NVIDIA's cards through NVML, which needs no CUDA context and so takes no memory itself."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import pynvml

from vramplan.core import MIB
from vramplan.devices.gpu import Gpu

logger = logging.getLogger(__name__)

FIRST_BF16_CAPABILITY = (8, 0)  # Ampere, as in torch.cuda.is_bf16_supported
IDLE_USE_MIB = 16  # what an idle card shows beyond its reserve


@contextlib.contextmanager
def session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def driver_version() -> str | None:
    try:
        with session():
            return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def installed_gpus() -> list[list[Gpu]] | None:
    """Each card in PCI order, as itself or as its MIG instances; None if NVML cannot tell.

    It cannot without a driver, or where memory is unified and it reports no figure.
    """
    try:
        with session():
            cards = [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value not in (*absent, pynvml.NVML_ERROR_NOT_SUPPORTED):
            logger.warning("NVML cannot read the GPUs: %s. See what nvidia-smi says.", error)
        return None
    return [
        [gpu if gpu.mig_path else dataclasses.replace(gpu, ordinal=ordinal) for gpu in card]
        for ordinal, card in enumerate(filter(None, cards))
    ]


def used_mib(gpu: Gpu) -> float | None:
    """The whole device's level, with the driver's reserve. Call inside a `session`.

    Per-process figures are not used: in a container they are missing or carry the host's pids.
    """
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(gpu.selector))
    except pynvml.NVMLError:
        return None
    return float(memory.total - memory.free) / MIB


def _card(index: int) -> list[Gpu]:
    """A card's devices; none if it is fenced off from this container or job, as for CUDA."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        if _is_partitioned(handle):
            return [_mig_instance(each, handle) for each in _mig_handles(handle)]
        return [_describe(handle, handle)]
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
            logger.warning("GPU %d is left out. NVML says: %s.", index, error)
        return []


def _is_partitioned(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError:  # a card or a driver from before MIG
        return False


def _mig_handles(parent: Any) -> Iterator[Any]:
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)


def _mig_instance(handle: Any, parent: Any) -> Gpu:
    path = (
        pynvml.nvmlDeviceGetUUID(parent),
        pynvml.nvmlDeviceGetGpuInstanceId(handle),
        pynvml.nvmlDeviceGetComputeInstanceId(handle),
    )
    return dataclasses.replace(_describe(handle, parent), mig_path="/".join(map(str, path)))


def _describe(handle: Any, parent: Any) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    reserved_bytes = _reserved_bytes(handle)
    occupied_mib = (memory.total - memory.free - (reserved_bytes or 0)) // MIB
    return Gpu(
        name=pynvml.nvmlDeviceGetName(handle),
        backend="cuda",
        selector=pynvml.nvmlDeviceGetUUID(handle),
        total_mib=memory.total // MIB,
        usable_mib=None if reserved_bytes is None else (memory.total - reserved_bytes) // MIB,
        occupied_mib=occupied_mib if occupied_mib > IDLE_USE_MIB else 0,
        has_bf16=pynvml.nvmlDeviceGetCudaComputeCapability(parent) >= FIRST_BF16_CAPABILITY,
        counter="nvml",
    )


def _reserved_bytes(handle: Any) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).reserved)
    except pynvml.NVMLError:  # drivers before 510 have only the first version of the call
        return None
