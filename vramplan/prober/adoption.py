"""Binding a plan to the user's command, which has the last word on what decides the result.

A setting decides the result if it has a key and is not tunable. Of such a setting:

    pinned, and the command states another value    stop
    pinned, and the command is silent               it is appended
    not pinned                                      the command's value, or else the framework's
                                                    default, replaces the one that was assumed
    the command's value is not known               nothing is appended
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vramplan import planner
from vramplan.core import DECLARATIONS, Hardware, InputError, Job, Plan
from vramplan.core.plan import Candidate
from vramplan.launch.command import command_of
from vramplan.launch.reading import Reading
from vramplan.planner.preparation import with_data
from vramplan.predictor import Predictor
from vramplan.prober.inspection import BATCH_FACTORS, GENERATION_FACTORS, inspect

logger = logging.getLogger(__name__)

_CAPS = ("max_length", "max_prompt_length")


@dataclass(frozen=True)
class Adoption:
    command: Sequence[str]
    withheld: Collection[str]
    """The framework's keys that stay the command's own."""
    reading: Reading | None = None

    def arguments(self, job: Job, hardware: Hardware, on_top: Mapping[str, Any] = {}) -> list[str]:
        """The command with the job's overrides, and then `on_top`, appended."""
        export = command_of(job).export
        ours = export.config(job, hardware)
        appended = {key: ours[key] for key in ours if key not in self.withheld} | dict(on_top)
        if self.reading and self.reading.respell:
            appended = self.reading.respell(appended, job, hardware)
        return [*self.command, *export.arguments(appended)]


def adopt(plan: Plan, command: Sequence[str], hardware: Hardware, predictor: Predictor) -> Adoption:
    """Take the command's values into the plan, and judge the plan again with them."""
    tool, pinned = command_of(plan.job), pinned_job(plan)
    if (reading := inspect(pinned, command, hardware)) is None:
        # Without a key of its own, a setting is written with a value that nobody gave.
        keyless = [name for name, key in pinned.keys.items() if not (key.names or key.values)]
        withheld = _withheld(pinned, keyless, fills_in=False)
        return Adoption(command, {*withheld, *tool.backend_keys, *tool.export.MODEL_KEYS})
    reading = _with_own_engine(reading, plan.tuned_job)
    unknown = [
        name
        for name in reading.unresolved.keys() - {"gpu_count", *GENERATION_FACTORS}
        if name not in pinned.keys or _decides(pinned, name) or name == "strategy"
    ]
    if unknown:
        message = "Not known from the command, left to it, and predicted as planned: %s."
        logger.warning(message, ", ".join(sorted(unknown)))
    job = _merged(plan, commands_job(pinned, reading, hardware, not unknown), reading)
    if job.to_dict() != plan.base_job.to_dict():
        judge_again(plan, job, hardware, predictor)
    withheld = _withheld(pinned, {*reading.stated, *unknown}, fills_in=not unknown)
    may_name_model = reading.model or {"model", "arguments", "its defaults"} & set(unknown)
    withheld.update(tool.export.MODEL_KEYS if may_name_model else ())
    withheld.update(tool.backend_keys if {"its defaults", "strategy"} & set(unknown) else ())
    return Adoption(command, withheld, reading)


def _with_own_engine(reading: Reading, planned: Job) -> Reading:
    """Where Megatron and FSDP have other keys, no argument turns one into the other."""
    strategies = (reading.settings.get("strategy"), planned.settings.strategy)
    if "strategy" in reading.keyless and strategies.count("megatron") == 1:
        return replace(reading, kept={*reading.kept, "strategy"})
    return reading


def pinned_job(plan: Plan) -> Job:
    """The user's settings, and the derived ones that those or stored log-probs dictate."""
    fixed = ["train_batch_size"] if plan.job.given.keys() >= BATCH_FACTORS else []
    fixed += ["ref_logps_given", "max_length"] if plan.derived.get("ref_logps_given") else []
    return plan.job.unless_given({name: plan.derived.get(name) for name in fixed})


def _decides(job: Job, name: str) -> bool:
    return name in job.keys and not DECLARATIONS[name].tunable


def _withheld(pinned: Job, stated: Collection[str], fills_in: bool) -> set[str]:
    """The keys that are the command's to say.

    The generation batch is written from the command's own, so that the micro-batch cannot move it.
    """
    theirs, ours = set[str](), set[str]()
    for name, key in pinned.keys.items():
        is_ours = name not in stated and (name in pinned.given or (key.fills_in and fills_in))
        is_appended = is_ours or name in GENERATION_FACTORS or not _decides(pinned, name)
        (ours if is_appended else theirs).update(key.names, key.followers)
    return theirs - ours


def commands_job(pinned: Job, reading: Reading, hardware: Hardware, fills_in: bool) -> Job:
    """The command's own job, with the pinned settings that it is silent on. Conflicts stop here."""
    own = reading.job(pinned.model)
    known = reading.stated - reading.unresolved.keys()
    silent = (name for name in pinned.given.keys() - known if not DECLARATIONS[name].tunable)
    job = own.replace(**{name: pinned.given[name] for name in silent})
    job = job.unless_given(reading.late_defaults(job, hardware) if reading.late_defaults else {})
    left_open = job.given.keys() - reading.stated - pinned.given.keys()
    if fills_in:
        job = job.without(n for n, key in job.keys.items() if key.fills_in and n in left_open)
    if job.applies("train_batch_size"):
        job = job.tool.with_fixed_batch(job, hardware)
    conflicts = []
    for name in sorted({*pinned.given, *pinned.tool.implied(pinned.given)}):
        # A pinned alias wins in `job`, so it is judged by the command's own, as on or off.
        is_alias = name not in pinned.given
        ours = _value(pinned, name)
        theirs = _value(own if is_alias and name in known else job, name)
        differs = bool(ours) != bool(theirs) if is_alias else theirs not in (ours, None)
        if differs and (_decides(job, name) or name in reading.kept & own.given.keys()):
            conflicts.append(f"{name} is {ours} in the plan and {theirs} in the command")
    if conflicts:
        raise InputError(
            f"The command conflicts with what you pinned: {'; '.join(conflicts)}. Change the "
            "command, or take the setting out of the plan's `pinned`."
        )
    return job


def _value(job: Job, name: str) -> object:
    value = getattr(job.settings, name)
    if name == "critic_model":
        return value or job.model
    if name == "dtype":
        return job.shape.dtype if value == "auto" else value
    return sorted(value or ["all-linear"]) if name == "lora_target_modules" else value


def _merged(plan: Plan, theirs: Job, reading: Reading) -> Job:
    """The plan's base job, with the command's values in place of the assumed ones."""

    def is_taken(name: str) -> bool:
        if not DECLARATIONS[name].tunable or name in reading.kept:
            return True
        is_appended = name in plan.best.tuned or theirs.keys[name].written == "always"
        return name in reading.stated and not is_appended

    measured = [n for n in plan.derived if DECLARATIONS[n].describes and n not in theirs.keys]
    ours = {n: v for n, v in plan.derived.items() if n in (*measured, "dataloader_num_workers")}
    job = plan.job.unless_given({n: v for n, v in theirs.given.items() if is_taken(n)} | ours)
    before, after = plan.base_job.to_dict(), job.to_dict()
    if plan.data and any(before.get(cap) != after.get(cap) for cap in _CAPS):
        lengths = (name for name in measured if name.endswith("_length"))
        return with_data(job.without(lengths), plan.data)
    return job


def judge_again(plan: Plan, job: Job, hardware: Hardware, predictor: Predictor) -> None:
    """Plans again, unless the best candidate still runs, and fits or needs what it did."""
    before, after, best = plan.base_job.to_dict(), job.to_dict(), plan.best
    if changed := [name for name in job.keys if before.get(name) != after.get(name)]:
        listing = ", ".join(f"{name}={after.get(name)}" for name in changed)
        logger.info("From the command: %s.", listing)
    derived = {name: value for name, value in job.given.items() if name not in plan.job.given}
    kept = [
        Candidate(tuned=each.tuned, prediction=predictor.predict(tuned, hardware), why=each.why)
        for each in plan.candidates
        if all(derived.get(name, value) == value for name, value in each.tuned.items())
        and not planner.problems(tuned := job.unless_given(each.tuned), hardware)
    ]
    now = kept[0].prediction if kept and kept[0].tuned == best.tuned else None
    was = predictor.predict(plan.tuned_job, hardware)
    holds = now and (now.approved or (now.peak_mib, now.refusal) == (was.peak_mib, was.refusal))
    # An engine that the plan did not know of has settings of its own to tune.
    if now and holds and (was.kv_cache_mib or not now.kv_cache_mib):
        plan.candidates, plan.ways_out = kept, []
    else:
        try:
            fresh = planner.suggest(job, hardware, predictor=predictor)
        except InputError as error:
            message = f"With the command's own values, the plan cannot run. {error}"
            raise InputError(message) from error
        logger.warning("With the command's values the pick does not hold, so it is planned again.")
        plan.candidates, plan.ways_out = fresh.candidates, fresh.ways_out
    plan.derived = derived
    plan.notes = [note for note in plan.notes if not note.startswith("Assumed ")]
