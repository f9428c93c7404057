"""Which GPUs train and which generate, and what one pass of a job holds."""

import math

from vramplan.core import Hardware, Job
from vramplan.core.settings.declare import RL
from vramplan.core.units import round_up
from vramplan.frameworks.axes import batch_multiple
from vramplan.frameworks.trainer import recipe
from vramplan.memory.parallel import ParallelLayout


def training_gpus(job: Job, hardware: Hardware) -> int:
    return max(1, hardware.gpu_count - job.settings.rollout_gpus)


def training_pool(job: Job, hardware: Hardware) -> Hardware:
    return pool_of(hardware, training_gpus(job, hardware))


def generation_pool(job: Job, hardware: Hardware) -> Hardware:
    return pool_of(hardware, job.settings.rollout_gpus or hardware.gpu_count)


def pool_of(hardware: Hardware, gpus: int) -> Hardware:
    if gpus == hardware.gpu_count:
        return hardware
    nodes, rest = divmod(gpus, hardware.gpus_per_node)
    return hardware.replace(gpu_count=gpus, nodes=1 if rest else nodes, devices=())


def parallel_layout(job: Job, hardware: Hardware) -> ParallelLayout:
    return ParallelLayout.of(job.settings, training_gpus(job, hardware))


def generated_completions(job: Job) -> int:
    """Of one round of generation; in a job that generates none, the examples of a step."""
    settings = job.settings
    return (settings.train_batch_size or 1) * (settings.rollout_n if job.kind in RL else 1)


def step_examples(job: Job) -> int:
    """`policy.train_global_batch_size`."""
    return job.settings.completions_per_step or generated_completions(job)


def micro_batches(job: Job, hardware: Hardware) -> int:
    """Of one optimizer step, in one data-parallel group."""
    one_pass = job.settings.actor_micro_batch * parallel_layout(job, hardware).data
    return max(1, step_examples(job) // one_pass)


def row_tokens(job: Job) -> int:
    """The longest row of a pass. In RL that is the cap: an environment may add turns."""
    settings = job.settings
    if job.kind in RL:
        return settings.max_model_len or settings.max_prompt_length + settings.max_response_length
    return recipe.sequence_tokens(job)


def pass_tokens(job: Job, examples: int) -> int:
    """Of a pass over that many examples, of which a pair is two rows."""
    return examples * recipe.example_rows(job) * row_tokens(job)


def training_tokens(job: Job, hardware: Hardware) -> int:
    settings, share = job.settings, step_examples(job) / parallel_layout(job, hardware).data
    return _filled(job, settings.actor_micro_batch, settings.train_mb_tokens, share)


def scoring_tokens(job: Job, hardware: Hardware) -> int:
    share = generated_completions(job) / parallel_layout(job, hardware).data
    return _filled(job, scoring_rows(job), job.settings.logprob_mb_tokens, share)


def _filled(job: Job, examples: int, budget: int | None, group_examples: float) -> int:
    """A budget follows the cap, and is filled however short the rows, while a group has any."""
    if job.settings.token_batching == "none":
        return pass_tokens(job, examples)
    cap = row_tokens(job) if job.kind in RL else job.settings.max_length
    return min(budget or examples * cap, pass_tokens(job, math.ceil(group_examples)))


def scoring_rows(job: Job) -> int:
    return job.settings.rollout_logprob_micro_batch or job.settings.actor_micro_batch


def padding_multiple(job: Job) -> int:
    """What a sequence's length must be a multiple of, to split over its GPUs."""
    settings = job.settings
    context = 2 * settings.train_cp_size if settings.train_cp_size > 1 else 1
    partner = 2 * settings.partner_cp_size if settings.partner_cp_size > 1 else 1
    return math.lcm(context * settings.train_tp_size, partner * settings.partner_tp_size)


def with_fixed_batch(job: Job, hardware: Hardware) -> Job:
    """A default batch is rounded up to split over the GPUs that train."""
    if "train_batch_size" not in job.given:
        multiple = batch_multiple(job, training_pool(job, hardware))
        job = job.replace(train_batch_size=round_up(job.settings.train_batch_size or 1, multiple))
    is_whole = job.kind in RL and step_examples(job) == generated_completions(job)
    return job.replace(completions_per_step=None) if is_whole else job
