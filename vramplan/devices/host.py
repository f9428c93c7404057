"""The cores and memory that this process may really use: a container's or a Slurm job's share."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# (limit, usage, the entries of memory.stat for page cache) in cgroup v2 and v1.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def cpu_count() -> int:
    """Logical cores, within the affinity mask and the cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    return min([allowed, *(math.ceil(cores) for cores in _cpu_quotas())])


def compute_threads() -> int:
    """Threads worth running matrix products on: a second one on a core only competes."""
    return min(cpu_count(), psutil.cpu_count(logical=False) or cpu_count())


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory_bytes() -> int:
    headrooms = (max(limit - held, 0) for limit, held in _memory_limits())
    return min([psutil.virtual_memory().available, *headrooms])


def _cpu_quotas() -> Iterator[float]:
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if quota and quota[0].isdigit():  # no quota is "max" or -1
            yield int(quota[0]) / int(quota[1])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit above this process, with the bytes under it that cannot be reclaimed."""
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, cache_entries in MEMORY_FILES:
            limit = _words(folder / limit_file)
            if limit and limit[0].isdigit():
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                cache_bytes = sum(int(stat.get(entry, 0)) for entry in cache_entries)
                usage_bytes = sum(map(int, _words(folder / usage_file)))
                yield int(limit[0]), usage_bytes - cache_bytes


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, whose limits bind it too.

    In a container the group's own path may be absent, with its files at the mount's top.
    """
    for line in _text(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            relative = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
