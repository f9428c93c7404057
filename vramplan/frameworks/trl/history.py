"""Which releases of TRL have which fields and defaults, and so which one a file was written for."""

import json
from collections.abc import Collection
from functools import cache
from typing import Any

from vramplan.core import Job
from vramplan.core.paths import DATA_DIR
from vramplan.core.versions import installed, release, version_of

Minor = tuple[int, ...]
KNOWN, KNOWN_TRANSFORMERS = "1.20.0", "5.27.0"
NEWEST: Minor = (1, 20)
_RELEASES: list[Minor] = [*((0, n) for n in range(9, 30)), *((1, n) for n in range(NEWEST[1] + 1))]
_FIRST_TRAINER = {"grpo": (0, 14)}
CUTS_PROMPTS_UNTIL = (0, 25)
"""GRPO's `max_prompt_length` stays a field for two more releases, and does nothing in them."""
LIGER_LOSS_IS_KERNEL_SINCE = (0, 25)
"""Before it, DPO and GRPO had a switch of their own for Liger's loss."""
# Later releases of TRL require transformers 4.53.
_WITH_OLDEST_TRANSFORMERS = (0, 19)
_SCRIPT_PASSES_DTYPE_SINCE = {"grpo": (0, 26), "rm": (1, 5)}


@cache
def table() -> dict[str, Any]:
    """The fields of 1.20's commands, and the `first-last` release of those that not all have."""
    loaded: dict[str, Any] = json.loads((DATA_DIR / "trl_fields.json").read_text(encoding="utf-8"))
    return loaded


@cache
def fields_ever(kind: str) -> frozenset[str]:
    parts = ("shared", kind, f"{kind}_releases", "dropped_by_transformers")
    return frozenset(name for part in parts for name in table()[part])


def has_field(kind: str, key: str, trl: Minor) -> bool:
    first, _, last = table()[f"{kind}_releases"].get(key, "-").partition("-")
    return key in fields_ever(kind) and _minor(first or "0.0") <= trl <= _minor(last or "99.0")


def release_of(job: Job) -> Minor:
    return _minor(version_of(job, "trl_version"))


def usual_release() -> Minor:
    return _minor(installed("trl") or KNOWN)


def usual_transformers() -> Minor:
    return _minor(installed("transformers") or KNOWN_TRANSFORMERS)


def written_for(kind: str, keys: Collection[str]) -> dict[str, tuple[Minor, list[str]]]:
    """By version setting, where the usual release lacks keys: the newest with most, and those."""
    found = {}
    dropped = table()["dropped_by_transformers"]
    transformers = usual_transformers()
    if gone := [key for key in keys if key in dropped and _minor(dropped[key]) < transformers]:
        transformers = min(_minor(dropped[key]) for key in gone)
        found["transformers_version"] = transformers, gone

    def lacking(trl: Minor) -> list[str]:
        is_idle = kind == "grpo" and trl > CUTS_PROMPTS_UNTIL
        is_too_new = transformers < (4, 53) and trl > _WITH_OLDEST_TRANSFORMERS
        own = [key for key in keys if key in fields_ever(kind) and not has_field(kind, key, trl)]
        own += ["max_prompt_length"] * (is_idle and "max_prompt_length" in keys)
        return list(dict.fromkeys(own + gone * is_too_new))

    usual = usual_release()
    options = [each for each in reversed(_RELEASES) if each >= _FIRST_TRAINER.get(kind, each)]
    if (best := min([usual, *options], key=lambda each: len(lacking(each)))) != usual:
        found["trl_version"] = best, [key for key in lacking(usual) if key not in lacking(best)]
    return found


def older_defaults(kind: str, trl: Minor) -> dict[str, Any]:
    """The settings whose default in this release is not that of 1.20."""
    is_grpo = kind == "grpo"
    defaults = {
        "gradient_checkpointing": (False, trl < (0, 22)),
        "beta": (0.04, is_grpo and trl < (0, 19)),
        "max_response_length": (256, is_grpo and trl < (1, 10)),
    }
    return {name: value for name, (value, holds) in defaults.items() if holds}


def script_ignores_dtype(kind: str, trl: Minor) -> bool:
    """Whether TRL's own script takes the field and does not hand it to the trainer."""
    return trl < _SCRIPT_PASSES_DTYPE_SINCE.get(kind, trl)


def _minor(version: str) -> Minor:
    return release(version)[:2]
