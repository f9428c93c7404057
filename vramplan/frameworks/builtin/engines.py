"""Which engine generates: our own, or vLLM."""

import logging
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec

from vramplan.core import Hardware, InputError, Job
from vramplan.core.files import read_text
from vramplan.core.models import config_file, load_shape

logger = logging.getLogger(__name__)

OWN, VLLM = "builtin", "vllm"
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# What vLLM's `PEFTHelper` refuses.
_NO_PLAIN_LORA = (
    *("modules_to_save", "use_dora", "lora_bias", "alora_invocation_tokens"),
    *("layer_replication", "use_bdlora", "use_qalora"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq")


def uses_vllm(job: Job) -> bool:
    """A job that names no engine is from before there was a choice."""
    return job.settings.engine == VLLM


def choose(job: Job, hardware: Hardware) -> str:
    """The job's engine; else vLLM where it can run the job, on a GPU or for a JSON schema."""
    if job.settings.engine:
        return job.settings.engine
    if not is_installed() or (hardware.is_cpu and not job.settings.json_schema):
        return OWN
    return OWN if _obstacle(job.model, job.settings.adapter, job.settings.quantization) else VLLM


@cache
def is_installed() -> bool:
    return find_spec("vllm") is not None


@cache
def _obstacle(model: str, adapter: str | None, quantization: str | None) -> str | None:
    try:
        obstacle = _of_model(model) or adapter_obstacle(adapter)
    except InputError as error:
        obstacle = str(error).rstrip(".")
    obstacle = obstacle or (quantization and "the quantization is chosen by hand")
    if obstacle:
        logger.info("Generating with the built-in engine, not vLLM: %s.", obstacle)
    return obstacle


def adapter_obstacle(adapter: str | None) -> str | None:
    return "the adapter is no plain LoRA" if adapter and not lora_room(adapter) else None


@cache
def lora_room(adapter: str) -> int | None:
    """The rank that vLLM must make room for; None where it would refuse the adapter."""
    from vramplan.inputs.named_models import adapter_config  # The readers are slow to import.

    config = adapter_config(adapter)
    is_lora = config.get("peft_type") == "LORA" and config.get("bias", "none") == "none"
    has_own_base = str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE)
    if not is_lora or has_own_base or any(map(config.get, _NO_PLAIN_LORA)):
        return None
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    return next((room for room in _LORA_RANKS if room >= rank), None)


def _of_model(model: str) -> str | None:
    """The registry is read as text, since importing vLLM takes longer than planning."""
    spec = find_spec("vllm")
    folder = Path(spec.origin).parent if spec and spec.origin else Path()
    registry = read_text(folder / "model_executor" / "models" / "registry.py")
    supported = registry.partition("_PREVIOUSLY_SUPPORTED_MODELS = ")[0]
    try:
        config = msgspec.json.decode(read_text(config_file(model)), type=dict)
    except InputError:  # Offline, the catalog gives the type, which most modules are named for.
        is_named = f'"{load_shape(model).model_type}",' in supported
        return None if is_named else "the model's config is out of reach"
    is_known = any(f'"{name}":' in supported for name in config.get("architectures") or ())
    return None if is_known else "it has no implementation of this model"
