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


_last_seen: dict[tuple[str | None, ...], list[Gpu]] = {}


def visible_gpus() -> list[Gpu]:
    """The visible devices, read now; item i is `cuda:i` in a Hardware's `devices`."""
    _last_seen[_variables()] = _discover()
    return known_gpus()


def known_gpus() -> list[Gpu]:
    """The visible devices as last read: starting NVML can take seconds on an idle node."""
    return list(_last_seen[_variables()]) if _variables() in _last_seen else visible_gpus()


def has_gpu() -> bool:
    return bool(known_gpus())


def _variables() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, ORDER_VARIABLES))


def _discover() -> list[Gpu]:
    cards = nvml.installed_gpus()
    if not cards:
        return _torch_gpus(_variables()) if any(node.exists() for node in DRIVER_NODES) else []
    if _cuda_may_reorder(cards):
        by_uuid = {gpu.selector: gpu for card in cards for gpu in card}
        in_order = (gpu.selector for gpu in _torch_gpus(_variables()))
        if ordered := [by_uuid[uuid] for uuid in in_order if uuid in by_uuid]:
            return ordered
    return select_visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _cuda_may_reorder(cards: list[list[Gpu]]) -> bool:
    """Whether CUDA's order (fastest first) may differ from NVML's (by PCI slot)."""
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        len({card[0].name for card in cards}) > 1
        and not any(card[0].mig_path for card in cards)
        and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        and (variable is None or variable.strip()[:1].isdigit())
    )


@functools.cache
def _torch_gpus(_under_variables: tuple[str | None, ...]) -> list[Gpu]:
    """torch's devices, cached: asking takes seconds, and only those variables change them."""
    return torch_counters.listed_gpus()
