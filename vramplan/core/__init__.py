"""What every other package shares. The names that most of them use are at hand here."""

from vramplan.core.errors import (
    CannotJudgeError,
    DoesNotFitError,
    InputError,
    RunError,
    VramplanError,
)
from vramplan.core.footprint import Footprint, Terms
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.measurement import Measurement
from vramplan.core.plan import Plan
from vramplan.core.prediction import Label, Prediction
from vramplan.core.settings import DECLARATIONS, DTYPE_BYTES, Settings, Tuning
from vramplan.core.shape import ModelShape
from vramplan.core.units import GIB, MIB, format_mib
