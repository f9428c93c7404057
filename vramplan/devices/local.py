"""This machine as a `Hardware`, and back from a `Hardware` to the devices that it names."""

import logging
import re
from collections.abc import Sequence

import msgspec

from vramplan.core import MIB, Hardware, InputError, format_mib
from vramplan.core.cards import Card, matching_cards, sized_card
from vramplan.devices import host
from vramplan.devices.discovery import known_gpus, visible_gpus
from vramplan.devices.gpu import Gpu

logger = logging.getLogger(__name__)

MAX_CPU_WORKERS = 256  # Chosen, to catch a mistyped count.
CPU_WORKERS = re.compile(r"cpu(?: ?: ?([0-9]{1,6}))?")
GPU_INDEX = re.compile(r"(?:cuda:|gpu:)?([0-9]{1,6})")
# Rough figures for one core. A measured speed corrects the times that follow from them.
CORE_TFLOPS = 0.05
CORE_BANDWIDTH_GB_S = 10


def local_hardware(
    devices: str | None = None, memory_mib: int | None = None, margin_mib: int | None = None
) -> Hardware:
    """This machine. `devices` is `0,1` (visible GPUs), `cpu` or `cpu:2`; None is all, or `cpu`."""
    text = "" if devices is None else devices.strip().lower()
    if workers := CPU_WORKERS.fullmatch(text):
        return _cpu_hardware(int(workers[1] or 1), memory_mib, margin_mib)
    indices = None if devices is None else _gpu_indices(text)
    gpus = visible_gpus()
    if indices is None and not gpus:
        return _cpu_hardware(1, memory_mib, margin_mib)
    indices = indices or list(range(len(gpus)))
    chosen = _pick(gpus, indices)
    return Hardware(
        _smallest_card(chosen),
        len(chosen),
        memory_mib=memory_mib,
        margin_mib=margin_mib,
        cpus=host.cpu_count(),
        host_memory_mib=host.memory_bytes() // MIB,
        devices=tuple(f"cuda:{index}" for index in indices),
        occupied_mib=max(gpu.occupied_mib for gpu in chosen),
    )


def gpus_of(hardware: Hardware) -> list[Gpu]:
    """The GPUs here that it names; where it was planned elsewhere, the first of one node."""
    if hardware.is_cpu:
        return []
    named = _gpu_indices(",".join(hardware.devices)) if hardware.devices else None
    return _pick(known_gpus(), named or range(hardware.gpus_per_node))


def card_of(gpu: Gpu) -> Card:
    """The catalog's name and speeds where it knows the card, with the memory as read here."""
    known = [] if gpu.mig_path else matching_cards(gpu.name)
    nearest = min(known, key=lambda card: abs(card.total_mib - gpu.total_mib), default=None)
    if nearest is None or abs(nearest.total_mib / gpu.total_mib - 1) > 0.1:
        nearest = sized_card(gpu.name, gpu.total_mib)
    usual_reserve_mib = nearest.total_mib - nearest.usable_mib
    return msgspec.structs.replace(
        nearest,
        backend=gpu.backend,
        total_mib=gpu.total_mib,
        usable_mib=gpu.usable_mib or gpu.total_mib - usual_reserve_mib,
        bf16=gpu.has_bf16,
    )


def _gpu_indices(text: str) -> list[int]:
    entries = [GPU_INDEX.fullmatch(entry) for entry in text.replace(",", " ").split()]
    indices = [int(entry[1]) for entry in entries if entry]
    if not indices or len(indices) < len(entries):
        raise InputError(
            f"--devices {text!r} is not understood. Give GPU numbers such as 0,1, "
            "or cpu, or cpu:2 for two CPU workers."
        )
    if len(set(indices)) < len(indices):
        raise InputError(f"--devices {text} names a GPU twice. Name each once.")
    return indices


def _pick(gpus: Sequence[Gpu], indices: Sequence[int]) -> list[Gpu]:
    if not gpus:
        raise InputError(
            "No GPU is visible on this machine (see `vramplan devices`). Go to one that has "
            "GPUs, or plan with --devices cpu."
        )
    if max(indices) >= len(gpus):
        raise InputError(
            f"There is no GPU {max(indices)} here: the visible ones are numbered 0 to "
            f"{len(gpus) - 1} (see `vramplan devices`). Plan with --devices among those."
        )
    return [gpus[index] for index in indices]


def _smallest_card(gpus: Sequence[Gpu]) -> Card:
    card = card_of(min(gpus, key=lambda gpu: gpu.total_mib))
    if len({gpu.name for gpu in gpus}) > 1:
        logger.warning(
            "The GPUs differ, so each is planned as the smallest (%s). --devices picks others.",
            card.name,
        )
    return msgspec.structs.replace(card, bf16=all(gpu.has_bf16 for gpu in gpus))


def _cpu_hardware(workers: int, memory_mib: int | None, margin_mib: int | None) -> Hardware:
    """CPU workers as hardware. Without a cap, they share the memory that is available now."""
    if not 1 <= workers <= MAX_CPU_WORKERS:
        raise InputError(f"--devices cpu:{workers} must name 1 to {MAX_CPU_WORKERS} workers.")
    host_mib = host.memory_bytes() // MIB
    share_mib = max(host.available_memory_bytes() // MIB // workers, 1)
    if memory_mib is not None and memory_mib > share_mib:
        logger.warning(
            "--memory is %s, but only %s is available for each worker now.",
            format_mib(memory_mib),
            format_mib(share_mib),
        )
    cores = max(host.compute_threads() // workers, 1)
    card = Card(
        name="CPU",
        backend="cpu",
        total_mib=host_mib,
        usable_mib=host_mib,
        bandwidth_gb_s=cores * CORE_BANDWIDTH_GB_S,
        tflops=round(cores * CORE_TFLOPS, 2),
    )
    return Hardware(
        card,
        workers,
        memory_mib=share_mib if memory_mib is None else memory_mib,
        margin_mib=margin_mib,
        cpus=host.cpu_count(),
        host_memory_mib=host_mib,
        devices=("cpu",) * workers,
    )
