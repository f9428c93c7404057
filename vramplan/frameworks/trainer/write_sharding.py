"""A job's FSDP or DeepSpeed config, by the fields of transformers' trainer."""

from typing import Any

from vramplan.core import Job
from vramplan.core.versions import release, version_of

_OFFLOADS = ("parameter_offload", "optimizer_offload")


def sharding(job: Job, fsdp_switch: Any) -> dict[str, Any]:
    """The user's own config holds more, so it stays while it suits.

    `fsdp_switch` is the value of `fsdp` that this release takes.
    """
    settings = job.settings
    if settings.strategy == "ddp":
        return {}
    if settings.strategy.startswith("zero"):
        return {} if is_configured(job) else _deepspeed(job)
    accumulation = {"sync_each_batch": settings.sync_each_batch}
    syncing = {"accelerator_config": {"gradient_accumulation_kwargs": accumulation}}
    if is_configured(job):
        return syncing
    generation = 2 if settings.strategy == "fsdp2" else 1
    fsdp_config = {"version": generation, "cpu_offload": settings.parameter_offload}
    return {"fsdp": fsdp_switch, "fsdp_config": fsdp_config, **syncing}


def can_ask_for_fsdp2(job: Job) -> bool:
    """Before transformers 5, only accelerate's config could."""
    return release(version_of(job, "transformers_version")) >= (5, 0)


def fsdp_words(job: Job) -> list[str]:
    return ["full_shard", "auto_wrap", *["offload"] * job.settings.parameter_offload]


def is_configured(job: Job) -> bool:
    """Whether the user's own config sets up just the job's strategy and offloads."""
    settings = job.settings
    configured = settings.configured_sharding or ()
    has_offloads = all((name in configured) == getattr(settings, name) for name in _OFFLOADS)
    return settings.strategy in configured and has_offloads


def configures(job: Job, part: str) -> bool:
    """Whether the user's own config stays, and has this part."""
    return is_configured(job) and part in (job.settings.configured_sharding or ())


def _deepspeed(job: Job) -> dict[str, Any]:
    settings = job.settings
    zero: dict[str, Any] = {"stage": int(settings.strategy[-1])}
    if settings.optimizer_offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if settings.parameter_offload:
        zero["offload_param"] = {"device": "cpu"}
    if settings.strategy == "zero3":
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    from_trainer = dict.fromkeys((*batches, "gradient_clipping"), "auto")
    precision = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return {"deepspeed": {"zero_optimization": zero, **precision, **from_trainer}}
