"""An SFT job as the update of an RL job, whose one sample of each prompt is a whole row."""

from functools import lru_cache

from vramplan.core import Job, ModelShape, Tuning

_ALWAYS_TAKEN = ("train_batch_size", "actor_micro_batch", "ppo_max_token_len_per_gpu")


def is_padded(job: Job) -> bool:
    """Whether every row takes `max_length`. The older trainer packs only rows that it splits."""
    return job.settings.fsdp_sft_trainer and job.settings.sequence_parallel_size == 1


def as_actor(job: Job) -> Job:
    return _as_actor(job, job.shape)


@lru_cache(maxsize=256)
def _as_actor(job: Job, shape: ModelShape) -> Job:
    """The prompt is a row's first token."""
    settings = job.settings
    longest: float = settings.max_length
    mean = longest
    if not is_padded(job):
        longest = min(longest, settings.longest_length or longest)
        mean = min(longest, settings.mean_length or longest)
    actor = Job("grpo", job.model, job.framework, shape=shape)
    own = {name: value for name, value in job.given.items() if actor.applies(name)}
    own |= {name: getattr(settings, name) for name in _ALWAYS_TAKEN}
    lengths: Tuning = {"max_prompt_length": 1, "mean_prompt_length": 1, "assume_lengths": "cap"}
    lengths |= {
        "max_response_length": max(1, longest - 1),
        "mean_response_length": max(1, mean - 1),
    }
    return actor.replace(**own | lengths, rollout_n=1, use_kl_reference=False)
