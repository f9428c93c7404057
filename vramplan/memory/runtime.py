"""What a GPU holds beside tensors."""

from vramplan.core import Hardware

CONTEXT_MIB = 500
"""One process's CUDA context and loaded kernels. A usual size; only verl's fit has measured it."""
CUBLAS_MIB = 256
"""What vLLM 0.18 logs as held outside torch on one H100: chiefly cuBLAS's workspaces."""
NCCL_MIB = 600
"""Its channels and buffers. A usual size, not measured."""


def driver_reserve_mib(hardware: Hardware) -> float:
    """What the driver keeps for itself. NVML counts it as used, and so do the peaks here."""
    return 0 if hardware.is_cpu else hardware.card.total_mib - hardware.card.usable_mib


def process_mib(*, communicates: bool) -> float:
    """One process that computes on the GPU, and may exchange tensors with others."""
    return CONTEXT_MIB + CUBLAS_MIB + (NCCL_MIB if communicates else 0)
