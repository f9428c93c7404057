"""Which GPUs this process may use."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from vramplan.devices import nvml, torch_counters
from vramplan.devices.gpu import Gpu

# AMD, NVIDIA, WSL and Jetson. Without one of these there is no need to start torch and ask.
DRIVER_NODES = tuple(map(Path, ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")))
ORDER_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
)
LEADING_NUMBER = re.compile(r"\+?([0-9]{1,9})(?![0-9])")  # CUDA reads "1gpu" as 1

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


def select_visible(cards: Sequence[Sequence[Gpu]], variable: str | None) -> list[Gpu]:
    """The devices that CUDA_VISIBLE_DEVICES names, as CUDA reads it. NVML itself ignores it.

    An entry that names nothing (a negative index, an ambiguous prefix) ends the list, and a
    repeated one voids it. A partitioned card stands for all of its MIG instances.
    """
    if variable is None:
        return [gpu for card in cards for gpu in card]
    visible: list[Gpu] = []
    for entry in variable.split(","):
        named = _named_by(entry.strip(), cards)
        if not named:
            break
        if any(gpu in visible for gpu in named):
            return []
        visible += named
    return visible


def _named_by(entry: str, cards: Sequence[Sequence[Gpu]]) -> Sequence[Gpu]:
    if number := LEADING_NUMBER.match(entry):
        return cards[int(number[1])] if int(number[1]) < len(cards) else []
    matches: list[Sequence[Gpu]] = []
    if entry.startswith("GPU-"):
        matches = [
            card for card in cards if (card[0].mig_path or card[0].selector).startswith(entry)
        ]
    elif entry.startswith("MIG-"):
        matches = [
            [gpu]
            for card in cards
            for gpu in card
            if gpu.selector.startswith(entry) or (gpu.mig_path and entry == f"MIG-{gpu.mig_path}")
        ]
    return matches[0] if len(matches) == 1 else []
