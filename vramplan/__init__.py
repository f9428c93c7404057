"""Plan GPU memory for LLM post-training: suggest, probe, run.

Names load on first use, so importing the package costs nothing and never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vramplan.version import __version__ as __version__

if TYPE_CHECKING:
    from vramplan.core import (
        CannotJudgeError,
        DoesNotFitError,
        Hardware,
        InputError,
        Job,
        Measurement,
        ModelShape,
        Plan,
        Prediction,
        RunError,
        VramplanError,
    )
    from vramplan.devices import local_hardware
    from vramplan.planner import suggest
    from vramplan.predictor import Predictor
    from vramplan.prober import probe
    from vramplan.workflow.generate import generate
    from vramplan.workflow.run import run
    from vramplan.workflow.tune import tune

__all__ = [
    "CannotJudgeError",
    "DoesNotFitError",
    "Hardware",
    "InputError",
    "Job",
    "Measurement",
    "ModelShape",
    "Plan",
    "Prediction",
    "Predictor",
    "RunError",
    "VramplanError",
    "generate",
    "local_hardware",
    "probe",
    "run",
    "suggest",
    "tune",
]

# The others are in `core`.
_MODULES = {
    "Predictor": "predictor",
    "generate": "workflow.generate",
    "local_hardware": "devices",
    "probe": "prober",
    "run": "workflow.run",
    "suggest": "planner",
    "tune": "workflow.tune",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'vramplan' has no attribute {name!r}")
        return getattr(import_module(f"vramplan.{_MODULES.get(name, 'core')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
