"""The lengths of sequences that rules, search spaces and the roofline share."""

from vramplan.core import Job
from vramplan.core.settings.declare import RL


def cap_tokens(job: Job) -> int:
    """The longest sequence that an RL job may meet."""
    return job.settings.max_prompt_length + job.settings.max_response_length


def response_tokens(job: Job) -> float:
    return job.settings.mean_response_length or job.settings.max_response_length


def mean_tokens(job: Job) -> float:
    """The usual sequence; the cap where that is not known."""
    settings = job.settings
    if job.kind in RL:
        return (settings.mean_prompt_length or settings.max_prompt_length) + response_tokens(job)
    return min(settings.mean_length or settings.max_length, settings.max_length)
