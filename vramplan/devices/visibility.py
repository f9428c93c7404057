"""CUDA_VISIBLE_DEVICES, read as CUDA reads it. NVML itself ignores the variable."""

import re
from collections.abc import Sequence

from vramplan.devices.gpu import Gpu

LEADING_NUMBER = re.compile(r"\+?([0-9]{1,9})(?![0-9])")  # CUDA reads "1gpu" as 1


def select_visible(cards: Sequence[Sequence[Gpu]], variable: str | None) -> list[Gpu]:
    """The devices that the variable names, in its order.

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
