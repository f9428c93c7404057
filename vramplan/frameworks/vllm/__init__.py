"""vLLM 0.24: `vllm serve`."""

from vramplan.frameworks.vllm.export import (
    TRIAL_STEPS,
    config,
    is_ready,
    launch_text,
    overrides,
    trial_doubt,
    trial_overrides,
)
from vramplan.frameworks.vllm.startup import measurements_from_log

__all__ = [
    "TRIAL_STEPS",
    "config",
    "is_ready",
    "launch_text",
    "measurements_from_log",
    "overrides",
    "trial_doubt",
    "trial_overrides",
]
