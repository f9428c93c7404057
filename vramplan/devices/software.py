"""What a confirmation depends on besides the job: the cards here and the software."""

import contextlib
import platform
from importlib import metadata

from vramplan.core import Hardware
from vramplan.core.framework import frameworks
from vramplan.core.versions import package_of
from vramplan.devices import nvml
from vramplan.devices.local import gpus_of

_LIBRARIES = ("vramplan", "torch", "transformers", "peft")


def environment(hardware: Hardware) -> dict[str, str]:
    """Equal on any node of the same make, so it holds no UUID, host name or free memory."""
    gpus = gpus_of(hardware)
    cards = sorted({f"{gpu.name} ({gpu.total_mib} MiB)" for gpu in gpus})
    found = {"cards": ", ".join(cards) or f"CPU ({platform.machine()})"}
    if any(gpu.backend == "cuda" for gpu in gpus) and (driver := nvml.driver_version()):
        found["driver"] = driver
    return found | package_versions()


def package_versions() -> dict[str, str]:
    """Of those that are installed, read without importing them."""
    versions = {}
    tools = [package_of(setting) for each in frameworks() for setting in each.releases]
    for package in (*_LIBRARIES, *tools):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
