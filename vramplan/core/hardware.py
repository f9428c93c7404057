"""The devices that a job is planned for."""

import math
from typing import Any

import msgspec

from vramplan.core.cards import Card, find_card
from vramplan.core.errors import InputError
from vramplan.core.units import format_mib

GPU_MARGIN_MIB = 2048
SMALL_CARD_MIB = 20 * 1024
MAX_GPUS = 16384
_USUAL_GPUS_PER_NODE = 8


class Hardware:
    """`Hardware("A100-40GB", 4)`: equal devices. Capacities and margins are for one of them.

    gpu_count:        devices over all nodes; on the CPU, workers.
    nodes:            default: as few as hold them at 8 GPUs a node.
    memory_mib:       a cap on each device, where the job may not use all of it.
    margin_mib:       to keep free. Default: 2,048 MiB, 10% of a GPU under 20 GiB, 5% on the CPU.
    cpus:             cores of one node, where known.
    host_memory_mib:  RAM of one node, where known.
    devices:          torch's names for them (`cuda:0`, `cpu`), when they are this machine's.
    occupied_mib:     what other processes already hold on the fullest device.
    """

    def __init__(
        self,
        card: str | Card,
        gpu_count: int = 1,
        *,
        nodes: int | None = None,
        memory_mib: int | None = None,
        margin_mib: int | None = None,
        cpus: int | None = None,
        host_memory_mib: int | None = None,
        devices: tuple[str, ...] = (),
        occupied_mib: int = 0,
    ) -> None:
        card = card if isinstance(card, Card) else find_card(card)
        limits = (nodes, memory_mib, margin_mib, cpus, host_memory_mib)
        self._spec = HardwareSpec(card, gpu_count, *limits, tuple(devices), occupied_mib)
        if not 1 <= gpu_count <= MAX_GPUS or gpu_count != int(gpu_count):
            raise InputError(f"The GPU count must be from 1 to {MAX_GPUS:,}, not {gpu_count}.")
        self.card = card
        self.gpu_count = int(gpu_count)
        self.nodes = _fewest_nodes(self.gpu_count, bool(devices)) if nodes is None else nodes
        self.memory_mib = memory_mib
        total_mib = self.card.total_mib
        self.capacity_mib = total_mib if memory_mib is None else min(total_mib, memory_mib)
        self.margin_mib = self._usual_margin_mib() if margin_mib is None else margin_mib
        self.cpus = cpus
        self.host_memory_mib = host_memory_mib
        self.devices = tuple(devices)
        self.occupied_mib = occupied_mib
        self._validate()

    @property
    def is_cpu(self) -> bool:
        return self.card.backend == "cpu"

    @property
    def limit_mib(self) -> int:
        """The highest peak that keeps the margin."""
        return self.capacity_mib - self.margin_mib

    @property
    def gpus_per_node(self) -> int:
        return self.gpu_count // self.nodes

    def replace(self, **changes: Any) -> "Hardware":
        """A copy with other arguments; those never given keep following their defaults."""
        return Hardware(**(msgspec.structs.asdict(self._spec) | changes))

    def to_spec(self) -> "HardwareSpec":
        return self._spec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hardware) and self._spec == other._spec

    def __hash__(self) -> int:
        return hash(self._spec)

    def __repr__(self) -> str:
        return f"Hardware({self.card.name!r}, {self.gpu_count})"

    def __str__(self) -> str:
        name = "CPU worker" if self.is_cpu else self.card.name
        is_capped = self.is_cpu or self.capacity_mib < self.card.total_mib
        cap = f" with {format_mib(self.capacity_mib)}" if is_capped else ""
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{self.gpu_count} x {name}{cap}{nodes}"

    def _usual_margin_mib(self) -> int:
        if self.is_cpu:
            return round(0.05 * self.capacity_mib)
        is_small = self.capacity_mib < SMALL_CARD_MIB
        return round(0.1 * self.capacity_mib) if is_small else GPU_MARGIN_MIB

    def _validate(self) -> None:
        if self.nodes < 1 or self.gpu_count % self.nodes:
            raise InputError(
                f"{self.gpu_count} GPUs do not spread evenly over {self.nodes} nodes. "
                "--gpus counts the GPUs of all nodes together."
            )
        if self.capacity_mib <= 0:
            raise InputError("The memory cap must be above zero. Write it like --memory 2GiB.")
        if not 0 <= self.margin_mib < self.capacity_mib:
            raise InputError(
                f"A margin of {format_mib(self.margin_mib)} leaves nothing of "
                f"{format_mib(self.capacity_mib)}. Give a smaller --margin."
            )


class HardwareSpec(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The arguments of a `Hardware`, as files store them."""

    card: Card
    gpu_count: int
    nodes: int | None = None
    memory_mib: int | None = None
    margin_mib: int | None = None
    cpus: int | None = None
    host_memory_mib: int | None = None
    devices: tuple[str, ...] = ()
    occupied_mib: int = 0

    def build(self) -> Hardware:
        return Hardware(**msgspec.structs.asdict(self))


def _fewest_nodes(gpu_count: int, is_this_machine: bool) -> int:
    fewest = 1 if is_this_machine else math.ceil(gpu_count / _USUAL_GPUS_PER_NODE)
    return next(nodes for nodes in range(fewest, gpu_count + 1) if gpu_count % nodes == 0)
