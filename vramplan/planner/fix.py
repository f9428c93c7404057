"""The smallest change that makes fully given settings fit."""

from collections import defaultdict
from collections.abc import Iterator, Set
from itertools import chain, combinations, product
from typing import Any

from vramplan.core import DECLARATIONS, Hardware, Job, Tuning
from vramplan.frameworks.trainer.batch import accumulation_steps
from vramplan.planner.preparation import prepare
from vramplan.planner.search import Search, cost, ladders, problems
from vramplan.planner.ways_out import fewest_gpus
from vramplan.predictor import Predictor

# A fix that needs more changes than this is found from the planner's own pick instead.
_MOST_CHANGES_TRIED_IN_FULL = 2


def smallest_fix(
    job: Job, hardware: Hardware, predictor: Predictor, fixed: Set[str] = frozenset()
) -> Tuning:
    """The fewest changed tunables, the fastest of those; with `gpu_count` where it takes more GPUs.

    Empty where the job fits as it is, or where nothing helps. It leaves the `fixed` settings.
    """
    if job.applies("train_batch_size"):  # Even a default batch is not the fix's to change.
        job = prepare(job.replace(train_batch_size=job.settings.train_batch_size), hardware)
    if _is_usable(job, hardware, predictor):
        return {}
    if (changes := _fewest_changes(job, hardware, predictor, fixed)) is not None:
        return changes
    more = fewest_gpus(_freed(job, hardware, fixed), hardware, predictor, hardware.gpu_count + 1)
    if more is None:
        return {}
    return {"gpu_count": more.gpu_count} | (_fewest_changes(job, more, predictor, fixed) or {})


def _fewest_changes(
    job: Job, hardware: Hardware, predictor: Predictor, fixed: Set[str]
) -> Tuning | None:
    def is_usable(changes: Tuning) -> bool:
        return _is_usable(_changed(job, hardware, changes), hardware, predictor)

    freed = _freed(job, hardware, fixed)
    search = Search(freed, hardware, predictor)
    for count in range(_MOST_CHANGES_TRIED_IN_FULL + 1):
        if usable := list(filter(is_usable, _changes_of_size(job, freed, hardware, count))):
            best = min(
                usable, key=lambda each: cost(_changed(job, hardware, each), hardware, predictor)
            )
            return _difference(job, _changed(job, hardware, best))
        if count == 1 and not search.anything_fits():
            return None
    changes = _difference(job, job.replace(**search.candidates()[0].tuned))
    for name in list(changes):
        if is_usable(fewer := {key: value for key, value in changes.items() if key != name}):
            changes = fewer
    return _difference(job, _changed(job, hardware, changes))


def _is_usable(job: Job, hardware: Hardware, predictor: Predictor) -> bool:
    return not problems(job, hardware) and predictor.predict_memory(job, hardware).approved


def _freed(job: Job, hardware: Hardware, fixed: Set[str]) -> Job:
    """The job without the tunables that its space searches. Its way of batching stays."""
    if job.applies("use_dynamic_bsz"):
        job = job.replace(use_dynamic_bsz=job.settings.use_dynamic_bsz)
    bare = job.without(n for n in job.given if DECLARATIONS[n].tunable and n != "use_dynamic_bsz")
    if "strategy" in fixed:  # It decides which other settings are searched.
        bare = bare.replace(strategy=job.settings.strategy)
    searched = _values(bare, hardware).keys() | {"precompute_ref_batch_size"}
    held = {name: getattr(job.settings, name) for name in searched & fixed}
    return job.without(searched - {"use_dynamic_bsz"}).replace(**held)


def _values(job: Job, hardware: Hardware) -> dict[str, set[Any]]:
    values: dict[str, set[Any]] = defaultdict(set)
    for rung in chain.from_iterable(ladders(job, hardware)):
        for name, value in rung.items():
            values[name].add(value)
    return values


def _changes_of_size(job: Job, freed: Job, hardware: Hardware, count: int) -> Iterator[Tuning]:
    others = {
        name: sorted(values - {getattr(job.settings, name)})
        for name, values in _values(freed, hardware).items()
        if name != "gradient_accumulation_steps"
    }
    for names in combinations(others, count):
        for values in product(*(others[name] for name in names)):
            yield dict(zip(names, values, strict=True))


def _changed(job: Job, hardware: Hardware, changes: Tuning) -> Job:
    """The changed job, with the accumulation that keeps the effective batch."""
    changed = job.replace(**changes).without(["gradient_accumulation_steps"])
    if not job.applies("gradient_accumulation_steps"):
        return changed
    return changed.replace(gradient_accumulation_steps=accumulation_steps(changed, hardware))


def _difference(before: Job, after: Job) -> Tuning:
    old = {"gradient_accumulation_steps": 1} | before.to_dict()
    return {name: value for name, value in after.to_dict().items() if old.get(name) != value}
