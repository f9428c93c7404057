"""`vramplan devices`: what this machine offers, as the other commands will see it."""

import dataclasses
import os
from typing import Any

import click

from vramplan.cli import render
from vramplan.cli.options import json_option
from vramplan.cli.render import say
from vramplan.core import MIB, format_mib

_COUNTERS = {"nvml": "NVML", "sysfs": "sysfs", "torch": "torch's counters"}


@click.command("devices")
@json_option
def command(as_json: bool) -> None:
    """Show the GPUs, cores and memory that this process may use.

    \b
    Example:
      CUDA_VISIBLE_DEVICES=2,3 vramplan devices
    """
    found = _survey()
    if as_json:
        render.print_json(found)
    else:
        _print(found)


def _survey() -> dict[str, Any]:
    from vramplan.devices import discovery, host, local, nvml, software, torch_counters

    gpus = discovery.visible_gpus()
    return {
        "gpus": [
            {"index": index, "card": local.card_of(gpu).name, **dataclasses.asdict(gpu)}
            for index, gpu in enumerate(gpus)
        ],
        "torch_problem": torch_counters.first_gpus_problem() if gpus else None,
        "driver": nvml.driver_version(),
        "variables": {k: os.environ[k] for k in discovery.ORDER_VARIABLES if k in os.environ},
        "cpu": {
            "cores": host.cpu_count(),
            "total_mib": host.memory_bytes() // MIB,
            "available_mib": host.available_memory_bytes() // MIB,
        },
        "packages": software.package_versions(),
    }


def _print(found: dict[str, Any]) -> None:
    if found["gpus"]:
        say(render.table([_gpu_row(gpu) for gpu in found["gpus"]]))
        if found["torch_problem"]:
            say(found["torch_problem"], style="bold")
    else:
        reason = "" if found["driver"] else " (no NVIDIA driver, and no other card that torch sees)"
        say(f"No GPU is visible{reason}.")
        say("The built-in jobs will use the CPU; plan other jobs with --gpu CARD.")
    for name, value in found["variables"].items():
        say(f"{name}={value}")
    cpu = found["cpu"]
    say(
        f"\nCPU: {cpu['cores']} cores, {format_mib(cpu['available_mib'])} of "
        f"{format_mib(cpu['total_mib'])} available"
    )
    driver = {"NVIDIA driver": found["driver"]} if found["driver"] else {}
    versions = (f"{name} {version}" for name, version in (driver | found["packages"]).items())
    say(f"Software: {', '.join(versions)}")


def _gpu_row(gpu: dict[str, Any]) -> dict[str, object]:
    held = "unknown" if gpu["counter"] == "torch" else format_mib(gpu["occupied_mib"])
    return {
        "GPU": gpu["index"],
        "name": gpu["name"],
        "planned as": gpu["card"],
        "memory": format_mib(gpu["total_mib"]),
        "held by others": held,
        "read through": _COUNTERS[gpu["counter"]],
        "id": gpu["selector"],
    }
