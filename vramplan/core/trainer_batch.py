"""The batch of a TRL or NeMo RL job, however it was given, and the rules that it must keep.

An example is a pair for DPO and RM, a sequence for SFT and a completion for GRPO. TRL has no key
for the effective batch: it is micro-batch x accumulation x GPUs, 8 x 1 x GPUs by default.
"""

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job


def step_examples(job: Job, hardware: Hardware) -> int:
    """The effective batch: examples for each optimizer step, over all GPUs."""
    settings = job.settings
    if settings.completions_per_step:
        return settings.completions_per_step
    one_pass = settings.actor_micro_batch * hardware.gpu_count
    accumulation = settings.gradient_accumulation_steps
    if job.kind != "grpo":
        return settings.train_batch_size or one_pass * (accumulation or 1)
    if settings.train_batch_size:
        return settings.train_batch_size * settings.rollout_n
    return one_pass * (accumulation or 1)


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


def pin_batch(job: Job, hardware: Hardware) -> Job:
    """The same job in terms that stay true when the micro-batch or the GPU count changes."""
    examples = step_examples(job, hardware)
    if job.kind != "grpo":
        return job.replace(train_batch_size=examples)
    generated = generated_completions(job, hardware)
    prompts, leftover = divmod(generated, job.settings.rollout_n)
    if job.framework == "trl":
        job = job.replace(
            steps_per_generation=None, generation_batch_size=generated if leftover else None
        )
    return job.replace(
        train_batch_size=None if leftover else prompts,
        completions_per_step=examples if leftover or examples != generated else None,
    )


def batch_problems(job: Job, hardware: Hardware) -> list[str]:
    settings = job.settings
    micro, gpus = settings.actor_micro_batch, hardware.gpu_count
    examples, accumulation = step_examples(job, hardware), settings.gradient_accumulation_steps
    factors = f"micro-batch {micro} x {gpus} GPUs"
    problems = []
    if examples % (micro * gpus):
        problems.append(
            f"The effective batch of {examples} is no multiple of {factors}. Choose a micro-batch "
            "and a GPU count whose product divides it."
        )
    elif accumulation and accumulation * micro * gpus != examples:
        problems.append(
            f"gradient_accumulation_steps {accumulation} x {factors} is not the effective batch "
            f"of {examples}. Leave the accumulation out, and it is derived."
        )
    if job.kind == "grpo":
        problems += _generation_problems(job, hardware)
    return problems


def _generation_problems(job: Job, hardware: Hardware) -> list[str]:
    settings = job.settings
    generated, samples = generated_completions(job, hardware), settings.rollout_n
    one_pass = settings.actor_micro_batch * hardware.gpu_count
    examples = step_examples(job, hardware)
    rules = [
        (
            samples < 2,
            "GRPO compares the completions of a prompt: generate at least 2 for each.",
        ),
        (
            generated % samples,
            f"The {generated} completions generated together are no multiple of the {samples} "
            "for each prompt. Change the batch or the number of generations.",
        ),
    ]
    if job.framework == "trl":
        rules.append(
            (
                generated != examples and generated % one_pass,
                f"The generation batch of {generated} is no multiple of micro-batch x GPUs "
                f"({one_pass}). Choose a micro-batch that divides it.",
            )
        )
    else:
        logprob_micro = settings.rollout_logprob_micro_batch or settings.actor_micro_batch
        rules += [
            (
                generated % examples,
                f"policy.train_global_batch_size ({examples}) must divide the {generated} "
                "completions of a step.",
            ),
            (
                generated % (logprob_micro * hardware.gpu_count),
                f"The {generated} completions of a step are no multiple of log-prob batch "
                f"{logprob_micro} x {hardware.gpu_count} GPUs. Choose one that divides them.",
            ),
        ]
    return [message for is_broken, message in rules if is_broken]
