from types import SimpleNamespace

import pytest
import torch

from vramplan.core.units import MIB
from vramplan.devices import torch_counters

pytestmark = pytest.mark.slow

TORCH_WITH_TWO_CARDS = """
from types import SimpleNamespace as Names

print("a library's chatter")
pci = {"pci_domain_id": 0, "pci_bus_id": 1, "pci_device_id": 0}
cards = [
    Names(name="T4", uuid="a", total_memory=15 << 30, major=7, **pci),
    Names(name="GB10", uuid="b", total_memory=120 << 30, major=12, **pci),
]
version = Names(hip=None)
cuda = Names(
    is_available=lambda: True, device_count=cards.__len__, get_device_properties=cards.__getitem__
)
"""


def test_the_listing_child_gives_torchs_cards_in_its_order(monkeypatch, tmp_path, capfd):
    (tmp_path / "torch.py").write_text(TORCH_WITH_TWO_CARDS)
    monkeypatch.syspath_prepend(tmp_path)
    listed = [(gpu.selector, gpu.total_mib, gpu.has_bf16) for gpu in torch_counters.listed_gpus()]
    assert listed == [("GPU-a", 15 * 1024, False), ("GPU-b", 120 * 1024, True)]
    assert capfd.readouterr().out == ""


def test_the_real_torch_answers_the_listing(caplog):
    torch_counters.listed_gpus()
    assert not caplog.text


@pytest.mark.parametrize(
    ("program", "seconds", "cause"),
    [("raise OSError", 120, "exit status 1"), ("import signal; signal.pause()", 0, "no answer")],
)
def test_a_torch_that_fails_or_hangs_lists_nothing(
    monkeypatch, tmp_path, caplog, program, seconds, cause
):
    (tmp_path / "torch.py").write_text(program)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch_counters, "LISTING_SECONDS", seconds)
    assert torch_counters.listed_gpus() == []
    assert cause in caplog.text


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


@pytest.mark.parametrize("reserved_mib", [[2000], [1000, 6000, 2000], [6000, 0]])
def test_a_workers_peak_is_what_watching_the_whole_card_would_have_seen(monkeypatch, reserved_mib):
    """The allocator goes through these levels, beside a context and another program."""
    reserved, total = [mib * MIB for mib in reserved_mib], 10000 * MIB
    free = [total - 500 * MIB - 700 * MIB - level for level in reserved]
    monkeypatch.setattr(torch.cuda, "mem_get_info", {"cuda:1": (free[-1], total)}.get)
    monkeypatch.setattr(torch.cuda, "memory_reserved", {"cuda:1": reserved[-1]}.get)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", {"cuda:1": max(reserved)}.get)
    assert torch_counters.device_peak_mib("cuda:1") * MIB == total - min(free)
