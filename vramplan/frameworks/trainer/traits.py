"""How far a trainer's job is from the measured runs."""

from vramplan.core import Hardware, Job
from vramplan.frameworks.trainer import recipe

SCATTER = 0.04
"""Chosen: public runs of one setting differ by about this between versions of one script."""
_OFF, _ON = 1, 2


def traits(job: Job, hardware: Hardware, own: dict[str, bool] | None = None) -> dict[str, float]:
    """Positive figures, compared by ratio. A switch, of these or of `own`, counts as a doubling."""
    settings, shape = job.settings, job.shape
    switches = {
        "DPO": job.kind == "dpo",
        "GRPO": job.kind == "grpo",
        "a reward model": job.kind == "rm",
        "a colocated vLLM": recipe.colocates_vllm(job),
        "full fine-tuning": not settings.lora_rank,
        "no gradient checkpointing": not settings.gradient_checkpointing,
        "FSDP1": settings.strategy == "fsdp",
        "FSDP2": settings.strategy == "fsdp2",
        "ZeRO": settings.strategy.startswith("zero"),
        "offload": settings.parameter_offload or settings.optimizer_offload,
        "activation offload": settings.activation_offload,
        "quantisation": recipe.quantization(job) != "none",
        "8-bit weights": recipe.quantization(job) == "int8",
        "Liger's layers": settings.use_liger_kernel,
        "a mixture of experts": shape.experts > 0,
        "latent or hybrid attention": shape.latent_kv_dim or shape.attention_layers < shape.layers,
        "a vision or audio encoder": shape.tower_parameters > 0,
        **(own or {}),
    }
    return {
        "model size": shape.parameters,
        "GPU count": hardware.gpu_count,
        "several nodes": min(hardware.nodes, _ON),
        # Only more than was measured is a risk for these, so small values count alike.
        "LoRA rank": max(settings.lora_rank, 64),
        "micro-batch tokens": max(recipe.training_tokens(job), 4096),
        **{name: _ON if is_on else _OFF for name, is_on in switches.items()},
    }
