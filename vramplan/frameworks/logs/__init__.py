"""Reads trainers' and engines' logs, which may be hundreds of megabytes."""

from vramplan.frameworks.logs.diagnosis import Diagnosis, diagnose
from vramplan.frameworks.logs.failures import is_memory_failure
from vramplan.launch.logs import finished_steps, matching_lines

__all__ = ["Diagnosis", "diagnose", "finished_steps", "is_memory_failure", "matching_lines"]
