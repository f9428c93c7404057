"""The arithmetic of batches and lengths that rules, search spaces and the roofline share."""

import math

from vramplan.core.job import Job
from vramplan.core.settings.declare import RL


def sequences_per_step(job: Job) -> int:
    """verl's samples in one step, over all GPUs."""
    return job.settings.train_batch_size * job.settings.rollout_n


def sequences_per_update(job: Job) -> int:
    """The same for one optimizer step: verl may take several for each batch of rollouts."""
    mini_batch = job.settings.ppo_mini_batch_size
    return mini_batch * job.settings.rollout_n if mini_batch else sequences_per_step(job)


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


def divisors(count: int, at_most: int) -> list[int]:
    return [size for size in range(1, min(count, at_most) + 1) if count % size == 0]


def batch_sizes(count: int, at_most: int) -> list[int]:
    """Divisors of `count`: every power of two, and others where they are a real step up."""
    sizes: list[int] = []
    for size in divisors(count, max(1, at_most)):
        is_power_of_two = size.bit_count() == 1
        if is_power_of_two or size >= 1.4 * sizes[-1]:
            sizes.append(size)
    return sizes


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
