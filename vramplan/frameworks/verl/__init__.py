"""verl 0.9.1: `python -m verl.trainer.main_ppo` with FSDP and a colocated vLLM."""

from vramplan.frameworks.verl.export import config, launch_text, overrides
from vramplan.frameworks.verl.trial import TRIAL_ENV, TRIAL_STEPS, trial_doubt, trial_overrides

__all__ = [
    "TRIAL_ENV",
    "TRIAL_STEPS",
    "config",
    "launch_text",
    "overrides",
    "trial_doubt",
    "trial_overrides",
]
