"""The physics of any job: its framework's terms, and what other processes hold."""

import dataclasses

from vramplan.core import Footprint, Hardware, Job
from vramplan.core.carriage import as_launched
from vramplan.core.versions import version_notes


def footprint(job: Job, hardware: Hardware) -> Footprint:
    """Of the job as its command would launch it."""
    launched, notes = as_launched(job)
    own = job.tool.memory.footprint(launched, hardware)
    others = {"other_processes": float(hardware.occupied_mib)} if hardware.occupied_mib else {}
    return dataclasses.replace(
        own,
        terms={stage: each | others for stage, each in own.terms.items()},
        notes=[*notes, *version_notes(job), *own.notes],
    )
