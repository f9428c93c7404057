"""`suggest`: from a job and hardware to a plan."""

import os
from collections.abc import Sequence
from pathlib import Path

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.plan import Plan
from vramplan.core.settings.declare import TRAINING
from vramplan.planner.preparation import assumptions, prepare, with_data
from vramplan.planner.search import Search
from vramplan.planner.ways_out import fewest_gpus, ways_out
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
    return compare(job, [hardware], data=data, predictor=predictor)[0]


def compare(
    job: Job,
    targets: Sequence[Hardware],
    *,
    data: str | os.PathLike[str] | None = None,
    fewest: bool = False,
    predictor: Predictor | None = None,
) -> list[Plan]:
    """A plan for each target; with `fewest`, on as few of its GPUs as hold the job."""
    predictor = predictor or Predictor.load()
    path = None if data is None else Path(data)
    measured = with_data(job, path)
    plans = []
    for hardware in targets:
        smallest = fewest_gpus(measured, hardware, predictor) if fewest else None
        plans.append(_plan(job, measured, smallest or hardware, path, predictor))
    return plans


def _plan(
    job: Job, measured: Job, hardware: Hardware, data: Path | None, predictor: Predictor
) -> Plan:
    prepared = prepare(measured, hardware)
    restated = job.given.keys() - prepared.given.keys()  # Now in terms that tuning cannot move.
    plan = Plan(
        job=job.replace(**dict.fromkeys(restated)),
        hardware=hardware,
        candidates=Search(prepared, hardware, predictor).candidates(),
        derived={name: value for name, value in prepared.given.items() if name not in job.given},
        data=data,
        notes=assumptions(measured, prepared),
    )
    if job.kind in TRAINING and prepared.settings.dataloader_num_workers is None:
        plan.notes.append("Give --cpus, the cores of a node, to get a data-loader worker count.")
    if not plan.fits:
        plan.ways_out = ways_out(plan, predictor)
    return plan
