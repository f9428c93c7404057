"""`suggest`: from a job and hardware to a plan."""

import os
from pathlib import Path

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.plan import Plan
from vramplan.core.settings.declare import TRAINING
from vramplan.planner.preparation import assumptions, prepare
from vramplan.planner.search import Search
from vramplan.planner.ways_out import ways_out
from vramplan.predictor import Predictor


def suggest(
    job: Job,
    hardware: Hardware,
    *,
    data: str | os.PathLike[str] | None = None,
    predictor: Predictor | None = None,
) -> Plan:
    """The fastest settings that are safe, with alternatives. Settings that `job` gives stay.

    `data` is the job's input, from which real token lengths are measured. Where nothing fits,
    `plan.fits` is false, the candidates are the nearest misses and `plan.ways_out` says what would.
    """
    predictor = predictor or Predictor.load()
    prepared = prepare(job, hardware, data)
    plan = Plan(
        job=job,
        hardware=hardware,
        candidates=Search(prepared, hardware, predictor).candidates(),
        derived={name: value for name, value in prepared.given.items() if name not in job.given},
        data=None if data is None else Path(data),
        notes=assumptions(job, prepared),
    )
    if job.kind in TRAINING and prepared.settings.dataloader_num_workers is None:
        plan.notes.append("Give --cpus, the cores of a node, to get a data-loader worker count.")
    if not plan.fits:
        plan.ways_out = ways_out(plan, predictor)
    return plan
