"""The combinations of settings that TRL refuses, at launch or once a step runs."""

from collections.abc import Iterator

from vramplan.core import CannotJudgeError, Hardware, Job
from vramplan.frameworks.trainer import rules as shared
from vramplan.frameworks.trainer.batch import generated_completions, step_examples
from vramplan.frameworks.trainer.recipe import colocates_vllm, mixed_precision, quantization
from vramplan.frameworks.trl import history
from vramplan.frameworks.trl.releases import adapts_experts
from vramplan.memory.weights import stored_dtype


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    strategy, stored = settings.strategy, quantization(job)
    is_fsdp, has_engine = strategy.startswith("fsdp"), colocates_vllm(job)
    if job.kind == "grpo" and history.release_of(job) < (0, 15):
        raise CannotJudgeError("Before TRL 0.15, GRPO's batch counts prompts: not modelled.")
    yield from shared.problems(job, hardware)
    yield from shared.trainer_problems(job, hardware)
    if adapts_experts(job) and job.given.get("lora_dropout"):
        yield "PEFT's adapters on experts take no dropout. Set lora_dropout=0."
    if settings.load_in_4bit and settings.load_in_8bit:
        yield "Load in 4 bits or in 8, not both."
    if stored == "int8" and has_engine:
        yield "TRL cannot send 8-bit weights to vLLM. Use 4 bits, or none."
    if settings.activation_offload and (job.kind == "grpo" or hardware.is_cpu):
        yield "TRL offloads activations only from a GPU, and not for GRPO. Turn it off."
    if is_fsdp and settings.lora_rank and stored == "none" and settings.precompute_ref_log_probs:
        yield (
            "Under FSDP with an adapter, TRL's precompute runs before the model is on the GPU. "
            "Use `vramplan run precompute`, or turn precompute_ref_log_probs off."
        )
    trains_16_bits = strategy == "ddp" and not settings.lora_rank and stored_dtype(job) != "float32"
    if trains_16_bits and mixed_precision(job, hardware) == "fp16":
        yield "fp16 training cannot unscale the gradients of 16-bit weights. Set dtype=float32."
    if settings.generation_batch_size and settings.steps_per_generation:
        yield "Give generation_batch_size or steps_per_generation, not both."
    if has_engine and 0 < (settings.max_model_len or 0) <= settings.max_response_length:
        yield (
            f"vllm_max_model_length ({settings.max_model_len}) leaves no room for a prompt beside "
            f"a completion of {settings.max_response_length} tokens. Raise it."
        )
    if job.kind == "grpo":
        generated = generated_completions(job, hardware)
        one_pass = settings.actor_micro_batch * hardware.gpu_count
        if generated != step_examples(job, hardware) and generated % one_pass:
            yield (
                f"The generation batch of {generated} is no multiple of micro-batch x GPUs "
                f"({one_pass}). Choose a micro-batch that divides it."
            )
