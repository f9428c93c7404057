import subprocess
import sys
import threading

from vramplan.core.units import MIB
from vramplan.devices import Monitor, discovery, local_hardware, torch_counters
from vramplan.devices.gpu import Gpu
from vramplan.devices.process import Supervised

HOLD = "block = b'x' * ({} << 20)\n"
READY = "print(flush=True); input()\n"


def python(program):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return Supervised([sys.executable, "-c", program], **pipes)


def peak_once_ready(program):
    """The monitor's only samples come after the program has done its allocating."""
    monitor = Monitor(local_hardware("cpu", memory_mib=2048))
    with python(program) as process:
        process.stdout.readline()
        monitor.watch(0, process.pid)
        monitor.sample()
    return monitor.peak_mib, monitor.current_mib[0]


def test_a_spike_between_samples_is_counted():
    peak_mib, current_mib = peak_once_ready(HOLD.format(200) + "del block\n" + READY)
    assert 200 < peak_mib < 250
    assert current_mib < 50


def test_children_count_and_this_process_does_not():
    child = HOLD.format(100) + READY
    program = (
        HOLD.format(100)
        + f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    )
    assert 200 < peak_once_ready(program)[0] < 260


def test_a_forked_loader_counts_for_its_own_pages_only():
    program = HOLD.format(150) + "import os\nif os.fork(): os.wait()\n"
    assert 210 < peak_once_ready(program + "own = b'y' * (60 << 20)\n" + READY)[0] < 270


def test_only_the_worker_past_the_cap_is_stopped_and_a_restart_starts_afresh():
    hardware = local_hardware("cpu:2", memory_mib=120)
    with (
        Monitor(hardware) as monitor,
        python(READY) as modest,
        python(HOLD.format(200) + "input()") as greedy,
    ):
        monitor.watch(0, modest.pid)
        monitor.watch(1, greedy.pid)
        assert greedy.wait(30) == -9
        assert modest.poll() is None
        assert (monitor.exceeded(0), monitor.exceeded(1)) == (False, True)
        with python(READY) as again:
            monitor.watch(1, again.pid)
            monitor.sample()
            assert not monitor.exceeded(1)
            assert not monitor.wait_until_freed(0.05)
    assert monitor.peaks_mib[0] < 120 < monitor.peaks_mib[1] == monitor.peak_mib
    assert max(monitor.timeline.device_mib[1]) == round(monitor.peak_mib)
    assert monitor.wait_until_freed(10)


def test_without_enforcing_it_only_measures():
    monitor = Monitor(local_hardware("cpu", memory_mib=100), enforce=False)
    with python(HOLD.format(150) + READY) as process:
        process.stdout.readline()
        monitor.watch(0, process.pid)
        monitor.sample()
        assert process.wait(0.1) is None
    assert monitor.peak_mib > 150
    assert not monitor.exceeded(0)


def test_gpus_are_sampled_whole_and_matched_by_uuid(driver, monkeypatch):
    first, unused, last = (driver.add(f"GPU-{n}", used_mib=1000 * n) for n in range(3))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    with Monitor(local_hardware(None)) as monitor:
        assert monitor.baseline_mib == [2530, 530]
        first.used, unused.used, last.used = 9000 * MIB, 40000 * MIB, 20000 * MIB
        monitor.sample()
        last.used = 2000 * MIB
    assert monitor.peaks_mib == [20530, 9530]
    assert monitor.current_mib == [2530, 9530]

    assert not monitor.wait_until_freed(0.05)
    threading.Timer(0.1, setattr, (first, "used", 0)).start()
    assert monitor.wait_until_freed(20)


def test_a_reading_that_fails_keeps_the_last_level(driver):
    card = driver.add("GPU-0", used_mib=100)
    with Monitor(local_hardware(None)) as monitor:
        card.memory_error = 15
    assert monitor.current_mib == [630]


def test_a_card_that_nvml_cannot_see_takes_the_workers_reports(driver, monkeypatch, tmp_path):
    card = Gpu("AMD Instinct MI250X", "rocm", "0", 65520, 65520, 0, True, "torch")
    monkeypatch.setattr(discovery, "DRIVER_NODES", [tmp_path])
    monkeypatch.setattr(torch_counters, "listed_gpus", lambda: [card])
    with Monitor(local_hardware(None)) as monitor:
        assert not monitor.sees_devices
        monitor.report(0, 31000)
    assert monitor.peak_mib == 31000
    assert monitor.timeline.device_mib[0][-1] == 31000
