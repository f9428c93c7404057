"""Which releases of LLaMA-Factory have which fields and libraries, and which one a file is for."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from vramplan.core import Job
from vramplan.core.versions import installed, release

Release = tuple[int, ...]
KNOWN = "0.9.5"
LIBRARIES = ("transformers_version", "accelerate_version")
TAKES_OVERRIDES_SINCE = (0, 9, 3)
# The newest of `LIBRARIES` that each release accepts. 0.8.3 sets no limit.
_NEWEST_LIBRARIES: dict[Release, tuple[str, str]] = {
    (0, 8, 3): ("4.45.0", "0.33.0"),
    (0, 9, 0): ("4.45.0", "0.33.0"),
    (0, 9, 1): ("4.46.1", "1.0.1"),
    (0, 9, 2): ("4.49.0", "1.2.1"),
    (0, 9, 3): ("4.52.4", "1.7.0"),
    (0, 9, 4): ("4.57.1", "1.11.0"),
    (0, 9, 5): ("5.6.0", "1.11.0"),
    (0, 9, 6): ("5.8.0", "1.11.0"),
}
_OLDEST = min(_NEWEST_LIBRARIES)
_ONLY_ITS_OWN = {"finetuning_type", "lora_target", "pref_loss", "pref_beta", "infer_backend"}
# Other programs may have one of these.
_USUALLY_ITS_OWN = {
    *("stage", "template", "cutoff_len", "quantization_bit", "adapter_name_or_path"),
    *("export_dir", "plot_loss", "flash_attn"),
}
_OF_V1 = {
    *("model_class", "train_dataset", "cutoff_len", "sample_backend", "batching_strategy"),
    *("dist_config", "kernel_config", "init_config", "quant_config"),
}


@cache
def spans() -> dict[str, tuple[Release, Release]]:
    """Every field, with its first and last release."""
    text = Path(__file__).with_name("fields.txt").read_text(encoding="utf-8")
    return {
        name: (release(first), release(last))
        for first, last, names in re.findall(r"\[(.+)-(.+)\]([^\[]+)", text)
        for name in names.split()
    }


def has_field(key: str, at: Release) -> bool:
    return key in spans() and spans()[key][0] <= _nearest(at) <= spans()[key][1]


def is_its_own(keys: Collection[str]) -> bool:
    if is_v1(keys) or not _ONLY_ITS_OWN.isdisjoint(keys):
        return True
    signs = len(_USUALLY_ITS_OWN.intersection(keys)) if "model_name_or_path" in keys else 0
    return signs > 1 or (signs == 1 and ("dataset" in keys or spans().keys() >= set(keys)))


def is_v1(keys: Collection[str]) -> bool:
    return "model" in keys and len(_OF_V1.intersection(keys)) > 1


def release_of(job: Job) -> Release:
    return release_given(job.given)


def release_given(given: Mapping[str, Any]) -> Release:
    return release(given.get("llamafactory_version") or installed("llamafactory") or KNOWN)


def libraries(given: Mapping[str, Any]) -> dict[str, str]:
    """The versions beside it: the given, those installed with it, or the newest that it accepts."""
    is_here = "llamafactory_version" not in given and installed("llamafactory")
    newest = _NEWEST_LIBRARIES[_nearest(release_given(given))]
    return {
        name: given.get(name) or (is_here and installed(name.removesuffix("_version"))) or version
        for name, version in zip(LIBRARIES, newest, strict=True)
    }


def with_libraries(job: Job) -> Job:
    """For the shared rules, which would take the installed transformers for LLaMA-Factory's."""
    return job.replace(**libraries(job.given))


def written_for(values: Mapping[str, Any]) -> tuple[Release, list[str]]:
    """The usual release, unless it lacks keys: then the newest with most of them, and those."""

    def lacking(at: Release) -> list[str]:
        keys = [key for key in values if key in spans() and not has_field(key, at)]
        # Later releases spell it `bnb`, and given this in a YAML they quantise nothing.
        is_respelt = values.get("quantization_method") == "bitsandbytes" and at > (0, 9, 2)
        return keys + ["quantization_method=bitsandbytes"] * is_respelt

    usual = release_given({})
    best = min([usual, *reversed(_NEWEST_LIBRARIES)], key=lambda each: len(lacking(each)))
    return best, [key for key in lacking(usual) if key not in lacking(best)]


def default_length(at: Release) -> int:
    return 2048 if at >= (0, 9, 1) else 1024


def _nearest(at: Release) -> Release:
    return max((each for each in _NEWEST_LIBRARIES if each <= at), default=_OLDEST)
