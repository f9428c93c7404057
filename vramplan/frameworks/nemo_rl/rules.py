"""The combinations of settings that NeMo RL refuses, at launch or once a step runs."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.frameworks.trainer import rules as shared
from vramplan.frameworks.trainer.batch import generated_completions, step_examples
from vramplan.frameworks.trainer.recipe import quantization, sequence_tokens


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings, longest = job.settings, sequence_tokens(job)
    budgets = (settings.train_mb_tokens, settings.logprob_mb_tokens)
    yield from shared.problems(job, hardware)
    if hardware.is_cpu:
        yield "NeMo RL needs GPUs. Give --gpu."
    if not settings.strategy.startswith("fsdp"):
        yield f"NeMo RL's DTensor back end always shards with FSDP2, not {settings.strategy}."
    if quantization(job) != "none":
        yield "NeMo RL has no QLoRA. Use --for trl, or plain weights."
    if settings.parameter_offload and hardware.gpu_count == 1:
        yield "NeMo RL refuses cpu_offload on one GPU. Turn it off, or add GPUs."
    offloads_optimizer_alone = settings.optimizer_offload and not settings.parameter_offload
    if settings.activation_offload or offloads_optimizer_alone:
        yield (
            "NeMo RL's only offload is cpu_offload (parameter_offload), which takes the "
            "optimizer along."
        )
    if job.kind == "grpo" and not settings.free_cache_engine:
        yield "NeMo RL always puts a colocated vLLM to sleep. Leave free_cache_engine on."
    if any(budget and budget < longest for budget in budgets):
        yield f"A packing budget is below the longest sequence, {longest} tokens. Raise it."
    if job.kind == "grpo":
        yield from _step_problems(job, hardware)


def _step_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    generated, examples = generated_completions(job, hardware), step_examples(job, hardware)
    logprob_micro = job.settings.rollout_logprob_micro_batch or job.settings.actor_micro_batch
    if generated % examples:
        yield (
            f"policy.train_global_batch_size ({examples}) must divide the {generated} "
            "completions of a step."
        )
    if generated % (logprob_micro * hardware.gpu_count):
        yield (
            f"The {generated} completions of a step are no multiple of log-prob batch "
            f"{logprob_micro} x {hardware.gpu_count} GPUs. Choose one that divides them."
        )
