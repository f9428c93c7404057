"""The rules that TRL and NeMo RL both keep."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.frameworks.trainer.batch import generated_completions, step_examples
from vramplan.frameworks.trainer.recipe import colocates_vllm, sequence_tokens
from vramplan.memory import inference


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    micro, gpus = settings.actor_micro_batch, hardware.gpu_count
    examples, accumulation = step_examples(job, hardware), settings.gradient_accumulation_steps
    factors = f"micro-batch {micro} x {gpus} GPUs"
    if examples % (micro * gpus):
        yield (
            f"The effective batch of {examples} is no multiple of {factors}. Choose a micro-batch "
            "and a GPU count whose product divides it."
        )
    elif accumulation and accumulation * micro * gpus != examples:
        yield (
            f"gradient_accumulation_steps {accumulation} x {factors} is not the effective batch "
            f"of {examples}. Leave the accumulation out, and it is derived."
        )
    if job.kind == "grpo":
        yield from _generation_problems(job, hardware)
    if settings.bf16 and settings.fp16:
        yield "bf16 and fp16 are both on. Keep one."


def _generation_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    generated, samples = generated_completions(job, hardware), job.settings.rollout_n
    if samples < 2:
        yield "GRPO compares the completions of a prompt: generate at least 2 for each."
    if generated % samples:
        yield (
            f"The {generated} completions generated together are no multiple of the {samples} "
            "for each prompt. Change the batch or the number of generations."
        )
    if colocates_vllm(job):
        if hardware.is_cpu:
            yield "A colocated vLLM needs GPUs. Give --gpu."
        request_tokens = job.settings.max_model_len or sequence_tokens(job)
        yield from inference.problems(job, hardware, request_tokens)
