"""A job as the flags of `vllm serve`."""

import re
from pathlib import Path
from typing import Any

from vramplan.core import dialects
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.frameworks.launch_text import flag_arguments, shell_text
from vramplan.frameworks.logs import matching_lines
from vramplan.frameworks.vllm.flags import QUANTIZATIONS

TRIAL_STEPS = 0
"""Start-up is the whole trial: it profiles the widest pass and allocates the KV pool."""

_TRIAL_NAME = "vramplan-trial"
_READY = re.compile(r"Application startup complete|Starting vLLM (?:API )?server")
_QUANTIZATION_FLAGS = {ours: flag for flag, ours in QUANTIZATIONS.items()}


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    values = job.to_dict()
    spelled = dialects.keys("serve", "vllm")
    flags = {own[0]: values[name] for name, own in spelled.items() if name in values}
    flags = {key: value for key, value in flags.items() if value != "auto"}
    if "enforce_eager" not in job.given:
        del flags["enforce_eager"]
    if (replicas := hardware.gpu_count // job.settings.rollout_tp_size) > 1:
        flags["data_parallel_size"] = replicas
    method = job.settings.quantization
    if method in _QUANTIZATION_FLAGS and job.shape.quantization == "none":
        flags["quantization"] = _QUANTIZATION_FLAGS[method]
    if job.settings.trust_remote_code:
        flags["trust_remote_code"] = True
    return flags


def overrides(job: Job, hardware: Hardware) -> list[str]:
    flags = config(job, hardware).items()
    return [item for key, value in flags for item in flag_arguments(key, value, "vllm")]


def launch_text(job: Job, hardware: Hardware) -> str:
    return shell_text(["vllm", "serve", job.model], overrides(job, hardware))


def trial_overrides(job: Job, hardware: Hardware, scratch: Path) -> list[str]:
    """The name is echoed in the log as proof; on loopback no client meets the trial."""
    return [*overrides(job, hardware), "--host", "127.0.0.1", "--served-model-name", _TRIAL_NAME]


def is_ready(line: str) -> bool:
    """A server never exits, so its trial ends at this line."""
    return bool(_READY.search(line))


def trial_doubt(job: Job, log: Path, scratch: Path) -> str | None:
    lines = list(matching_lines(log, (_TRIAL_NAME, "startup complete", "Starting vLLM")))
    if not any(map(is_ready, lines)):
        return "the log does not show that the server came up"
    if not any(_TRIAL_NAME in line for line in lines):
        return 'the log does not show the trial\'s flags; end the `vllm serve` command with "$@"'
    return None
