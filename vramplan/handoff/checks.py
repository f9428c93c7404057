"""Whether stored log-probs are the ones that a trainer would have computed itself."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vramplan.core import InputError
from vramplan.inputs import Provenance, read_provenance
from vramplan.inputs.pretrained import model_name
from vramplan.inputs.provenance import PROVENANCE_FILE
from vramplan.inputs.tokens import tokenizer_digests

_AUTOCAST_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def require_provenance(folder: Path) -> Provenance:
    provenance = read_provenance(folder) if folder.is_dir() else None
    if provenance is None:
        raise InputError(
            f"{folder} is not a folder with a {PROVENANCE_FILE}. Give the --out of a finished "
            "`vramplan run precompute`."
        )
    return provenance


def refuse_other_config(folder: Path, provenance: Provenance, config: Any) -> None:
    """Refuse a `DPOConfig` under which the stored values do not hold."""
    if config.max_length != provenance.max_length:
        again = f", or precompute again with --max-length {config.max_length}"
        raise InputError(
            f"The values in {folder} were computed with max_length {provenance.max_length}, and "
            f"the trainer has {config.max_length}. Set max_length to {provenance.max_length}"
            f"{again if config.max_length else ''}."
        )
    needed = {"truncation_mode": "keep_start", "ld_alpha": None, "sync_ref_model": False}
    for name, value in needed.items():
        if getattr(config, name) != value:
            raise InputError(
                f"The values in {folder} do not hold for {name}={getattr(config, name)}. "
                f"Leave {name} at {value}, or train without them."
            )


def refuse_other_tokenizer(folder: Path, provenance: Provenance, tokenizer: Any) -> None:
    for name, digest in tokenizer_digests(tokenizer).items():
        if digest != getattr(provenance, name):
            raise InputError(
                f"The values in {folder} were computed with another {name.replace('_', ' ')} than "
                f"the trainer's. Use that of {shlex.quote(provenance.model)}, or save yours in "
                "the model's folder and precompute again."
            )


def differences(provenance: Provenance, model: Any, mixed_precision: str) -> Iterator[str]:
    """What shifts the values without making them meaningless, each as `theirs, and ours`."""
    weights = str(model.dtype).removeprefix("torch.")
    compute = _AUTOCAST_DTYPES.get(mixed_precision, weights)
    if {weights, compute} != {provenance.dtype}:
        policy = weights if compute == weights else f"{weights} under {compute} autocast"
        yield f"dtype {provenance.dtype}, and the policy runs in {policy}"
    quantization = _quantization_of(model, provenance.quantization)
    if quantization != provenance.quantization:
        yield f"quantization {provenance.quantization}, and the policy has {quantization}"
    name = model_name(model.config.name_or_path)
    if name.lower() != provenance.model.lower():
        yield f"the model {provenance.model}, and the policy is {name or 'another'}"
    # TRL copies an adapter that came with the policy to one named `ref`.
    has_adapter = "ref" in getattr(model, "peft_config", {})
    if has_adapter != bool(provenance.adapter):
        stored = f"the adapter {provenance.adapter}" if provenance.adapter else "no adapter"
        yield f"{stored}, and the policy starts from {'one' if has_adapter else 'none'}"


def _quantization_of(model: Any, stored: str) -> str:
    if getattr(model, "is_loaded_in_4bit", False):
        return "nf4"
    if getattr(model, "is_loaded_in_8bit", False):
        return "int8"
    if not getattr(model, "is_quantized", False):
        return "none"
    return "its checkpoint's own" if stored == "none" else stored
