"""Earlier versions of the stored formats, in today's terms. Only they name frameworks here."""

from collections.abc import Mapping
from typing import Any

from vramplan.core.settings import declare

# In format 1, these versions of vLLM stood in for the verl that they were measured beside, which
# always deferred the gradient reduction.
_STAND_INS = {"0.18.0", "0.25.1"}


def settings_from_v1(framework: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What to add to the settings of a plan or a measurement, for them to mean what they did."""
    if framework != "verl" or settings.get("use_no_sync_for_gradient_accumulation") is not None:
        return {}
    try:
        is_stand_in = declare.version(settings.get("vllm_version")) in _STAND_INS
    except ValueError:
        return {}
    return {"verl_version": "0.9.0"} if is_stand_in else {}


def fit_from_v1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 held verl's fit alone."""
    return {"frameworks": {"verl": stored.get("backends")}}
