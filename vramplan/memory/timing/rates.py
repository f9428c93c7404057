"""What a device and its links achieve, before the fit scales that."""

from functools import lru_cache
from typing import NamedTuple

from vramplan.core import Hardware, Terms
from vramplan.core.cards import Card, links_of

# Chosen shares of the makers' peak figures. The CPU's figures are achieved ones already.
_MATMUL_SHARE = 0.75
# The fastest chips are held back by their power limit.
_THROTTLED_SHARE, _THROTTLED_FROM_TFLOPS = 0.65, 350
_ATTENTION_SHARE = 0.5
_BANDWIDTH_SHARE = 0.8
_LINK_SHARE = 0.6
_HOST_LINK_SHARE = 0.5
# Without tensor cores, between a sixteenth (A100) and a half (RTX 4090) of the 16-bit peak.
_FP32_SHARE = 0.12
# FlashAttention-3's paper: its predecessor reaches 35% of an H100.
_OLDER_ATTENTION_SHARE, _HOPPER_TFLOPS = 0.35, 700


class Rates(NamedTuple):
    """Operations or bytes a second, for one device of a pool."""

    flops: float
    fp32_flops: float
    attention_flops: float
    older_attention_flops: float
    """Of FlashAttention-2, which newer cards leave further behind."""
    memory_bytes: float
    host_bytes: float
    link: str
    """The term of traffic inside a node."""
    link_bytes: float
    network_bytes: float
    gpus_per_node: int
    is_cpu: bool

    def exchange(self, sent_bytes: float, group: int, stride: int = 1) -> Terms:
        """A ring's gather or reduce-scatter of that much, among GPUs that are `stride` apart.

        A ring leaves a node once, through the adapters of all its members there.
        """
        ring_bytes = sent_bytes * (group - 1) / group
        members = max(1, self.gpus_per_node // stride)
        if group <= members or members * self.network_bytes >= self.link_bytes:
            return {self.link: ring_bytes / self.link_bytes} if ring_bytes else {}
        return {"network": ring_bytes / (members * self.network_bytes)}

    def all_to_all(self, sent_bytes: float, group: int, stride: int = 1) -> Terms:
        """Each GPU sends equal parts of that much to all of its group."""
        members = min(group, max(1, self.gpus_per_node // stride))
        terms = {
            self.link: sent_bytes * (members - 1) / group / self.link_bytes,
            "network": sent_bytes * (group - members) / group / self.network_bytes,
        }
        return {name: seconds for name, seconds in terms.items() if seconds}


def rates_of(hardware: Hardware) -> Rates:
    return _rates(hardware.card, hardware.gpus_per_node)


@lru_cache(maxsize=64)
def _rates(card: Card, gpus_per_node: int) -> Rates:
    peak, memory_bytes = card.tflops * 1e12, card.bandwidth_gb_s * 1e9
    if card.backend == "cpu":
        links = (memory_bytes, "gpu_link", memory_bytes, memory_bytes)
        return Rates(peak, peak, peak, peak, memory_bytes, *links, gpus_per_node, True)
    gb_s = links_of(card)
    older_share = _OLDER_ATTENTION_SHARE if card.tflops >= _HOPPER_TFLOPS else _ATTENTION_SHARE
    host_bytes = _HOST_LINK_SHARE * gb_s.host_gb_s * 1e9
    return Rates(
        flops=peak * (_THROTTLED_SHARE if card.tflops >= _THROTTLED_FROM_TFLOPS else _MATMUL_SHARE),
        fp32_flops=_FP32_SHARE * peak,
        attention_flops=_ATTENTION_SHARE * peak,
        older_attention_flops=older_share * peak,
        memory_bytes=_BANDWIDTH_SHARE * memory_bytes,
        host_bytes=host_bytes,
        link="gpu_link" if gb_s.gpu_gb_s else "pcie_link",
        # Without a link of their own, two GPUs talk through the host: up, and down again.
        link_bytes=_LINK_SHARE * gb_s.gpu_gb_s * 1e9 or host_bytes / 2,
        network_bytes=_LINK_SHARE * gb_s.network_gb_s * 1e9,
        gpus_per_node=gpus_per_node,
        is_cpu=False,
    )


def add(terms: Terms, more: Terms) -> None:
    for name, seconds in more.items():
        terms[name] = terms.get(name, 0.0) + seconds
