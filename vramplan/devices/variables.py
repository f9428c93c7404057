"""The environment variables that confine a child process to its devices."""

import os
from collections.abc import Sequence

from vramplan.core import MIB, Hardware
from vramplan.devices import host
from vramplan.devices.discovery import known_gpus
from vramplan.devices.gpu import Gpu
from vramplan.devices.local import gpus_of

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_CPU_TUNING = {
    # Bridges the gap between two operators; a tenth of it costs a decode step 15% in wake-ups. With
    # libgomp's own 300,000, threads on a busy machine spend their time slices waiting.
    "GOMP_SPINCOUNT": "30000",
    # Otherwise glibc hands each layer's activations back, and the next one faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * MIB),
    "MALLOC_TRIM_THRESHOLD_": str(256 * MIB),
    # oneDNN, and torch above it, each keep 1,024 kernels: 0.6 MiB for each shape and count of rows.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",
    "LRU_CACHE_CAPACITY": "16",
}


def worker_env(hardware: Hardware, device_indices: Sequence[int]) -> dict[str, str]:
    """The variables for a worker on those devices. It sees its GPUs as `cuda:0` onwards."""
    threads = max(host.compute_threads() * len(device_indices) // hardware.gpus_per_node, 1)
    is_users_choice = "OMP_NUM_THREADS" in os.environ
    variables = {} if is_users_choice else dict.fromkeys(THREAD_VARIABLES, str(threads))
    if hardware.card.backend == "cuda":
        variables |= allocator_env()
    elif hardware.is_cpu:
        variables |= cpu_env()
    gpus = gpus_of(hardware)
    return variables | _show_only([gpus[index] for index in device_indices] if gpus else [])


def allocator_env() -> dict[str, str]:
    """The allocator's setting: a decode step's tensors grow, and the default keeps every size."""
    is_users_choice = os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    return {} if is_users_choice else {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def cpu_env() -> dict[str, str]:
    """How a CPU worker waits and allocates, but for what the user has set."""
    chosen = {*os.environ, "GOMP_SPINCOUNT"} if "OMP_WAIT_POLICY" in os.environ else os.environ
    return {name: value for name, value in _CPU_TUNING.items() if name not in chosen}


def trainer_env(hardware: Hardware) -> dict[str, str]:
    """The variables for the user's own command: none, unless the plan leaves a visible GPU out.

    GPUs go by number where that is certain, since verl and many scripts call int() on them.
    """
    gpus, visible = gpus_of(hardware), known_gpus()
    if gpus and gpus == visible:
        return {}
    if gpus and all(gpu.ordinal is not None for gpu in gpus):
        numbers = ",".join(str(gpu.ordinal) for gpu in gpus)
        return {"CUDA_VISIBLE_DEVICES": numbers, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return _show_only(gpus)


def _show_only(gpus: Sequence[Gpu]) -> dict[str, str]:
    selectors = ",".join(gpu.selector for gpu in gpus)
    if any(gpu.backend == "rocm" for gpu in gpus) or "HIP_VISIBLE_DEVICES" in os.environ:
        # HIP reads either variable, and vLLM and Ray refuse two that disagree.
        return {"HIP_VISIBLE_DEVICES": selectors, "CUDA_VISIBLE_DEVICES": selectors}
    return {"CUDA_VISIBLE_DEVICES": selectors}
