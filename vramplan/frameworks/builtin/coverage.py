"""Which models take the packed path. The engines and their memory terms share it."""

from functools import cache

import msgspec

from vramplan.core import InputError, Job
from vramplan.core.files import read_text
from vramplan.core.models import config_file

# Architectures whose attention is causal softmax attention with, at most, a sliding window and
# soft-capping, all passed through transformers' attention interface. Each has a parity test.
PACKED_MODEL_TYPES = frozenset(
    {
        "cohere",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "granite",
        "llama",
        "ministral3",
        "mistral",
        "mixtral",
        "olmo2",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    }
)

# Multimodal models that pass text through their language model and a bare head. Each has a parity
# test. The first have a language model of their own; the others' config names one.
OWN_LANGUAGE_MODEL_TYPES = frozenset(
    {"gemma3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe"}
)
ANY_LANGUAGE_MODEL_TYPES = frozenset(
    {"idefics3", "internvl", "llava", "llava_onevision", "mistral3", "smolvlm"}
)


def is_covered(model_type: str, text_model_type: str | None) -> bool:
    if model_type in ANY_LANGUAGE_MODEL_TYPES:
        return text_model_type in PACKED_MODEL_TYPES
    return model_type in PACKED_MODEL_TYPES | OWN_LANGUAGE_MODEL_TYPES


def takes_the_packed_path(job: Job) -> bool:
    """Without torch. A language model that is not known counts as plain, which needs more."""
    model_type = job.shape.model_type
    named = _text_model_type(job.model) if model_type in ANY_LANGUAGE_MODEL_TYPES else None
    return is_covered(model_type, named)


@cache
def _text_model_type(model: str) -> str | None:
    try:
        config = msgspec.json.decode(read_text(config_file(model)), type=dict)
    except (InputError, msgspec.DecodeError):  # A measured model's folder may be gone.
        return None
    return (config.get("text_config") or {}).get("model_type")
