"""What a GPU holds beside tensors."""

from vramplan.core import Hardware, Terms

CONTEXT_MIB = 500
"""One process's CUDA context and loaded kernels. A usual size, which the fits scale."""
CUBLAS_MIB = 256
"""What vLLM 0.18 logs as held outside torch on one H100: chiefly cuBLAS's workspaces."""
NCCL_MIB = 600
"""Its channels and buffers. A usual size, which the trainers' fit scales."""
_FULL_SIZE_GB_S, _SMALLEST_SHARE = 1555, 0.2  # an A100's, and a T4's share of it


def driver_reserve_mib(hardware: Hardware) -> float:
    """What the driver keeps for itself. NVML counts it as used, and so do the peaks here."""
    return 0 if hardware.is_cpu else hardware.card.total_mib - hardware.card.usable_mib


def process_mib(*, communicates: bool) -> float:
    """One process that computes on the GPU, and may exchange tensors with others."""
    return CONTEXT_MIB + CUBLAS_MIB + (NCCL_MIB if communicates else 0)


def trainer_mib(hardware: Hardware) -> Terms:
    """A trainer's device with no tensor on it.

    A context holds a stack for every thread that the card can run. Its bandwidth stands in for
    their number: the measured T4s hold 141 MiB.
    """
    size_share = min(1, max(_SMALLEST_SHARE, hardware.card.bandwidth_gb_s / _FULL_SIZE_GB_S))
    return {
        "driver_reserve": driver_reserve_mib(hardware),
        "context": size_share * process_mib(communicates=False),
        **({"communication": NCCL_MIB} if hardware.gpu_count > 1 else {}),
    }
