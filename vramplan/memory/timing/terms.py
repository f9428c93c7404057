"""Every term of time, with what is believed of it before any run is timed.

The host queues kernels while the device works on earlier ones. So a phase takes about as long as
the slower of the two, and the terms of each add up.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vramplan.core.step import Phase


class TimeTerm(NamedTuple):
    on_host: bool
    doubt: float
    """One standard deviation of the log of its factor."""
    between_stacks: float
    """The same between two frameworks or clusters, once one of them is measured."""


def _of_device(doubt: float) -> TimeTerm:
    """The same kernels run everywhere, so what one framework teaches holds for the others."""
    return TimeTerm(False, doubt, doubt / 3)


def _of_link(doubt: float) -> TimeTerm:
    """What the device waits for."""
    return TimeTerm(False, doubt, doubt / 2)


def _of_host(doubt: float) -> TimeTerm:
    return TimeTerm(True, doubt, 0.8 * doubt)


TERMS = {
    "matmul": _of_device(0.15),
    "fp32_matmul": _of_device(0.7),
    "attention": _of_device(0.3),
    "attention_scores": _of_device(0.5),
    "elementwise": _of_device(0.3),
    "adapters": _of_device(0.5),
    "expert_routing": _of_device(0.8),
    "expert_loop": _of_device(1.0),
    "expert_launches": _of_link(0.7),
    "logits": _of_device(0.5),
    "weight_reads": _of_device(0.2),
    "dequantising": _of_device(0.7),
    "unpacking": _of_device(1.0),
    "casts": _of_device(0.7),
    "optimizer": _of_device(0.5),
    "kv_reads": _of_device(0.3),
    "kernel_latency": _of_device(0.5),
    "adapter_latency": _of_device(0.7),
    "gpu_link": _of_link(0.5),
    "pcie_link": _of_link(0.7),
    "network": _of_link(0.8),
    "streaming": _of_link(0.7),
    "layer_launches": _of_host(0.4),
    "adapter_launches": _of_host(0.7),
    "quantised_launches": _of_host(0.7),
    "shard_launches": _of_host(0.7),
    "decode_launches": _of_host(0.5),
    "decode_adapter_launches": _of_host(0.7),
    "scheduler": _of_host(0.5),
    "host_optimizer": _of_host(0.7),
    "offload": _of_host(0.8),
    "parking": _of_host(0.8),
    "wake_up": _of_host(0.7),
    "weight_transfer": _of_host(0.7),
    "host_summon": _of_host(0.8),
    "driver": _of_host(0.8),
    "first_rollout": _of_host(1.2),
    "first_pass": _of_host(1.2),
    "first_update": _of_host(1.2),
    "first_copies": _of_host(1.2),
    "first_rest": _of_host(1.5),
}
ON_HOST = frozenset(name for name, term in TERMS.items() if term.on_host)
NOMINAL = dict.fromkeys(TERMS, 1.0)

OVERLAP = 3
"""The order of the norm that joins host and device: 1 is no overlap, and infinity a perfect one."""


def overlapped(first_seconds: float, second_seconds: float) -> float:
    """Of two things that run side by side, and sometimes wait for each other."""
    return float((first_seconds**OVERLAP + second_seconds**OVERLAP) ** (1 / OVERLAP))


def phase_seconds(phase: Phase, factors: Mapping[str, float], is_cpu: bool = False) -> float:
    """With each term times its factor. A CPU is its own host, so there nothing overlaps."""
    host = device = 0.0
    for name, seconds in phase.terms.items():
        if name in ON_HOST:
            host += factors[name] * seconds
        else:
            device += factors[name] * seconds
    overlaps = host and device and not is_cpu
    return phase.repeats * (overlapped(host, device) if overlaps else host + device)


def nominal_seconds(phases: Iterable[Phase]) -> float:
    return sum(phase_seconds(phase, NOMINAL) for phase in phases)
