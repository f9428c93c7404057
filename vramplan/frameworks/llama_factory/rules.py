"""The combinations of settings that LLaMA-Factory refuses."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.frameworks.llama_factory import history, v1
from vramplan.frameworks.trainer import rules as shared
from vramplan.frameworks.trainer.recipe import quantization


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    if job.settings.v1_trainer:
        yield from v1.problems(job)
        job = v1.as_run(job, hardware)
    settings, stored = job.settings, quantization(job)
    yield from shared.problems(job, hardware)
    yield from shared.trainer_problems(history.with_libraries(job), hardware)
    if settings.lora_rank and settings.freeze_trainable_layers:
        yield "Train an adapter (lora_rank) or some layers (freeze_trainable_layers), not both."
    if settings.pure_bf16 and settings.strategy == "zero3":
        yield "LLaMA-Factory refuses pure_bf16 under ZeRO-3. Turn it off, or set strategy=zero2."
    can_be_sharded = stored == "none" or (stored == "nf4" and job.shape.quantization == "none")
    if settings.strategy in ("fsdp", "fsdp2", "zero3") and not can_be_sharded:
        yield (
            "Of quantised weights, LLaMA-Factory shards only those that it takes to 4 bits itself. "
            "Set strategy=zero2, or quantization=nf4 on a plain checkpoint."
        )
    if hardware.is_cpu and (settings.activation_offload or settings.pure_bf16):
        yield "use_unsloth_gc and pure_bf16 need a GPU. Turn them off."
