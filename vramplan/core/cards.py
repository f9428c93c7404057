"""The catalog of cards, matched kindly."""

import re
from functools import cache
from typing import Annotated, Literal

import msgspec

from vramplan.core.errors import InputError, did_you_mean
from vramplan.core.paths import DATA_DIR
from vramplan.core.units import parse_size_mib

# The driver keeps 0.4-0.9 GiB of the catalog's cards for itself; this is their usual share.
_DRIVER_RESERVE_MIB = 530
_USUAL_GB_S, _USUAL_TFLOPS = 1000, 150
_BRAND_WORDS = re.compile(
    r"nvidia|amd|tesla|geforce|instinct|sxm\d?|hbm\d?e?|nvl\d\d|\bac\b"
    r"|blackwell|generation|(server|workstation)( edition)?|max q"
)
# Drivers name the larger H20 after its memory's type, and a GH200 after its host's memory.
_DRIVER_NAMES = {r"h20 ?3e\b": "h20 141gb", r"gh200 (480|120) ?gb?\b": "gh200"}
_CAPACITY = re.compile(r"(?<![a-z0-9])(\d{2,3}) ?(?:gi?b|g)?(?![a-z0-9])|(?<=00)(\d\d)gi?b?")

Positive = Annotated[int, msgspec.Meta(gt=0)]


class Card(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One device. Where its speed is unknown, a middling GPU's stands in."""

    name: str
    backend: Literal["cuda", "rocm", "cpu"] = "cuda"
    total_mib: Positive
    """As NVML reports it, the driver's reserve included."""
    usable_mib: Positive
    """As CUDA reports it: the base of vLLM's memory utilization."""
    bandwidth_gb_s: Annotated[float, msgspec.Meta(gt=0)] = _USUAL_GB_S
    tflops: Annotated[float, msgspec.Meta(gt=0)] = _USUAL_TFLOPS
    """Dense bf16, or fp16 where the card lacks it."""
    bf16: bool = True

    @property
    def has_known_speed(self) -> bool:
        return (self.bandwidth_gb_s, self.tflops) != (_USUAL_GB_S, _USUAL_TFLOPS)


class Links(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One card's, each way. By default PCIe 4.0 alone, in a node of eight with 100 Gb/s."""

    cards: tuple[str, ...] = ()
    host_gb_s: float = 32
    gpu_gb_s: float = 0
    """NVLink or Infinity Fabric."""
    network_gb_s: float = 1.5
    """Its share of a node's, in the clusters that it is usually built into."""


@cache
def links_of(card: Card) -> Links:
    """They are kept apart from the card, which plans and measurements store."""
    known = msgspec.json.decode((DATA_DIR / "links.json").read_bytes(), type=list[Links])
    return next((links for links in known if card.name in links.cards), Links())


@cache
def catalog() -> dict[str, Card]:
    cards = msgspec.json.decode((DATA_DIR / "cards.json").read_bytes(), type=list[Card])
    return {card.name: card for card in cards}


@cache
def find_card(text: str) -> Card:
    """A catalog name in any usual spelling (`a100 40g`, `NVIDIA H100 80GB HBM3`), or a size."""
    if re.fullmatch(r"[\d.,]+\s*[mgt](i?b)?", text.strip().lower()):
        return sized_card(text.strip(), parse_size_mib(text))
    matches = matching_cards(text)
    if len(matches) == 1:
        return matches[0]
    for card in matches:
        if _split_name(card.name) == _split_name(text):
            return card
    if matches:
        raise InputError(f"Which {text}? Say {' or '.join(card.name for card in matches)}.")
    raise InputError(
        f"Unknown card {text!r}.{did_you_mean(text, catalog())} Give its memory, such as 24GiB, "
        f"or one of: {', '.join(catalog())}."
    )


def matching_cards(text: str) -> list[Card]:
    family, capacity_gb, is_pcie = _split_name(text)
    matches = []
    for card in catalog().values():
        own_family, own_capacity_gb, _ = _split_name(card.name)
        # Makers round differently: the H200's 143,771 MiB are sold as 141 GB.
        same_size = abs(capacity_gb * 1024 / card.total_mib - 1) < 0.1
        if family == own_family and (capacity_gb in (0, own_capacity_gb) or same_size):
            matches.append(card)
    same_form = [card for card in matches if _split_name(card.name)[2] == is_pcie]
    return same_form if len(same_form) == 1 and (capacity_gb or family != "a100") else matches


def sized_card(name: str, total_mib: int) -> Card:
    """A CUDA card of which only the memory is known."""
    if total_mib < 2 * _DRIVER_RESERVE_MIB:
        raise InputError(f"{name} is too small for a GPU. Give its whole memory, such as 24GiB.")
    return Card(name=name, total_mib=total_mib, usable_mib=total_mib - _DRIVER_RESERVE_MIB)


def _split_name(text: str) -> tuple[str, int, bool]:
    """The chip, the capacity in GB (0 where the name has none), and whether it says PCIe."""
    words = re.sub(r"[-_]", " ", text.lower())
    for pattern, meaning in _DRIVER_NAMES.items():
        words = re.sub(pattern, meaning, words)
    words = _BRAND_WORDS.sub(" ", words)
    words = re.sub(r"\b([a-z]{1,2}) (?=\d)", r"\1", words)
    capacity = _CAPACITY.search(words)
    family = re.sub(r"rtx|pcie|\s", "", _CAPACITY.sub(" ", words))
    return family, int(capacity[1] or capacity[2]) if capacity else 0, "pcie" in words
