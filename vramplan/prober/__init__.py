"""Confirming a plan on the real hardware, within a budget."""

from vramplan.prober.before_run import probe_before_run
from vramplan.prober.confirm import probe
from vramplan.prober.context import hardware_here, is_confirmed_here
from vramplan.prober.real_run import Launched, launch

__all__ = ["Launched", "hardware_here", "is_confirmed_here", "launch", "probe", "probe_before_run"]
