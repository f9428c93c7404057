"""The rules that TRL and LLaMA-Factory both keep."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.frameworks.trainer.batch import generated_completions, step_examples
from vramplan.frameworks.trainer.recipe import colocates_vllm, quantization, request_tokens
from vramplan.frameworks.trainer.write_sharding import can_ask_for_fsdp2, is_configured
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


def trainer_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    """Those of transformers' own trainer."""
    settings = job.settings
    strategy, stored = settings.strategy, quantization(job)
    is_fsdp = strategy.startswith("fsdp")
    if stored != "none" and not settings.lora_rank:
        yield "Quantised weights cannot be trained. Add an adapter (lora_rank) or load them plain."
    if stored == "int8" and is_fsdp:
        yield "FSDP fails on 8-bit weights. Set quantization=nf4, or strategy=ddp."
    if settings.attn_implementation == "flash_attention_2" and not hardware.card.bf16:
        yield "FlashAttention 2 needs Ampere or later. Set attn_implementation=sdpa."
    if strategy == "megatron":
        yield f"Megatron is not planned under {job.framework}. Set strategy=fsdp2."
    if strategy == "fsdp2" and not (can_ask_for_fsdp2(job) or is_configured(job)):
        yield "Before transformers 5, only accelerate's config turns FSDP2 on. Set strategy=fsdp."
    if is_fsdp and hardware.gpu_count == 1:
        yield "FSDP needs more than one GPU. Set strategy=ddp, or add GPUs."
    if hardware.is_cpu and strategy != "ddp":
        yield f"{strategy} needs GPUs. Set strategy=ddp."
    if settings.parameter_offload and not (is_fsdp or strategy == "zero3"):
        yield "Only FSDP and ZeRO-3 offload parameters. Set strategy=fsdp2 or zero3."
    can_offload_optimizer = strategy.startswith("zero") or (is_fsdp and settings.parameter_offload)
    if settings.optimizer_offload and not can_offload_optimizer:
        yield (
            "Only ZeRO offloads the optimizer alone. Set strategy=zero2, or offload FSDP's "
            "parameters too."
        )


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
        yield from inference.problems(job, hardware, request_tokens(job))
