"""`suggest`: from a job and hardware to a plan."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

from vramplan.core import Hardware, Job, Plan
from vramplan.core.carriage import as_launched, precision_problem, with_margin
from vramplan.core.settings.declare import TRAINING
from vramplan.planner.notes import assumption_notes, check_notes
from vramplan.planner.preparation import prepare, with_data
from vramplan.planner.search import Search
from vramplan.planner.ways_out import blocker, fewest_gpus, ways_out
from vramplan.predictor import Predictor

logger = logging.getLogger(__name__)

_OF_THE_BATCH = {"gradient_accumulation_steps", "generation_batch_size", "steps_per_generation"}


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
    sized = []
    problems = {hardware: precision_problem(job, hardware) for hardware in targets}
    for hardware in targets:
        if problems[hardware] and not all(problems.values()):
            logger.warning("%s is left out. %s", hardware.card.name, problems[hardware])
            continue
        smallest = fewest_gpus(measured, hardware, predictor) if fewest else None
        sized.append(smallest or hardware)
    measured = _with_one_batch(measured, sized)
    return [_plan(job, measured, hardware, path, predictor) for hardware in sized]


def _with_one_batch(job: Job, targets: Sequence[Hardware]) -> Job:
    """A default batch may grow with the GPUs, and the times would then be of different jobs."""
    if job.kind not in TRAINING:
        return job
    batches = {job.tool.with_fixed_batch(job, each).settings.train_batch_size for each in targets}
    if len(batches) == 1:
        return job
    if job.given.keys() & _OF_THE_BATCH or not all(batches):
        logger.warning("The batch differs between these cards. Give --train-batch-size alone.")
        return job
    shared = math.lcm(*batches)
    logger.warning("Every card is planned with train_batch_size=%d, so that they compare.", shared)
    return job.replace(train_batch_size=shared)


def _plan(
    job: Job, measured: Job, hardware: Hardware, data: Path | None, predictor: Predictor
) -> Plan:
    hardware = with_margin(job, hardware)
    prepared = prepare(measured, hardware)
    restated = job.given.keys() - prepared.given.keys()  # Now in terms that tuning cannot move.
    plan = Plan(
        job=job.without(restated),
        hardware=hardware,
        candidates=Search(prepared, hardware, predictor).candidates(),
        derived={name: value for name, value in prepared.given.items() if name not in job.given},
        data=data,
        notes=assumption_notes(measured, prepared),
    )
    plan.notes += as_launched(plan.tuned_job)[1] + check_notes(plan.tuned_job)
    if job.kind in TRAINING and prepared.settings.dataloader_num_workers is None:
        plan.notes.append("Give --cpus, the cores of a node, to get a data-loader worker count.")
    if not plan.fits:
        plan.notes.insert(0, blocker(plan, predictor))
        plan.ways_out = ways_out(plan, predictor)
    return plan
