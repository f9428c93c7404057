from types import SimpleNamespace

import torch

from vramplan.core.units import MIB
from vramplan.devices import torch_counters


def test_the_listing_child_agrees_with_this_torch(caplog):
    assert len(torch_counters.listed_gpus()) == torch.cuda.device_count()
    assert not caplog.text


def test_an_amd_card_keeps_its_hip_ordinal_and_is_read_through_sysfs(monkeypatch, tmp_path):
    properties = SimpleNamespace(
        name="AMD Instinct MI250X",
        total_memory=65520 * MIB,
        pci_domain_id=0,
        pci_bus_id=0xC1,
        pci_device_id=0,
    )
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch_counters, "PCI_DEVICES", tmp_path)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3,5")
    gpu = torch_counters._describe(1)
    assert (gpu.backend, gpu.selector, gpu.total_mib) == ("rocm", "5", 65520)
    assert torch_counters._with_best_counter(gpu).counter == "torch"

    (tmp_path / "0000:c1:00.0").mkdir()
    (tmp_path / "0000:c1:00.0" / "mem_info_vram_used").write_text(f"{900 * MIB}\n")
    seen = torch_counters._with_best_counter(gpu)
    assert (seen.counter, seen.occupied_mib) == ("sysfs", 900)


def test_a_workers_peak_adds_what_lies_outside_the_allocator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (7500 * MIB, 10000 * MIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2000 * MIB)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 6000 * MIB)
    assert torch_counters.device_peak_mib("cuda:0") == 6500
