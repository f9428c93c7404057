"""A job as the flags of `vllm serve`."""

from collections.abc import Mapping
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.frameworks.vllm.settings import server_defaults
from vramplan.launch.keys import shell_text, written

MODEL_KEYS = ()


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    job = job.unless_given(server_defaults(job, hardware))
    # A quantised checkpoint names its own method.
    flags = written(job, {} if job.shape.quantization == "none" else {"quantization": None})
    replicas = max(1, hardware.gpu_count // job.settings.rollout_tp_size)
    return flags | {"data_parallel_size": replicas}


def arguments(values: Mapping[str, Any]) -> list[str]:
    """The flags as vLLM spells them: with dashes, and negated with `--no-`."""
    words = []
    for key, value in values.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", str(value)]
    return words


def launch_text(job: Job, hardware: Hardware) -> str:
    flags = {k: v for k, v in config(job, hardware).items() if (k, v) != ("data_parallel_size", 1)}
    return shell_text(["vllm", "serve", job.model], arguments(flags))
