"""The physics of any job: each framework's terms, and what other processes hold."""

import dataclasses
from importlib import import_module

from vramplan.core.footprint import Footprint
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job


def footprint(job: Job, hardware: Hardware) -> Footprint:
    terms = import_module(f"vramplan.predictor.terms.{job.framework.replace('-', '_')}")
    own: Footprint = terms.footprint(job, hardware)
    if not hardware.occupied_mib:
        return own
    others = {"other_processes": float(hardware.occupied_mib)}
    return dataclasses.replace(
        own, terms={stage: each | others for stage, each in own.terms.items()}
    )
