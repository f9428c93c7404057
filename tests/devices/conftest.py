import ctypes
import shutil
import subprocess
from pathlib import Path

import pynvml
import pytest

from vramplan.core.units import MIB
from vramplan.devices import discovery


class Device(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 96),
        ("uuid", ctypes.c_char * 96),
        *((field, ctypes.c_ulonglong) for field in ("total", "reserved", "used")),
        *((f, ctypes.c_int) for f in ("major", "parent", "slot", "handle_error", "memory_error")),
    )


class Driver:
    """Sets up the cards that the stand-in library reports."""

    def __init__(self, library):
        self.devices = (Device * 32).in_dll(library, "devices")
        for name in ("device_count", "init_error", "has_memory_v2", "sessions"):
            setattr(self, name, ctypes.c_int.in_dll(library, name))
        self.device_count.value = self.init_error.value = self.sessions.value = 0
        self.has_memory_v2.value = 1

    def add(self, uuid, name="NVIDIA A100-SXM4-40GB", total_mib=40960, used_mib=0, **fields):
        position = self.device_count.value
        self.device_count.value += 1
        fields = {"major": 8, "parent": -1, "reserved": 530 * MIB, **fields}
        self.devices[position] = Device(
            name.encode(), uuid.encode(), total=total_mib * MIB, used=used_mib * MIB, **fields
        )
        return self.devices[position]


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in for NVIDIA's driver needs a C compiler")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", library, source], check=True)
    return library


@pytest.fixture
def driver(nvml_library, monkeypatch):
    library = ctypes.CDLL(str(nvml_library))
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(discovery, "DRIVER_NODES", ())
    monkeypatch.setattr(discovery, "_last_seen", {})
    for variable in discovery.ORDER_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    discovery._torch_gpus.cache_clear()
    driver = Driver(library)
    yield driver
    discovery._torch_gpus.cache_clear()
    assert driver.sessions.value == 0, "every nvmlInit needs its nvmlShutdown"
