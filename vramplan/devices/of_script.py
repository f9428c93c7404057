"""Which of this machine's devices a running script trains on."""

from collections.abc import Mapping
from typing import Any

from vramplan.core import CannotJudgeError
from vramplan.devices.discovery import known_gpus


def devices_of(script: Mapping[str, Any]) -> str:
    """As `--devices` names them, from a description that `steering.describe` made."""
    count, kind = script["local_processes"], script["device"]
    if kind == "cpu":
        return f"cpu:{count}"
    if kind != "cuda":
        raise CannotJudgeError(f"The script trains on {kind}, which is not modelled.")
    entries = [entry.strip() for entry in (script["visible_devices"] or "").split(",")]
    named = [
        index
        for entry in filter(None, entries[:count])
        for index, gpu in enumerate(known_gpus())
        if entry == str(gpu.ordinal) or gpu.selector.startswith(entry)
    ]
    # A launcher may show each process only its own.
    return ",".join(map(str, named if len(named) == count else range(count)))
