"""What fits around the pick: predictions over the two settings that move memory most."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vramplan import planner
from vramplan.core import Job, Plan, Prediction
from vramplan.predictor import Predictor

MOST_VALUES = 9
UTILIZATION = "vllm_gpu_memory_utilization"
UTILIZATIONS = tuple(tenths / 10 for tenths in range(1, 10))


@dataclass(frozen=True)
class Cell:
    prediction: Prediction | None
    """The prediction, or None where the framework would refuse these values."""
    problem: str
    is_pick: bool
    trials: list[int]
    """The positions in `plan.trials` of those with these values."""


@dataclass(frozen=True)
class FitMap:
    across: str
    down: str | None
    columns: list[Any]
    rows: dict[Any, list[Cell]]


def fit_map(plan: Plan, predictor: Predictor) -> FitMap:
    pick = plan.tuned_job
    has_engine = plan.best.prediction.kv_cache_mib is not None
    across, down = _axes(pick, has_engine)
    tried = [plan.base_job.replace(**trial.tuned) for trial in plan.trials]
    searched = _searched(plan, across, down)

    def place(job: Job) -> tuple[Any, Any]:
        return getattr(job.settings, across), getattr(job.settings, down) if down else None

    def values(name: str) -> list[Any]:
        offered = UTILIZATIONS if name == UTILIZATION else [each.get(name) for each in searched]
        return _thin([getattr(job.settings, name) for job in (pick, *tried)], offered)

    def cell(column: Any, row: Any) -> Cell:
        job = _unpinned(pick).replace(**{across: column}, **({down: row} if down else {}))
        problems = planner.problems(job, plan.hardware)
        return Cell(
            prediction=None if problems else predictor.predict_memory(job, plan.hardware),
            problem=problems[0] if problems else "",
            is_pick=place(pick) == (column, row),
            trials=[
                position
                for position, other in enumerate(tried)
                if place(other) == (column, row) and _axes(other, has_engine) == (across, down)
            ],
        )

    columns = values(across)
    rows = values(down)[::-1] if down else [None]
    return FitMap(across, down, columns, {row: [cell(c, row) for c in columns] for row in rows})


def _axes(job: Job, has_engine: bool) -> tuple[str, str | None]:
    if job.kind in ("precompute", "score"):
        return "max_num_batched_tokens", None
    if job.kind == "generate":
        return "max_num_seqs", "max_num_batched_tokens"
    if job.kind == "serve":
        return "max_num_seqs", UTILIZATION
    batch = "ppo_max_token_len_per_gpu" if job.settings.use_dynamic_bsz else "actor_micro_batch"
    return batch, UTILIZATION if has_engine else "gradient_checkpointing"


def _searched(plan: Plan, *names: str | None) -> list[dict[str, Any]]:
    """The planner's own choices, were these settings not pinned."""
    job = _unpinned(plan.base_job, *filter(None, names))
    if plan.tuned_job.settings.use_dynamic_bsz:
        job = job.replace(use_dynamic_bsz=True)
    return planner.tunings(job, plan.hardware)


def _unpinned(job: Job, *names: str) -> Job:
    """The job without these settings or accumulation, which then keeps the effective batch."""
    return job.without([*names, "gradient_accumulation_steps"])


def _thin(marked: list[Any], offered: Iterable[Any]) -> list[Any]:
    """The marked values, the pick's first, and an even spread of the others."""
    kept = set(list(dict.fromkeys(marked))[:MOST_VALUES])
    others = sorted(set(offered) - kept - {None})
    room = min(MOST_VALUES + 1 - len(kept), len(others))
    last = len(others) - 1
    return sorted(kept | {others[round(at * last / max(room - 1, 1))] for at in range(room)})
