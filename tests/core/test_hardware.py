import pytest

from vramplan import Hardware, InputError


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("a100 40g", "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("A100_80", "A100-80GB"),
        ("h100", "H100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100-80GB"),
        ("H100 PCIe", "H100-PCIe"),
        ("H200-141GB", "H200"),
        ("4090", "RTX-4090"),
        ("AMD Instinct MI250X", "MI250X"),
    ],
)
def test_cards_are_matched_kindly(typed, name):
    assert Hardware(typed).card.name == name


@pytest.mark.parametrize(
    ("typed", "message"),
    [("A100", "A100-40GB or A100-80GB"), ("A10", "Unknown card"), ("H100-40GB", "Unknown card")],
)
def test_an_unclear_card_is_never_guessed(typed, message):
    with pytest.raises(InputError, match=message):
        Hardware(typed)


@pytest.mark.parametrize(
    ("card", "capacity_mib", "margin_mib"),
    [("A100-40GB", 40960, 2048), ("24GiB", 24576, 2048), ("T4", 15360, 1536)],
)
def test_the_margin_follows_the_capacity(card, capacity_mib, margin_mib):
    hardware = Hardware(card)
    assert (hardware.capacity_mib, hardware.margin_mib) == (capacity_mib, margin_mib)


def test_defaults_follow_a_replaced_argument():
    hardware = Hardware("A100-40GB", 4).replace(gpu_count=16, memory_mib=10240)
    assert (hardware.nodes, hardware.margin_mib) == (2, 1024)


@pytest.mark.parametrize(
    "arguments", [{"gpu_count": 0}, {"gpu_count": 6, "nodes": 4}, {"margin_mib": 50_000}]
)
def test_impossible_hardware_is_refused(arguments):
    with pytest.raises(InputError):
        Hardware("A100-40GB", **arguments)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("H20", "H20"),
        ("h20 96gb", "H20"),
        ("NVIDIA H20-3e", "H20-141GB"),
        ("H20 141G", "H20-141GB"),
        ("H200", "H200"),
        ("NVIDIA A40", "A40"),
        ("A40 48GB", "A40"),
        ("Tesla V100-SXM2-16GB", "V100-16GB"),
        ("Tesla V100-PCIE-32GB", "V100-32GB"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("GB200 NVL72", "GB200"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("B300 288GB", "B300"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX-PRO-6000"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX-6000-Ada"),
        ("A5000", "RTX-A5000"),
        ("A6000", "RTX-A6000"),
    ],
)
def test_similar_names_find_their_own_card(text, name):
    assert Hardware(text).card.name == name


def test_a_v100_needs_its_size_and_lacks_bf16():
    with pytest.raises(InputError, match="V100-16GB or V100-32GB"):
        Hardware("V100")
    assert not Hardware("V100 32GB").card.bf16
