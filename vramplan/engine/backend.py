"""What differs between the CPU and a GPU. The rest of the engine is the same code on both."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from vramplan.frameworks.builtin.layout import CPU_CHUNKS, GPU_CHUNKS, Chunks

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# Not cuDNN's, which builds a graph for each new shape: nearly every block of queries has one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "std::bad_alloc",
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # torch composing its message on a MIG slice
)


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy an array to the device without waiting for the kernels that are queued there."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch or Python failed to allocate, on a GPU or on the CPU."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)


def fp32_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A batched matmul with an fp32 result: attention scores can be too large for 16 bits."""
    if left.is_cuda and left.dtype != torch.float32 and torch.version.hip is None:
        return torch.bmm(left, right, out_dtype=torch.float32)
    product = torch.bmm(left, right)
    if left.is_cpu and left.dtype == torch.bfloat16:
        # The sum is in fp32, so a second product gives what rounding took from the first.
        return product.float().add_(torch.baddbmm(product, left, right, beta=-1))
    return product.float()


@contextmanager
def computing(allow_tf32: bool) -> Iterator[None]:
    """torch's modes for a step; the caller's own are put back afterwards."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if allow_tf32 else "ieee"
    try:
        with torch.inference_mode(), sdpa_kernel(_ATTENTION_KERNELS):
            yield
    finally:
        matmul.fp32_precision = before


def default_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    with torch.cuda.device(device):
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float16


def make_resident(module: torch.nn.Module) -> None:
    """Touch every page of the CPU weights, which may be mapped lazily: a probe must see all."""
    for tensor in module.parameters():
        if tensor.is_cpu:
            tensor.detach().flatten()[:: mmap.PAGESIZE // tensor.element_size()].clone()


def chunks_for(device: torch.device) -> Chunks:
    return CPU_CHUNKS if device.type == "cpu" else GPU_CHUNKS
