"""What `vllm serve` refuses, whatever the memory."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.frameworks.vllm.settings import server_defaults
from vramplan.memory import inference
from vramplan.memory.inference_release import Release, batch_defaults


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    job = job.unless_given(server_defaults(job, hardware))
    settings, vllm = job.settings, Release.of(job, hardware)
    yield from inference.problems(job, hardware, settings.max_model_len or 0)
    if (settings.quantization or job.shape.quantization) == "nf4" and not vllm.has_bitsandbytes:
        yield (
            "vLLM has no bitsandbytes of its own from 0.28. Use quantization=fp8, or an AWQ or "
            "GPTQ checkpoint."
        )
    if job.shape.quantization == "mxfp4" and not hardware.card.bf16:
        yield f"vLLM runs MXFP4 from Ampere on, and not on the {hardware.card.name}."
    prompt_tokens = settings.max_model_len or job.shape.max_positions or 0
    usual_tokens = batch_defaults(job, hardware, is_server=True)["max_num_batched_tokens"]
    if vllm.is_v0 and settings.max_num_batched_tokens < prompt_tokens <= usual_tokens:
        yield (
            f"This vLLM takes a prompt in one pass, so max_num_batched_tokens "
            f"({settings.max_num_batched_tokens}) must be at least max_model_len ({prompt_tokens})."
        )
