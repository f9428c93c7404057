"""Products with the weights on a CPU, by whichever of torch's libraries is fastest there.

That depends on the processor and the precision by a factor of two or more, so it is measured.
"""

import ctypes
import math
import mmap
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch.nn.functional import linear

Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
Choice = TypeVar("Choice")

# Chosen. A sample is a full decode step's rows against so many weights.
_SAMPLE_ROWS = 128
_SAMPLE_ELEMENTS = 2**19
_SAMPLE_TURNS = 5
# A smaller matrix spends its time in the call, which is cheapest through torch's default.
_FEWEST_ELEMENTS = 2**16
# Libraries round differently, so the noise of a timing should not decide between near equals.
_NEAR_TIE = 1.2


def by_onednn(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    product = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return cast(torch.Tensor, product)


def _pack(weight: torch.Tensor) -> torch.Tensor:
    return cast(torch.Tensor, torch.ops.mkldnn._reorder_linear_weight(weight, _SAMPLE_ROWS))


def _in_fp32(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """For a CPU without 16-bit arithmetic. The weights are widened a few rows at a time."""
    wide, product = states.float(), states.new_empty(*states.shape[:-1], len(weight))
    rows = max(1, _SAMPLE_ELEMENTS // weight.shape[1])
    for first in range(0, len(weight), rows):
        some = slice(first, first + rows)
        added = None if bias is None else bias[some].float()
        product[..., some] = linear(wide, weight[some].float(), added)
    return product


@dataclass(frozen=True)
class Library:
    name: str
    multiply: Product
    pack: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Puts a weight in the library's own layout, which nothing else can read."""


DEFAULT = Library("torch's default", linear)
# In the order that settles a near tie.
LIBRARIES = (
    Library("oneDNN, packed", by_onednn, _pack),
    Library("oneDNN", by_onednn),
    DEFAULT,
    Library("widened to fp32", _in_fp32),
)


@torch.inference_mode()
def timed(calls: Mapping[Choice, Callable[[], object]]) -> dict[Choice, float]:
    """The best seconds of each. They take turns, and so meet equal noise."""
    seconds = dict.fromkeys(calls, math.inf)
    for _ in range(_SAMPLE_TURNS):
        for choice, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[choice] = min(seconds[choice], time.perf_counter() - start)
    return seconds


def fastest_first(seconds: Mapping[Choice, float]) -> list[Choice]:
    """Near ties keep their order."""
    good_seconds = _NEAR_TIE * min(seconds.values())
    return sorted(seconds, key=lambda choice: max(seconds[choice], good_seconds))


@torch.inference_mode()
def best_seconds(weight: torch.Tensor, rows: int) -> dict[Library, float]:
    """Of one product by each library that works here."""
    states, calls = weight.new_ones(rows, weight.shape[1]), {}
    for library in LIBRARIES:
        try:
            stored = library.pack(weight) if library.pack else weight
            library.multiply(states[:1], stored, None)
        except (AttributeError, RuntimeError):  # Not in this build, or not for this precision.
            continue
        calls[library] = partial(library.multiply, states, stored, None)
    return timed(calls)


def ranked(weight: torch.Tensor) -> Sequence[Library]:
    """The libraries for weights like this one, best first."""
    if not weight.is_cpu or weight.numel() < _FEWEST_ELEMENTS or not weight.is_floating_point():
        return [DEFAULT]
    sample = weight.detach()[: max(1, _SAMPLE_ELEMENTS // weight.shape[1])]
    return fastest_first(best_seconds(sample, _SAMPLE_ROWS))


def in_place(libraries: Sequence[Library]) -> Library:
    """The first that reads weights as they are."""
    return next(library for library in libraries if not library.pack)


class _LibraryLayer(torch.nn.Module):
    """Stands in for a linear layer, whose weight it takes over."""

    def __init__(self, layer: torch.nn.Linear, library: Library) -> None:
        super().__init__()
        self.library, self.bias = library, layer.bias
        self.weight = library.pack(layer.weight.detach()) if library.pack else layer.weight
        if library.pack:
            _give_back(layer.weight)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.library.multiply(states, self.weight, self.bias)


def speed_up(decoder: Any, libraries: Sequence[Library]) -> None:
    """Give the decoder's linear layers to the best library, in the memory that they have now.

    A weight is packed only where nothing else reads it, as an adapter or a twin layer may.
    """
    uses = Counter(each.data_ptr() for _, each in decoder.named_parameters(remove_duplicate=False))
    for owner in [each for each in decoder.modules() if not isinstance(each, torch.nn.Linear)]:
        is_the_models_own = type(owner).__module__.startswith("transformers.")
        for name, layer in owner.named_children():
            if type(layer) is torch.nn.Linear and layer.weight.numel() >= _FEWEST_ELEMENTS:
                may_pack = is_the_models_own and uses[layer.weight.data_ptr()] == 1
                library = libraries[0] if may_pack else in_place(libraries)
                if library is not DEFAULT:
                    setattr(owner, name, _LibraryLayer(layer, library))


def _give_back(weight: torch.Tensor) -> None:
    """Drop a replaced weight's pages. Those of a mapped checkpoint would stay resident."""
    first = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size_bytes = (weight.data_ptr() + weight.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and weight.is_contiguous():
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(first), ctypes.c_size_t(size_bytes), mmap.MADV_DONTNEED)
