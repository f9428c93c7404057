"""A server's start-up is its whole trial: it profiles the widest pass and allocates the KV pool."""

from pathlib import Path
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.launch.command import command_of
from vramplan.launch.logs.stream import matching_lines

STEPS = 0

_TRIAL_NAME = "vramplan-trial"


def config(job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
    """The name is echoed in the log as proof; on loopback no client meets the trial."""
    return {"host": "127.0.0.1", "served_model_name": _TRIAL_NAME}


def doubt(job: Job, log: Path, scratch: Path) -> str | None:
    lines = list(matching_lines(log, (_TRIAL_NAME, "startup complete", "Starting vLLM")))
    if not any(map(command_of(job).is_ready, lines)):
        return "the log does not show that the server came up"
    if not any(_TRIAL_NAME in line for line in lines):
        return 'the log does not show the trial\'s flags; end the `vllm serve` command with "$@"'
    return None


def timed(job: Job, hardware: Hardware, log: Path, scratch: Path) -> None:
    """The server gets no request."""
