"""A checkpoint's `quantization_config`: its format, and which weights it converted."""

import re
from typing import Any

import torch

from vramplan.core.errors import CannotJudgeError

Described = dict[str, Any] | None

_SKIP_LISTS = (
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "ignore",
    "ignored_layers",
    "exclude_modules",
)
# A list holds the checkpoint's names, which differ by model and by transformers' version.
_STACK_NAMES = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "backbone.layers",
    "transformer.h",
)


def stored_format(described: Described) -> str:
    if not described:
        return "none"
    method = f"{described.get('quant_method')} {described.get('quant_algo')}".lower()
    if described.get("load_in_4bit"):
        return "nf4"
    if "mxfp4" in method:
        return "mxfp4"
    if "fp8" in method:
        return "fp8"
    weights = _weights(described)
    is_8_bits = described.get("load_in_8bit") or re.search("int8|w8a|eetq", method)
    by_name = 4 if re.search("fp4|w4a|int4", method) else 8 if is_8_bits else None
    bits = described.get("bits") or weights.get("num_bits") or by_name
    if not bits:
        raise CannotJudgeError(f"Weights quantised by {method.split()[0]} are not modelled.")
    if bits <= 4:
        return "int4"
    return "fp8" if weights.get("type") == "float" else "int8"


def quantised_bytes(described: Described) -> float | None:
    """Four bits, and for each group a scale: one byte for floats, else 16 bits and a zero point."""
    if not described or stored_format(described) != "int4":
        return None
    weights = _weights(described)
    group: int = described.get("group_size") or weights.get("group_size") or 0
    is_float = weights.get("type") == "float" or "FP4" in str(described.get("quant_algo"))
    return 0.5 + (1 if is_float else 2.5) / group if group > 0 else None


def converted(blocks: torch.nn.ModuleList, described: dict[str, Any]) -> int:
    """The weights of the projections and experts that none of the checkpoint's lists leaves out."""
    skipped = [re.compile(pattern) for pattern in _skip_patterns(described)]
    total = 0
    for path, tensor in blocks.named_parameters():
        is_expert = ".experts." in path and tensor.ndim == 3
        if not is_expert and (tensor.ndim != 2 or not path.endswith(".weight")):
            continue
        names = [f"{stack}.{path.removesuffix('.weight')}" for stack in _STACK_NAMES]
        if not any(pattern.match(name) for pattern in skipped for name in names):
            total += tensor.numel()
    return total


def _weights(described: dict[str, Any]) -> dict[str, Any]:
    groups = described.get("config_groups") or {"": {}}
    return next(iter(groups.values())).get("weights") or {}


def _skip_patterns(described: dict[str, Any]) -> set[str]:
    entries = [entry for key in _SKIP_LISTS for entry in described.get(key) or ()]
    patterns = {rule[2:] for rule in described.get("dynamic") or () if rule.startswith("-:")}
    for entry in entries:
        if entry.startswith("re:"):
            patterns.add(entry.removeprefix("re:"))
        else:
            # transformers holds a layer's experts in one module, a checkpoint one by one.
            name = re.sub(r"\.experts\.\d+\..*", ".experts", entry).strip(".")
            glob = re.escape(name).replace(r"\*", ".*")
            patterns.add(rf"(.*\.)?{glob}(\.|$)")
    return patterns
