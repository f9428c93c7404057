"""One module for each tool that vramplan plans for: its keys in and out, and its log lines."""

from importlib import import_module
from typing import cast

from vramplan.core.errors import InputError
from vramplan.frameworks.base import Framework, Reading

__all__ = ["Framework", "Reading", "get"]

_MODULES = {"verl": "verl", "trl": "trl", "nemo-rl": "nemo_rl.export", "vllm": "vllm"}


def get(name: str) -> Framework:
    """The module of a framework, imported on first use."""
    if name not in _MODULES:
        raise InputError(f"There are no overrides for {name!r}; use one of {', '.join(_MODULES)}.")
    return cast(Framework, import_module(f"{__name__}.{_MODULES[name]}"))
