"""The allocation that a script's `#SBATCH` lines ask for."""

import re
from dataclasses import dataclass

_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^\n#]*)", re.M)
_OPTION = re.compile(r"""(?<!\S)(--[\w-]+|-[A-Za-z])(?:=|[ \t]+(?!-))?["']?([^\s"']*)""")
_LONG_NAMES = {"-N": "--nodes", "-c": "--cpus-per-task", "-G": "--gpus", "-n": "--ntasks"}
_GPUS = re.compile(r"(?:([^:]+):)?([0-9]{1,6})")
_MEMORY = re.compile(r"([0-9]{1,12})([KMGT]?)(?:i?B)?", re.I)
_UNIT_MIB = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20}


@dataclass(frozen=True)
class Allocation:
    """What a job asks of Slurm: `nodes`, and the rest for each. None where it does not say."""

    nodes: int | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    cpus_per_task: int | None = None

    def variables(self) -> dict[str, str]:
        """The variables that Slurm would export to the script."""
        values = {
            "SLURM_NNODES": self.nodes,
            "SLURM_JOB_NUM_NODES": self.nodes,
            "SLURM_GPUS_ON_NODE": self.gpus,
            "SLURM_GPUS_PER_NODE": self.gpus,
            "SLURM_CPUS_ON_NODE": self.cpus,
            "SLURM_CPUS_PER_TASK": self.cpus_per_task,
        }
        return {name: str(value) for name, value in values.items() if value}


def read_allocation(text: str) -> Allocation:
    options = {
        _LONG_NAMES.get(name, name): value
        for line in _DIRECTIVE.findall(text)
        for name, value in _OPTION.findall(line)
    }
    if not options:
        return Allocation()

    def count(name: str) -> int:
        digits = re.match("[0-9]{1,6}", options.get(name, ""))
        return int(digits[0]) if digits else 0

    nodes = count("--nodes") or 1
    tasks = count("--ntasks-per-node") or max(1, count("--ntasks") // nodes)
    gpu_type, gpus = _gpus(options, nodes, tasks)
    cpus = count("--cpus-per-task") * tasks or count("--cpus-per-gpu") * gpus
    # `--mem=0` asks for all of a node's memory, which says nothing about its size.
    memory_mib = (
        _mib(options.get("--mem", ""))
        or _mib(options.get("--mem-per-gpu", "")) * gpus
        or _mib(options.get("--mem-per-cpu", "")) * cpus
    )
    sizes = (cpus or None, memory_mib or None, count("--cpus-per-task") or None)
    return Allocation(nodes, gpus or None, gpu_type, *sizes)


def _gpus(options: dict[str, str], nodes: int, tasks: int) -> tuple[str | None, int]:
    for resource in options.get("--gres", "").split(","):
        name, _, request = resource.removeprefix("gres/").partition(":")
        if name == "gpu":
            found = _GPUS.fullmatch(request)
            return (found[1], int(found[2])) if found else (request or None, 1)
    per_node = {"--gpus-per-node": (1, 1), "--gpus-per-task": (tasks, 1), "--gpus": (1, nodes)}
    for name, (times, over) in per_node.items():
        if found := _GPUS.fullmatch(options.get(name, "")):
            return found[1], int(found[2]) * times // over
    return None, 0


def _mib(text: str) -> int:
    found = _MEMORY.fullmatch(text)
    return int(int(found[1]) * _UNIT_MIB[found[2].upper()]) if found else 0
