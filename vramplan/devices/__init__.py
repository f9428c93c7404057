"""This machine's devices: finding them, confining processes to them, measuring their memory."""

from vramplan.devices.discovery import has_gpu
from vramplan.devices.local import local_hardware
from vramplan.devices.monitor import Monitor
from vramplan.devices.software import environment
from vramplan.devices.variables import trainer_env, worker_env

__all__ = ["Monitor", "environment", "has_gpu", "local_hardware", "trainer_env", "worker_env"]
