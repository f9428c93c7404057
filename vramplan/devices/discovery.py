"""Which GPUs this process may use."""

import functools
import os
from pathlib import Path

from vramplan.devices import nvml, torch_counters
from vramplan.devices.gpu import Gpu
from vramplan.devices.visibility import select_visible

# AMD, NVIDIA, WSL and Jetson. Without one of these there is no need to start torch and ask.
DRIVER_NODES = tuple(map(Path, ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")))
ORDER_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
)


def visible_gpus() -> list[Gpu]:
    """The visible devices; item i is `cuda:i` in a Hardware's `devices`."""
    cards = nvml.installed_gpus()
    if not cards:
        return _torch_gpus() if any(node.exists() for node in DRIVER_NODES) else []
    if _cuda_may_reorder(cards):
        by_uuid = {gpu.selector: gpu for card in cards for gpu in card}
        if ordered := [by_uuid[gpu.selector] for gpu in _torch_gpus() if gpu.selector in by_uuid]:
            return ordered
    return select_visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))


def has_gpu() -> bool:
    return bool(visible_gpus())


def _cuda_may_reorder(cards: list[list[Gpu]]) -> bool:
    """CUDA numbers the fastest card first and NVML goes by PCI slot; equal cards agree."""
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        len({card[0].name for card in cards}) > 1
        and not any(card[0].mig_path for card in cards)
        and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        and (variable is None or variable.strip()[:1].isdigit())
    )


def _torch_gpus() -> list[Gpu]:
    return list(_cached_torch_gpus(tuple(map(os.environ.get, ORDER_VARIABLES))))


@functools.cache
def _cached_torch_gpus(_variables: tuple[str | None, ...]) -> list[Gpu]:
    """Asking takes seconds, and the answer changes only with those variables."""
    return torch_counters.listed_gpus()
