"""The user's own command: whether overrides can be appended to it, and how it is measured."""

import shutil
from collections.abc import Sequence

from vramplan.core import Hardware, InputError, Plan
from vramplan.devices import Monitor
from vramplan.launch.command import command_of
from vramplan.launch.forwarding import refusal, trace_command
from vramplan.prober.ways import Way, way_of

# Each hands the job to a scheduler or a daemon: the program, then words that must follow it.
_DETACHING = (
    "sbatch",
    "qsub",
    "bsub",
    "condor_submit",
    "kubectl apply",
    "kubectl create",
    "sky launch",
    "sky exec",
    "ray job submit --no-wait",
    "docker run -d",
    "docker run --detach",
    "tmux new",
    "tmux new-session",
    "screen -dm",
    "screen -dmS",
)
_WRAPPERS = ("env", "nohup", "nice", "time", "exec", "sudo", "command", "setsid")


def check_command(plan: Plan, command: Sequence[str]) -> Way:
    """How its settings reach it. Raises InputError if it could be neither steered nor stopped."""
    job = plan.job
    command_of(job)
    if not command:
        raise InputError(
            f"{job.kind} runs in {job.framework}, so it needs your own command after two dashes: "
            "`vramplan probe plan.yaml -- bash train.sh`."
        )
    check_stoppable(command)
    way = way_of(plan, command)
    if way is not Way.INSIDE and (reason := refusal(command)):
        raise InputError(reason)
    return way


def check_stoppable(command: Sequence[str]) -> None:
    if isinstance(command, str):
        raise InputError("Give the command as a list of arguments: ['bash', 'train.sh'].")
    if launcher := _detaching_launcher(command):
        raise InputError(
            f"`{launcher}` starts the job somewhere that vramplan can neither measure nor stop. "
            "Run vramplan inside the allocation or container instead: in the batch script, write "
            "`vramplan probe plan.yaml -- bash train.sh`."
        )
    if shutil.which(command[0]) is None:
        raise InputError(
            f"Cannot start {command[0]}: there is no such program, or it is not executable. "
            "For a script, write `-- bash train.sh`."
        )


def trainers_in_tree(hardware: Hardware) -> int:
    """The number of workers in one reading. On the CPU, one process tree holds them all."""
    return hardware.gpus_per_node if hardware.is_cpu else 1


def trainer_monitor(hardware: Hardware, *, enforce: bool) -> Monitor:
    if hardware.is_cpu:
        tree_mib = hardware.capacity_mib * trainers_in_tree(hardware)
        hardware = hardware.replace(gpu_count=1, nodes=1, devices=("cpu",), memory_mib=tree_mib)
    return Monitor(hardware, enforce=enforce)


def _detaching_launcher(command: Sequence[str]) -> str | None:
    """A launcher that detaches the job, in the command itself or in a script that it runs."""
    try:
        calls = [[each.text for each in call.arguments] for call in trace_command(command).calls]
    except InputError:
        calls = []
    for words in (command, *calls):
        names = [word.rpartition("/")[2] for word in words if "=" not in word]
        program, *rest = [name for name in names if name not in _WRAPPERS] or [""]
        for launcher in _DETACHING:
            name, *needed = launcher.split()
            if program == name and set(needed) <= set(rest):
                return launcher
    return None
