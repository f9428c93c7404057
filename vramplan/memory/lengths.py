"""The lengths of sequences that rules, search spaces and times share."""

from vramplan.core import Job
from vramplan.core.settings.declare import RL
from vramplan.core.step import AssumedLength


def cap_tokens(job: Job) -> int:
    """The longest sequence that an RL job may meet."""
    return job.settings.max_prompt_length + job.settings.max_response_length


def prompt_tokens(job: Job) -> float:
    return job.settings.mean_prompt_length or job.settings.max_prompt_length


def response_tokens(job: Job) -> float:
    return job.settings.mean_response_length or job.settings.max_response_length


def mean_tokens(job: Job) -> float:
    """The usual sequence; the cap where that is not known."""
    settings = job.settings
    if job.kind in RL:
        return prompt_tokens(job) + response_tokens(job)
    return min(settings.mean_length or settings.max_length, settings.max_length)


def assumed_lengths(job: Job) -> dict[str, AssumedLength]:
    """The means that `mean_tokens` takes at their caps. Packed rows are always full."""
    settings = job.settings
    caps = {} if settings.packing else {"mean_length": settings.max_length}
    if job.kind in RL:
        caps = {
            "mean_prompt_length": settings.max_prompt_length,
            "mean_response_length": settings.max_response_length,
        }
    return {name: AssumedLength(cap, cap) for name, cap in caps.items() if name not in job.given}
