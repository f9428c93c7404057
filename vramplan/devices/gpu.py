"""One GPU of this machine, as its driver describes it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Gpu:
    name: str
    backend: Literal["cuda", "rocm"]
    selector: str
    """What selects it in a visible-devices variable: a UUID, or an ordinal on AMD."""
    total_mib: int
    usable_mib: int | None
    """What CUDA calls the total: less the driver's reserve. None where the driver is too old."""
    occupied_mib: int
    """What other processes held at discovery, without the driver's reserve."""
    has_bf16: bool
    counter: Literal["nvml", "sysfs", "torch"]
    """Where its memory level is read. torch's counters are readable only inside a worker."""
    pci_address: str = ""
    ordinal: int | None = None
    """Its number to CUDA in PCI order with nothing hidden. A MIG instance has none."""
    mig_path: str = ""
    """For a MIG instance, PARENT-UUID/GPU-INSTANCE/COMPUTE-INSTANCE."""
