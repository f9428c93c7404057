"""Defaults of transformers' trainer that depend on the release."""

from collections.abc import Mapping
from typing import Any

from vramplan.core.settings import Value
from vramplan.core.versions import Releases, installed, release

TORCH_RELEASES = Releases(known="2.13.0", oldest="2.0", newest="2.14")
_FUSED_SINCE = {"torch": "2.8.0", "transformers": "4.54.0"}


def default_optimizer(given: Mapping[str, Any]) -> dict[str, Value]:
    """The setting, where none is given and the default was not yet the fused one."""
    is_fused = all(_is_at_least(given, *each) for each in _FUSED_SINCE.items())
    return {} if "optim" in given or is_fused else {"optim": "adamw_torch"}


def _is_at_least(given: Mapping[str, Any], package: str, first: str) -> bool:
    return release(given.get(f"{package}_version") or installed(package) or first) >= release(first)
