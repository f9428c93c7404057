"""What `vllm serve` refuses, whatever the memory."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.memory import inference


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    return inference.problems(job, hardware, job.settings.max_model_len or 0)
