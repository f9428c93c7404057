import pytest

from vramplan.core.errors import InputError
from vramplan.core.hardware import Hardware
from vramplan.core.units import GIB, MIB
from vramplan.devices import environment, host, local_hardware, trainer_env, worker_env


@pytest.fixture
def three_gpus(driver):
    return [driver.add(f"GPU-{letter}") for letter in "abc"]


def test_the_default_is_every_visible_gpu_with_its_live_memory(driver):
    driver.add("GPU-a", reserved=600 * MIB)
    driver.add("GPU-b", reserved=600 * MIB, used_mib=5000)
    hardware = local_hardware()
    assert (hardware.card.name, hardware.devices) == ("A100-40GB", ("cuda:0", "cuda:1"))
    assert (hardware.capacity_mib, hardware.card.usable_mib) == (40960, 40360)
    assert hardware.occupied_mib == 5000
    assert local_hardware("0").occupied_mib == 0


@pytest.mark.parametrize(
    ("name", "total_mib", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 81559, "H100-80GB"),
        ("NVIDIA A100-SXM4-80GB", 81920, "A100-80GB"),
        ("NVIDIA A10G", 23028, "A10G"),
        ("NVIDIA Z900", 30000, "NVIDIA Z900"),
    ],
)
def test_a_card_takes_its_catalog_name_where_there_is_one(driver, name, total_mib, expected):
    driver.add("GPU-a", name, total_mib)
    card = local_hardware().card
    assert (card.name, card.total_mib) == (expected, total_mib)


def test_unequal_cards_are_planned_as_the_smallest(driver, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    driver.add("GPU-a")
    driver.add("GPU-b", "Tesla T4", 15360, major=7)
    card = local_hardware().card
    assert (card.name, card.bf16) == ("T4", False)
    assert "differ" in caplog.text


@pytest.mark.parametrize("text", ["2,0", " 2, 0 ", "2 0", "cuda:2,cuda:0", "2,0,"])
@pytest.mark.usefixtures("three_gpus")
def test_gpu_lists_as_people_type_them(text):
    assert local_hardware(text).devices == ("cuda:2", "cuda:0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3", "numbered 0 to 2"),
        ("0,0", "twice"),
        ("-1", "not understood"),
        ("", "not understood"),
        ("cpu,0", "not understood"),
        ("cpu:0", "1 to 256"),
    ],
)
@pytest.mark.usefixtures("three_gpus")
def test_bad_device_lists_name_the_way_out(text, message):
    with pytest.raises(InputError, match=message):
        local_hardware(text)


@pytest.mark.usefixtures("driver")
def test_without_gpus_the_cpu_is_the_device_and_workers_share_its_memory(monkeypatch):
    monkeypatch.setattr(host, "available_memory_bytes", lambda: GIB)
    assert local_hardware().devices == ("cpu",)
    assert local_hardware("CPU:2").capacity_mib == 512
    capped = local_hardware("cpu:2", memory_mib=400)
    assert (capped.gpu_count, capped.capacity_mib, capped.limit_mib) == (2, 400, 380)
    with pytest.raises(InputError, match="--devices cpu"):
        local_hardware("0")


@pytest.mark.usefixtures("three_gpus")
def test_workers_get_gpus_by_uuid_and_trainers_by_number(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1,0")
    hardware = local_hardware("0,1")
    assert worker_env(hardware, [1])["CUDA_VISIBLE_DEVICES"] == "GPU-b"
    assert worker_env(hardware, [0, 1])["CUDA_VISIBLE_DEVICES"] == "GPU-c,GPU-b"
    assert trainer_env(hardware)["CUDA_VISIBLE_DEVICES"] == "2,1"
    assert trainer_env(local_hardware()) == {}
    assert trainer_env(Hardware("A100-40GB", 1))["CUDA_VISIBLE_DEVICES"] == "2"


@pytest.mark.usefixtures("three_gpus")
def test_a_gpu_workers_allocator_is_set_unless_the_user_chose(monkeypatch):
    assert "expandable" in worker_env(local_hardware(), [0])["PYTORCH_CUDA_ALLOC_CONF"]
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    assert "PYTORCH_CUDA_ALLOC_CONF" not in worker_env(local_hardware(), [0])


def test_cpu_workers_share_the_cores_and_see_no_gpu(monkeypatch):
    monkeypatch.setattr(host, "compute_threads", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    variables = worker_env(local_hardware("cpu:2"), [1])
    assert (variables["OMP_NUM_THREADS"], variables["CUDA_VISIBLE_DEVICES"]) == ("4", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert "OMP_NUM_THREADS" not in worker_env(local_hardware("cpu:2"), [1])


def test_the_environment_is_the_same_on_an_equal_card_whatever_it_holds(three_gpus):
    import torch

    first = environment(local_hardware("0"))
    three_gpus[1].used = 9 * GIB
    assert environment(local_hardware("1")) == first
    assert (first["cards"], first["driver"]) == ("NVIDIA A100-SXM4-40GB (40960 MiB)", "580.65.06")
    assert torch.__version__.startswith(first["torch"])


def test_a_cpu_worker_spins_briefly_unless_the_user_chose_how_to_wait(monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    assert int(worker_env(local_hardware("cpu"), [0])["GOMP_SPINCOUNT"]) < 300_000
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert "GOMP_SPINCOUNT" not in worker_env(local_hardware("cpu"), [0])
