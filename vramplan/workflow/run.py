"""The third step: running a plan, or planning and running in one go.

The planner and the prober are imported where they are used, so that workers start before them.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vramplan.core import DoesNotFitError, Hardware, InputError, Job
from vramplan.core.measurement import now
from vramplan.core.plan import Plan, RunRecord
from vramplan.core.settings.declare import BUILTIN
from vramplan.core.units import format_mib, parse_seconds
from vramplan.inputs import lengths_of
from vramplan.runner.batch import BatchRun
from vramplan.runner.dispatch import Tally
from vramplan.runner.local import LocalPool
from vramplan.runner.pool import Pool
from vramplan.runner.records import finished_label, record_run

logger = logging.getLogger(__name__)

_DEFAULT_ENDINGS = {
    "generate": ".generated.jsonl",
    "score": ".scored.jsonl",
    "precompute": ".precomputed",
}


@dataclass(frozen=True)
class RunResult:
    """What `vramplan.run` returns. A field that does not apply to the job is None."""

    exit_status: int
    """The command's own status; for a built-in job, 1 if some rows failed."""
    seconds: float
    peak_mib: float | None
    predicted_peak_mib: float
    out: Path | None = None
    rows: int | None = None
    """The rows in the output, failed ones and those of an earlier invocation included."""
    failed: int | None = None
    resumed_rows: int | None = None
    model_tokens: int | None = None
    """The tokens that this invocation passed through the model."""
    generated_tokens: int | None = None
    """The generated tokens in the output."""
    truncated: int | None = None
    """The completions that were cut off at their cap."""
    engine: str | None = None
    settings_arrived: bool | None = None
    """Whether the script's Trainer had the plan's settings when it began to train."""


def run(
    plan: Plan,
    out: str | os.PathLike[str] | None = None,
    *,
    command: Sequence[str] | None = None,
    overwrite: bool = False,
    probe: bool = True,
    budget: str | float | None = None,
    ray: str | None = None,
) -> RunResult:
    """Execute the plan, and record the run in it and in the user's measurements.

    A built-in job's plan runs on its data and writes `out` (by default named after
    the input, in the current folder); the same call resumes a broken run. Unless it is confirmed
    here, it is probed first, within `budget`. `ray` is the address of a cluster to run on.
    Any other plan needs the trainer's `command`, which gets the plan's overrides.
    """
    if plan.job.kind not in BUILTIN:
        return _launch(plan, command or ())
    if command:
        raise InputError(f"A {plan.job.kind} plan runs by itself and takes no command. Drop it.")
    if plan.data is None:
        raise InputError(
            "The plan has no input. Make it again with `vramplan suggest --data FILE`."
        )
    if out is None:
        out = re.split(r"[.*?[]", plan.data.name)[0] + _DEFAULT_ENDINGS[plan.job.kind]
    start_pool = partial(_pool_for, plan, ray)
    return run_batch(
        plan.tuned_job, plan.data, Path(out), start_pool, plan, overwrite, probe, budget
    )


def _launch(plan: Plan, command: Sequence[str]) -> RunResult:
    if not command:
        raise InputError(
            f"A {plan.job.kind} plan runs through your own command: "
            "`vramplan run PLAN.yaml -- bash train.sh`."
        )

    from vramplan.prober.real_run import launch

    launched = launch(plan, command)
    return RunResult(**launched._asdict(), predicted_peak_mib=plan.best.prediction.peak_mib)


def run_batch(
    job: Job,
    data: Path,
    out: Path,
    start_pool: Callable[[], tuple[Pool, Hardware]],
    plan: Plan | None = None,
    overwrite: bool = False,
    probe: bool = True,
    budget: str | float | None = None,
) -> RunResult:
    """Plan a built-in job unless it has a plan for this card, probe it, and run it.

    The workers start first, so that they import while this process plans.
    """
    started = time.monotonic()
    budget_seconds = None if budget is None else parse_seconds(budget)
    with BatchRun(job, data, out, overwrite=overwrite) as batch:
        pool, hardware = start_pool()
        with closing(pool):
            plan = _plan_for(hardware, plan, job, batch)
            _refuse_what_cannot_fit(plan)
            rows_left = batch.resume(_job_to_run(plan, hardware))
            if rows_left and probe:
                _probe(plan, hardware, rows_left, budget_seconds)
            return _execute(plan, hardware, batch, pool, rows_left, started)


def _pool_for(plan: Plan, ray: str | None) -> tuple[Pool, Hardware]:
    if ray is None:
        from vramplan.prober.context import hardware_here

        hardware = hardware_here(plan)
        return LocalPool(hardware, plan.tuned_job.settings.devices_per_replica), hardware

    from vramplan.runner.cluster import join_cluster

    planned = plan.hardware
    cpu_workers = planned.gpu_count if planned.is_cpu else None
    pool, node = join_cluster(ray, cpu_workers, planned.memory_mib)
    return pool, node.replace(margin_mib=planned.to_spec().margin_mib)


def _plan_for(hardware: Hardware, plan: Plan | None, job: Job, batch: BatchRun) -> Plan:
    from vramplan.planner import suggest

    if plan is None:
        # The run itself says what each row loses.
        measured = job.unless_given(lengths_of(job, batch.tables, warns=False))
        plan = suggest(batch.with_its_engine(measured), hardware)
        plan.data = batch.tables[0].path
    if hardware.card.name != plan.hardware.card.name:
        logger.warning("The plan was made for %s; planning again for %s.", plan.hardware, hardware)
        fresh = suggest(_with_engine_named(plan.base_job), hardware)
        plan.hardware, plan.candidates, plan.ways_out = hardware, fresh.candidates, fresh.ways_out
        plan.confirmed = None
    return plan


def _with_engine_named(job: Job) -> Job:
    return job.replace(engine=job.tool.variant(job.given)) if job.applies("engine") else job


def _probe(plan: Plan, hardware: Hardware, rows: int, budget_seconds: float | None) -> None:
    if hardware.devices:
        from vramplan.prober import probe_before_run

        probe_before_run(plan, rows, budget_seconds)
    elif plan.confirmed is None:
        logger.info("No probe on a cluster: `vramplan probe` on one of its nodes confirms a plan.")


def _execute(
    plan: Plan, hardware: Hardware, batch: BatchRun, pool: Pool, rows_left: int, started: float
) -> RunResult:
    job = _job_to_run(plan, hardware)
    tally = Tally(job, rows_left)
    if rows_left:
        logger.info("%s", _describe(plan, hardware))
        batch.compute(pool, tally)
    pool.close()  # The devices are free while the output is written.
    written = batch.write(job)
    failed, has_generated = written.failed, job.kind == "generate"
    seconds = round(time.monotonic() - started, 2)
    peak_mib = round(max(pool.memory.peaks_mib), 1) if rows_left else None
    if peak_mib is not None:
        plan.timeline = pool.memory.timeline
        plan.last_run = RunRecord(
            peak_mib=peak_mib, seconds=seconds, created=now(), rows=batch.rows, failed=failed
        )
        for too_large in tally.out_of_memory:
            record_run(too_large, hardware, "memory_failure")
        # After a shrink the peak is that of the settings that failed, not of those that finished.
        if tally.model_tokens and not tally.out_of_memory:
            label = finished_label(peak_mib, hardware)
            record_run(tally.job, hardware, label, peak_mib=peak_mib, seconds=seconds)
    return RunResult(
        exit_status=int(failed > 0),
        seconds=seconds,
        peak_mib=peak_mib,
        predicted_peak_mib=plan.best.prediction.peak_mib,
        out=batch.output.path,
        rows=batch.rows,
        failed=failed,
        resumed_rows=batch.rows - rows_left,
        model_tokens=tally.model_tokens,
        generated_tokens=written.generated_tokens if has_generated else None,
        engine=_with_engine_named(job).settings.engine,
        truncated=written.truncated if has_generated else None,
    )


def _job_to_run(plan: Plan, hardware: Hardware) -> Job:
    """The tuned job with its precision spelled out, which the journal and the output record."""
    job = plan.tuned_job
    if job.settings.dtype != "auto":
        return job
    half = "bfloat16" if hardware.card.bf16 else "float16"
    return job.replace(dtype="float32" if hardware.is_cpu else half)


def _refuse_what_cannot_fit(plan: Plan) -> None:
    """Refuse a predicted failure. A close call runs, since workers can shrink their batch."""
    prediction = plan.best.prediction
    if prediction.label == "memory_failure" and plan.confirmed is None:
        need = f"about {format_mib(prediction.peak_mib)} for {prediction.limiting_stage}"
        ways_out = " ".join(plan.ways_out)
        raise DoesNotFitError(
            f"{plan.job.model} does not fit {plan.hardware}: it needs {need}. {ways_out}".strip()
        )


def _describe(plan: Plan, hardware: Hardware) -> str:
    where = str(hardware) if hardware.devices else f"each node's {hardware}"
    settings = ", ".join(f"{name}={plan.settings[name]}" for name in plan.best.tuned)
    peak = format_mib(plan.best.prediction.peak_mib)
    if engine := _with_engine_named(plan.tuned_job).settings.engine:
        where += f" with the {engine} engine"
    return f"Running on {where}{f' ({settings})' if settings else ''}; predicted peak {peak}."
