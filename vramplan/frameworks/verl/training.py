"""What a training engine of verl holds on its fullest GPU, without any inference engine."""

from typing import Any, NamedTuple

from vramplan.core import Job, ModelShape, Settings, Terms
from vramplan.core.footprint import Stages
from vramplan.core.models import load_shape
from vramplan.frameworks.verl.settings import of_critic


class Training(NamedTuple):
    """Sizes are MiB."""

    startup: Terms
    waiting: Terms
    """While an engine has the GPU."""
    passes: Stages
    sync: Terms
    held_mib: float
    """As the engine starts, before any step."""
    host_mib: float
    """Of one rank, while it trains."""
    loading_host_mib: float
    """Of one node, while it loads."""


def critic_of(job: Job) -> tuple[ModelShape, Settings] | None:
    """PPO's critic. It trains all weights from fp32 copies, whatever the actor does."""
    if job.kind != "ppo":
        return None
    own: dict[str, Any] = {
        "dtype": "float32",
        "lora_rank": 0,
        "fsdp_size": None,
        "offload_policy": False,
    }
    settings = job.settings.changed(**of_critic(job.settings), **own)
    name = settings.critic_model
    is_same = name in (None, job.model)
    return job.shape if is_same else load_shape(name, settings.trust_remote_code), settings


def has_reference_model(settings: Settings) -> bool:
    """With LoRA the reference is the actor with its adapters off."""
    return settings.use_kl_reference and not settings.lora_rank
