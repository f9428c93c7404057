"""vLLM's start-up lines as measurements of its KV pool."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vramplan.core import Hardware, InputError, Job, Measurement
from vramplan.core.cards import Card, catalog, find_card
from vramplan.core.versions import release
from vramplan.frameworks.vllm import settings as table
from vramplan.frameworks.vllm.settings import UNMODELLED, server_defaults
from vramplan.launch.logs import matching_lines
from vramplan.launch.logs.failures import NUMBER
from vramplan.memory.inference_release import RELEASES, default_utilization

_ARGUMENTS = "non-default args:"
_ENGINE = "LLM engine (v"
_FIGURES = {
    "Available KV cache memory": rf"Available KV cache memory: (?P<kv_gib>-?{NUMBER}) GiB",
    # From 0.34 the line above is a first estimate, and this later one has the pool.
    "Memory after warmup": rf"KV cache blocks \((?P<kv_gib>{NUMBER}) GiB\) fit within",
    "Chunked prefill is enabled": r"max_num_batched_tokens=(?P<max_num_batched_tokens>\d+)",
    "Desired GPU memory utilization": rf"/(?P<total_gib>{NUMBER}) GiB\) on startup\. "
    rf"Desired GPU memory utilization is \((?P<gpu_memory_utilization>{NUMBER}),",
    "The current --gpu-memory-utilization": rf"utilization=(?P<gpu_memory_utilization>{NUMBER})",
    _ENGINE: r"LLM engine \(v(?P<vllm_version>[^)]{1,60})\)",
}
_ENGINE_KEYS = (
    "model",
    "dtype",
    "max_seq_len",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "quantization",
    "enforce_eager",
    "kv_cache_dtype",
)
_ENGINE_FIELD = re.compile(r"\b(\w{1,40})=(?:torch\.)?'?([^,']{0,400})")
_ARGUMENT_FIELD = re.compile(r"'(\w{1,40})': '?([^,'}]{0,400})")
_SAME_CARD_MIB = 300


def measurements_from_log(
    path: Path, card: str | None = None, model: str | None = None, settings: Mapping[str, Any] = {}
) -> list[Measurement]:
    """One for each start-up. The other arguments supply, or overrule, what the log says.

    A start-up has no device peak: the pool's size is what it teaches.
    """
    startups = [found for found in _startups(path) if "kv_gib" in found]
    if not startups:
        raise InputError(
            f"{path} has no line `Available KV cache memory` from a vLLM start-up, in UTF-8. "
            "verl hides it unless VLLM_LOGGING_LEVEL=INFO is exported."
        )
    return [_measurement(found, path, card, model, settings) for found in startups]


def _startups(path: Path) -> Iterator[dict[str, str]]:
    """Each start-up's fields. It begins with its arguments, or else with its engine's line."""
    found: dict[str, str] = {}
    for line in matching_lines(path, (_ARGUMENTS, *_FIGURES)):
        if _ARGUMENTS in line or (_ENGINE in line and "kv_gib" in found):
            yield found
            found = {}
        if _ARGUMENTS in line:
            found |= {"shows_arguments": "", **dict(_ARGUMENT_FIELD.findall(line))}
        elif _ENGINE in line:
            fields = dict(reversed(_ENGINE_FIELD.findall(line)))
            found |= {key: fields[key] for key in _ENGINE_KEYS if key in fields}
        for phrase, pattern in _FIGURES.items():
            if phrase in line and (figures := re.search(pattern, line)):
                found |= figures.groupdict()
    yield found


def _measurement(
    found: dict[str, str], path: Path, card: str | None, model: str | None, given: Mapping[str, Any]
) -> Measurement:
    foreign = [key for key in UNMODELLED if key in found and key != "compilation_config"]
    foreign += ["pipeline_parallel_size"] * (found.get("pipeline_parallel_size", "1") != "1")
    if foreign:
        raise InputError(f"{path}: the engine ran with {foreign[0]}, which is not modelled.")
    model = model or found.get("model") or found.get("model_tag")
    if not model:
        raise InputError(f"{path} does not name the model. Give it with --model.")
    job = Job("serve", model, "vllm", **_logged_settings(found)).replace(**given)
    if "vllm_gpu_memory_utilization" not in job.given:
        raise InputError(
            f"{path} does not show the memory utilization. Give it with "
            "--set gpu_memory_utilization=VALUE."
        )
    hardware = Hardware(_card(found, path, card), job.settings.rollout_tp_size)
    job = job.unless_given(server_defaults(job, hardware))
    kv_cache_mib = max(0.0, float(found["kv_gib"]) * 1024)
    return Measurement.of(
        job,
        hardware,
        "within_margin" if kv_cache_mib else "memory_failure",
        kv_cache_mib=kv_cache_mib,
        stack={"vllm": job.given["vllm_version"]} if "vllm_version" in job.given else {},
        source=path.name,
    )


def _logged_settings(found: dict[str, str]) -> dict[str, Any]:
    keys = table.keys("serve")
    settings: dict[str, Any] = {
        name: next(filter(None, map(found.get, key.names)), None) for name, key in keys.items()
    }
    settings["max_model_len"] = found.get("max_seq_len", settings["max_model_len"])
    settings["trust_remote_code"] = None
    settings["vllm_version"] = found.get("vllm_version")
    settings["quantization"] = table.applied_quantization(found.get("quantization"))
    minor = re.match(r"0\.(\d{1,4})", found.get("vllm_version", ""))
    if minor and "shows_arguments" in found and not settings["vllm_gpu_memory_utilization"]:
        version = (0, int(minor[1]))
        is_known = version <= release(RELEASES.newest)
        settings["vllm_gpu_memory_utilization"] = default_utilization(version) if is_known else None
    return settings


def _card(found: dict[str, str], path: Path, name: str | None) -> Card:
    if name:
        return find_card(name)
    if "total_gib" not in found:
        raise InputError(f"{path} does not show the card. Give it with --gpu.")
    usable_mib = round(float(found["total_gib"]) * 1024)
    nearest = min(catalog().values(), key=lambda card: abs(card.usable_mib - usable_mib))
    if abs(nearest.usable_mib - usable_mib) > _SAME_CARD_MIB:
        raise InputError(f"{path} is from a card that is not in the catalog. Give it with --gpu.")
    return nearest
