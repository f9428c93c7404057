import os

import psutil
import pytest

from vramplan.core.units import MIB
from vramplan.devices import host


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_a_slurm_jobs_limit_binds_its_steps(cgroups):
    cgroups(
        "0::/job/step",
        {
            "job/memory.max": 512 * MIB,
            "job/memory.current": 300 * MIB,
            "job/memory.stat": f"anon 5\nactive_file {50 * MIB}\ninactive_file {150 * MIB}",
            "job/cpu.max": "250000 100000",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
        },
    )
    assert host.memory_bytes() == 512 * MIB
    assert host.available_memory_bytes() == 412 * MIB
    assert host.cpu_count() == 3


def test_a_version_1_container_has_its_limits_at_the_top_of_the_mount(cgroups):
    cgroups(
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        {
            "memory/memory.limit_in_bytes": 256 * MIB,
            "memory/memory.usage_in_bytes": 56 * MIB,
            "cpu/cpu.cfs_quota_us": 400000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    )
    assert (host.memory_bytes(), host.available_memory_bytes()) == (256 * MIB, 200 * MIB)
    assert host.cpu_count() == 4


def test_without_limits_the_machine_and_the_affinity_mask_count(cgroups):
    cgroups(
        "4:memory:/\n1:cpu:/",
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
        },
    )
    assert host.memory_bytes() == psutil.virtual_memory().total
    assert host.cpu_count() == 16
