"""The batch of a TRL or LLaMA-Factory job, however it was given.

An example is a pair for DPO and RM, a sequence for SFT and a completion for GRPO. They have no
key for the effective batch: it is micro-batch x accumulation x GPUs, 8 x 1 x GPUs by default.
"""

import math

from vramplan.core import Hardware, Job


def step_examples(job: Job, hardware: Hardware) -> int:
    """The effective batch: examples for each optimizer step, over all GPUs."""
    settings = job.settings
    if settings.completions_per_step:
        return settings.completions_per_step
    if settings.train_batch_size:
        return settings.train_batch_size * (settings.rollout_n if job.kind == "grpo" else 1)
    one_pass = settings.actor_micro_batch * hardware.gpu_count
    return one_pass * (settings.gradient_accumulation_steps or 1)


def accumulation_steps(job: Job, hardware: Hardware) -> int:
    one_pass = job.settings.actor_micro_batch * hardware.gpu_count
    return max(1, step_examples(job, hardware) // one_pass)


def generated_completions(job: Job, hardware: Hardware) -> int:
    """GRPO's completions of one round of generation, over all GPUs."""
    settings = job.settings
    if settings.generation_batch_size:
        return settings.generation_batch_size
    if settings.steps_per_generation:
        return settings.actor_micro_batch * hardware.gpu_count * settings.steps_per_generation
    if settings.train_batch_size:
        return settings.train_batch_size * settings.rollout_n
    return step_examples(job, hardware)


def epoch_steps(job: Job, hardware: Hardware, rows: int) -> int | None:
    """A last short batch makes a step, but GRPO generates only for whole ones."""
    settings = job.settings
    if settings.packing:
        return None
    if job.kind == "grpo":
        generated = generated_completions(job, hardware)
        rounds = rows * settings.rollout_n // generated
        rows = rounds * generated * (settings.num_iterations or 1)
    return math.ceil(rows / step_examples(job, hardware))


def pin_batch(job: Job, hardware: Hardware) -> Job:
    """The same job in terms that stay true when the micro-batch or the GPU count changes."""
    examples = step_examples(job, hardware)
    if job.kind != "grpo":
        return job.replace(train_batch_size=examples)
    generated = generated_completions(job, hardware)
    prompts, leftover = divmod(generated, job.settings.rollout_n)
    return job.replace(
        steps_per_generation=None,
        generation_batch_size=generated if leftover else None,
        train_batch_size=None if leftover else prompts,
        completions_per_step=examples if leftover or examples != generated else None,
    )
