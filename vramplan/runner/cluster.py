"""Workers on a Ray cluster: an actor for each GPU, or group of GPUs, of every node."""

import logging
import socket
import sys
import time
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vramplan.core import Hardware, InputError, Job, RunError
from vramplan.core.work import Request
from vramplan.devices import local_hardware
from vramplan.devices.history import History
from vramplan.memory.runtime import driver_reserve_mib
from vramplan.runner.actor import ReplicaActor
from vramplan.runner.pool import Death, Event

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise InputError("--ray needs Ray. Install it with `pip install 'vramplan[ray]'`.") from error

CONNECT_SECONDS = 5  # Chosen: a head node on the same network answers at once.
DESCRIBE_SECONDS = 120  # Chosen: a node may have to start Python and torch from a cold disk.


@dataclass(frozen=True)
class _RayNode:
    id: str
    address: str
    cpus: int
    devices: int

    @property
    def placement(self) -> Any:
        """Ray's rule for this node: strict, so that its actors fail when it is lost, not wait."""
        return NodeAffinitySchedulingStrategy(self.id, soft=False)


class RayPool:
    """A `Pool` of actors. `cpu_workers` is the CPU actors a node; without GPUs, one by default.

    The actors belong to this process, so Ray ends them when it dies.
    """

    def __init__(self, address: str, cpu_workers: int | None = None) -> None:
        self._connection = ExitStack()
        if not ray.is_initialized():
            with ExitStack() as connection:
                # Ray tells of a lost node on stdout, which is for results.
                connection.enter_context(redirect_stdout(sys.stderr))
                _connect(address)
                connection.callback(ray.shutdown)
                self._connection = connection.pop_all()
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}
        alive = [node for node in ray.nodes() if node["Alive"]]
        self._on_gpus = cpu_workers is None and any("GPU" in node["Resources"] for node in alive)
        self._nodes = [
            _RayNode(
                id=node["NodeID"],
                address=node["NodeManagerAddress"],
                cpus=int(node["Resources"].get("CPU", 0)),
                devices=int(node["Resources"]["GPU"]) if self._on_gpus else cpu_workers or 1,
            )
            for node in alive
            if node["Resources"].get("GPU" if self._on_gpus else "CPU", 0) >= 1
        ]
        kind = "cuda" if self._on_gpus else "cpu"
        self.device_names = [
            f"{node.address} {kind}:{index}"
            for node in self._nodes
            for index in range(node.devices)
        ]

    def describe(self, memory_mib: int | None) -> Hardware:
        """The hardware of the least node: every actor gets the settings that are planned for it."""
        if not self._nodes:
            raise InputError("The Ray cluster has no node with a CPU or a GPU. Add one.")
        task = ray.remote(num_cpus=0, num_gpus=int(self._on_gpus), max_calls=1)(local_hardware)
        calls = [
            task.options(scheduling_strategy=node.placement).remote(
                "0" if self._on_gpus else f"cpu:{node.devices}", memory_mib
            )
            for node in self._nodes
        ]
        try:
            described: list[Hardware] = ray.get(calls, timeout=DESCRIBE_SECONDS)
        except ray.exceptions.RayError as error:
            raise RunError(
                f"A node of the cluster did not describe its devices ({_last_line(error)}). Each "
                "needs a free device, and this version of vramplan installed."
            ) from error
        least = min(described, key=lambda hardware: hardware.capacity_mib)
        self._cap_mib = least.memory_mib
        self._reserve_mib = driver_reserve_mib(least) if self._on_gpus else 0
        return least.replace(
            gpu_count=min(node.devices for node in self._nodes), nodes=1, devices=()
        )

    def arrange(self, devices_per_replica: int) -> int:
        self._devices_per_replica = devices_per_replica
        self._seats: list[tuple[_RayNode, int]] = []  # A worker's node and first device.
        first_device = 0
        for node in self._nodes:
            starts = range(0, node.devices - devices_per_replica + 1, devices_per_replica)
            self._seats += [(node, first_device + start) for start in starts]
            first_device += node.devices
        self.memory = History([0.0] * first_device)
        return len(self._seats)

    def load(self, worker: int, job: Job) -> None:
        node, _ = self._seats[worker]
        gpus = self._devices_per_replica if self._on_gpus else 0
        cpus = 0 if self._on_gpus else node.cpus // node.devices  # Ray sets the threads to match.
        seated = ray.remote(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=node.placement)
        actor = self._actors[worker] = seated(ReplicaActor).remote()
        self._calls[actor.load.remote(_with_whole_paths(job), gpus, self._cap_mib)] = worker

    def advance(self, worker: int, requests: list[Request]) -> None:
        self._calls[self._actors[worker].advance.remote(requests)] = worker

    def wait(self, timeout_seconds: float) -> list[tuple[int, Event]]:
        if not self._calls:
            time.sleep(timeout_seconds)
            return []
        calls = list(self._calls)
        ray.wait(calls, timeout=timeout_seconds)
        ready, _ = ray.wait(calls, num_returns=len(calls), timeout=0)
        return [self._receive(call) for call in ready]

    def stop(self, worker: int) -> None:
        self._calls = {call: each for call, each in self._calls.items() if each != worker}
        ray.kill(self._actors.pop(worker))

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])
        self._connection.close()

    def _receive(self, call: Any) -> tuple[int, Event]:
        worker = self._calls.pop(call)
        node, first_device = self._seats[worker]
        try:
            event, levels_mib = ray.get(call)
            # torch's counters leave out the driver's reserve.
            self._take_levels(first_device, [mib + self._reserve_mib for mib in levels_mib])
        except ray.exceptions.RayError as error:
            is_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
            event = Death(f"on {node.address}: {_last_line(error)}", out_of_memory=is_memory)
        if isinstance(event, Death):
            ray.kill(self._actors.pop(worker))
            self._take_levels(first_device, [0.0] * self._devices_per_replica)
        return worker, event

    def _take_levels(self, first_device: int, levels_mib: list[float]) -> None:
        self.memory.current_mib[first_device : first_device + len(levels_mib)] = levels_mib
        self.memory.add(self.memory.current_mib)


def join_cluster(
    address: str, cpu_workers: int | None, memory_mib: int | None
) -> tuple[RayPool, Hardware]:
    """The cluster's pool, and the hardware of one node to plan for."""
    pool = RayPool(address, cpu_workers)
    try:
        return pool, pool.describe(memory_mib)
    except BaseException:
        pool.close()
        raise


def _connect(address: str) -> None:
    try:
        if address != "auto":
            # Ray itself would keep trying for minutes.
            target = urlsplit(address if "://" in address else f"//{address}")
            if not target.hostname or not target.port:
                raise ValueError("it is neither HOST:PORT nor auto")
            socket.create_connection((target.hostname, target.port), CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address} ({_last_line(error)}). Give the address "
            "that `ray start --head` printed, and run on one of the cluster's nodes."
        ) from error


def _with_whole_paths(job: Job) -> Job:
    """The job with absolute paths, since actors do not start in this process's folder."""

    def whole(model: str) -> str:
        folder = Path(model).expanduser()
        return str(folder.absolute()) if folder.is_dir() else model

    moved = Job(job.kind, whole(job.model), job.framework, shape=job.shape, **job.given)
    return moved.replace(adapter=job.settings.adapter and whole(job.settings.adapter))


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()[:200]
