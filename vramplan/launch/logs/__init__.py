"""Reads trainers' and engines' logs, which may be hundreds of megabytes."""

from vramplan.launch.logs.diagnosis import Diagnosis, diagnose, read_log
from vramplan.launch.logs.failures import is_memory_failure
from vramplan.launch.logs.stream import matching_lines

__all__ = ["Diagnosis", "diagnose", "is_memory_failure", "matching_lines", "read_log"]
