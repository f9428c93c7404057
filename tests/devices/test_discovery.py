import dataclasses
import subprocess
import sys

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramplan.devices import discovery, nvml, torch_counters
from vramplan.devices.discovery import select_visible
from vramplan.devices.gpu import Gpu

A, B, C = "GPU-aa11", "GPU-aa22", "GPU-cc33"


def selectors():
    return [gpu.selector for gpu in discovery.visible_gpus()]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, [A, B, C]),
        ("2,0", [C, A]),
        (" 1, 2", [B, C]),
        ("1gpu,2x", [B, C]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("1,-1,0", [B]),
        ("0,7,1", [A]),
        ("0,1,0", []),
        (f"{C},{A}", [C, A]),
        ("GPU-c,GPU-aa2", [C, B]),
        ("GPU-c,GPU-aa,GPU-aa1", [C]),
        ("GPU-c,GPU-cc", []),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(driver, monkeypatch, variable, expected):
    for uuid in (A, B, C):
        driver.add(uuid)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert selectors() == expected


@given(st.lists(st.sampled_from(["0", "1", "2", "3", " 1", "+2", "-1", "", "x", "1x"]), max_size=5))
def test_index_lists_agree_with_torchs_parser(entries):
    from torch.cuda import _parse_visible_devices

    cards = [[Gpu("card", "cuda", str(index), 1, 1, 0, True, "nvml")] for index in range(4)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(entries))
        expected = _parse_visible_devices()
    assert [int(gpu.selector) for gpu in select_visible(cards, ",".join(entries))] == expected


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("MIG-b2", ["MIG-b2"]),
        ("MIG-b2,MIG-a", ["MIG-b2", "MIG-a1"]),
        (f"MIG-{A}/4/0", ["MIG-b2"]),
        ("0", ["MIG-a1", "MIG-b2"]),
        (A, ["MIG-a1", "MIG-b2"]),
    ],
)
def test_mig_instances_are_read_through_their_own_handles(driver, monkeypatch, variable, expected):
    driver.add(A)
    driver.add("MIG-a1", "NVIDIA A100-SXM4-40GB MIG 2g.10gb", 9856, parent=0, slot=0, reserved=0)
    driver.add("MIG-b2", "NVIDIA A100-SXM4-40GB MIG 2g.10gb", 9856, parent=0, slot=3, reserved=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert selectors() == expected
    assert {gpu.total_mib for gpu in discovery.visible_gpus()} == {9856}


def test_memory_that_others_hold_is_told_from_the_drivers_reserve(driver):
    driver.add(A, used_mib=3000)
    driver.add(B, used_mib=4)
    busy, idle = discovery.visible_gpus()
    assert (busy.total_mib, busy.usable_mib, busy.occupied_mib) == (40960, 40430, 3000)
    assert idle.occupied_mib == 0
    with nvml.session():
        assert nvml.used_mib(busy) == 3530


def test_an_old_driver_and_an_old_card_are_still_read(driver):
    driver.has_memory_v2.value = 0
    driver.add(A, "Tesla T4", 15360, major=7, reserved=0)
    (gpu,) = discovery.visible_gpus()
    assert (gpu.name, gpu.total_mib, gpu.usable_mib, gpu.has_bf16) == (
        "Tesla T4",
        15360,
        None,
        False,
    )


def test_a_card_fenced_off_from_the_container_takes_no_index(driver, monkeypatch, caplog):
    driver.add(A, handle_error=pynvml.NVML_ERROR_NO_PERMISSION)
    driver.add(B)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert selectors() == [B]
    assert not caplog.text


def test_a_lost_card_is_left_out_with_a_warning(driver, caplog):
    driver.add(A, memory_error=pynvml.NVML_ERROR_GPU_IS_LOST)
    driver.add(B)
    assert selectors() == [B]
    assert "GPU 0 is left out" in caplog.text


@pytest.mark.parametrize(
    ("error", "warns"),
    [
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True),
    ],
)
def test_no_driver_means_no_gpu_and_a_broken_one_says_so(driver, caplog, error, warns):
    driver.add(A)
    driver.init_error.value = error
    assert not discovery.has_gpu()
    assert ("nvidia-smi" in caplog.text) == warns


def test_unequal_cards_are_numbered_as_cuda_numbers_them(driver, monkeypatch):
    driver.add(A, "Tesla T4")
    driver.add(B)
    by_slot = [gpu for (gpu,) in nvml.installed_gpus()]
    fastest_first = [dataclasses.replace(gpu, counter="torch") for gpu in by_slot[::-1]]
    monkeypatch.setattr(torch_counters, "listed_gpus", lambda: fastest_first)
    assert discovery.visible_gpus() == by_slot[::-1]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert discovery.visible_gpus() == by_slot


def test_torch_is_asked_where_nvml_has_no_figure(driver, monkeypatch, tmp_path):
    driver.add(A, memory_error=pynvml.NVML_ERROR_NOT_SUPPORTED)
    unified = Gpu("NVIDIA GB10", "cuda", A, 122000, 122000, 0, True, "torch")
    monkeypatch.setattr(torch_counters, "listed_gpus", lambda: [unified])
    assert not discovery.has_gpu()
    monkeypatch.setattr(discovery, "DRIVER_NODES", [tmp_path])
    assert discovery.visible_gpus() == [unified]


def test_discovery_does_not_import_torch():
    program = "import sys, vramplan.devices as d; d.environment(d.local_hardware(None)); "
    program += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
