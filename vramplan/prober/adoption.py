"""Binding a plan to the user's command, which has the last word on what decides the result.

A setting decides the result if it has a key and is not tunable. Of such a setting:

    pinned, and the command states another value    stop
    pinned, and the command is silent               it is appended
    not pinned                                      the command's value, or else the framework's
                                                    default, replaces the one that was assumed
"""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vramplan import planner
from vramplan.core import DECLARATIONS, CannotJudgeError, Hardware, InputError, Job, Plan
from vramplan.core.models import load_shape
from vramplan.core.plan import Candidate
from vramplan.devices import trainer_env
from vramplan.launch.command import command_of
from vramplan.launch.forwarding import receivers
from vramplan.launch.launches import Launch
from vramplan.launch.reading import Reading
from vramplan.launch.scripts import agreed
from vramplan.planner.preparation import with_data
from vramplan.predictor import Predictor

logger = logging.getLogger(__name__)

_BATCH_FACTORS = {"actor_micro_batch", "gradient_accumulation_steps"}
# Written from the command's own batch, so that a tuned micro-batch does not move it.
_RESTATED = ("generation_batch_size", "steps_per_generation")
_CAPS = ("max_length", "max_prompt_length")


@dataclass(frozen=True)
class Adoption:
    command: Sequence[str]
    withheld: Collection[str]
    """The framework's keys that stay the command's own."""

    def arguments(self, job: Job, hardware: Hardware, on_top: Mapping[str, Any] = {}) -> list[str]:
        """The command with the job's overrides, and then `on_top`, appended."""
        export = command_of(job).export
        ours = export.config(job, hardware)
        appended = {key: ours[key] for key in ours if key not in self.withheld}
        return [*self.command, *export.arguments({**appended, **on_top})]


def adopt(plan: Plan, command: Sequence[str], hardware: Hardware, predictor: Predictor) -> Adoption:
    """Take the command's values into the plan, and judge the plan again with them."""
    tool, pinned = command_of(plan.job), _pinned(plan)
    reading = _read(pinned, command, hardware)
    if reading is not None:
        _refuse_another_job(pinned, reading)
    if pinned.applies("gradient_accumulation_steps"):
        _refuse_unknown_batch(pinned, reading, hardware)
    if reading is None:
        return Adoption(command, {*_withheld(pinned, stated=None), *tool.backend_keys})
    job = _merged(plan, _commands_job(pinned, reading, hardware), reading)
    if job.to_dict() != plan.base_job.to_dict():
        _judge_again(plan, job, hardware, predictor)
    unknown = sorted(
        name for name in reading.unresolved.keys() - pinned.given if _decides(job, name)
    )
    if unknown:
        logger.warning("The command's %s is not known: the plan's is assumed.", ", ".join(unknown))
    model_keys = tool.export.MODEL_KEYS if reading.model else ()
    return Adoption(command, {*_withheld(pinned, {*reading.stated, *unknown}), *model_keys})


def _pinned(plan: Plan) -> Job:
    """The user's settings, and the derived ones that those or stored log-probs dictate."""
    fixed = ["train_batch_size"] if plan.job.given.keys() >= _BATCH_FACTORS else []
    fixed += ["ref_logps_given", "max_length"] if plan.derived.get("ref_logps_given") else []
    return plan.job.unless_given({name: plan.derived.get(name) for name in fixed})


def _read(job: Job, command: Sequence[str], hardware: Hardware) -> Reading | None:
    """The command's job. None, with a warning, where it cannot be read."""
    env = {**os.environ, **(trainer_env(hardware) if hardware.devices else {})}
    try:
        if launches := receivers(command, job, env):
            alike = (each for each in launches if each.entry == launches[-1].entry)
            return agreed(
                [_read_launch(replace(each, kind=each.kind or job.kind), env) for each in alike]
            )
        cause = "It starts no program that vramplan can follow."
    except (InputError, CannotJudgeError) as error:
        cause = str(error)
    logger.warning(
        "The command's own settings cannot be read. %s Only pinned and tunable settings are "
        "appended; the prediction holds only if the command has the values that the plan assumed.",
        cause,
    )
    return None


def _read_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    """Of a fork or another version, the keys are read as if it were the modelled one."""
    try:
        return launch.tool.reader().read_launch(launch, env)
    except CannotJudgeError as error:
        reading = launch.tool.reader().read_launch(replace(launch, is_lenient=True), env)
        logger.warning(
            "%s Its keys are read as %s's, so the prediction may be off.", error, reading.framework
        )
        return reading


def _decides(job: Job, name: str) -> bool:
    return name in job.keys and not DECLARATIONS[name].tunable


def _withheld(pinned: Job, stated: Collection[str] | None) -> set[str]:
    """The keys that are the command's to say. `stated` is None where it cannot be read."""
    theirs, ours = set[str](), set[str]()
    for name, key in pinned.keys.items():
        is_ours = name in pinned.given or (key.fills_in and stated is not None)
        is_appended = not _decides(pinned, name) or (is_ours and name not in (stated or ()))
        (ours if is_appended or name in _RESTATED else theirs).update(key.names, key.followers)
    return theirs - ours


def _refuse_unknown_batch(job: Job, reading: Reading | None, hardware: Hardware) -> None:
    """Where accumulation makes up the batch, it cannot be set without knowing the batch."""
    if reading and reading.gpu_count not in (None, hardware.gpu_count) and not hardware.is_cpu:
        raise InputError(
            f"The command starts {reading.gpu_count} processes, and the plan is for "
            f"{hardware.gpu_count}. The effective batch depends on that: make them agree."
        )
    is_unknown = reading is None or reading.unresolved.keys() & _BATCH_FACTORS
    if is_unknown and "train_batch_size" not in job.given:
        raise InputError(
            "The command's effective batch cannot be read, and tuning the micro-batch would "
            "change it. Pin it in the plan: `vramplan suggest ... --train-batch-size N`."
        )


def _refuse_another_job(job: Job, reading: Reading) -> None:
    if (reading.framework, reading.kind) != (job.framework, job.kind):
        raise InputError(
            f"The plan is for {job.title}, and the command starts {reading.kind} in "
            f"{reading.framework}. Make a plan for it with `vramplan check SCRIPT --out`."
        )
    if reading.model and not _is_same_model(job, reading.model):
        raise InputError(
            f"The plan is for the model {job.model}, and the command loads {reading.model}. "
            "Make them agree, or make a plan with `vramplan check SCRIPT --out`."
        )


def _is_same_model(job: Job, model: str) -> bool:
    """A folder counts as a copy of any model of its shape."""
    with suppress(InputError):
        if any(Path(each).expanduser().is_dir() for each in (model, job.model)):
            return load_shape(model, job.settings.trust_remote_code) == job.shape
    return model.lower() == job.model.lower()


def _commands_job(pinned: Job, reading: Reading, hardware: Hardware) -> Job:
    """The command's own job, with the pinned settings that it is silent on. Conflicts stop here."""
    own = reading.job(pinned.model)
    silent = pinned.given.keys() - reading.stated
    job = own.replace(
        **{name: pinned.given[name] for name in silent if not DECLARATIONS[name].tunable}
    )
    job = job.unless_given(reading.late_defaults(job, hardware) if reading.late_defaults else {})
    left_open = job.given.keys() - reading.stated - pinned.given.keys()
    job = job.without(name for name, key in job.keys.items() if key.fills_in and name in left_open)
    if job.applies("train_batch_size"):
        job = job.tool.with_fixed_batch(job, hardware)
    conflicts = []
    for name in sorted({*pinned.given, *pinned.tool.implied(pinned.given)}):
        # A pinned alias wins in `job`, so it is judged by the command's own, as on or off.
        is_alias = name not in pinned.given
        ours, theirs = (
            _value(pinned, name),
            _value(own if is_alias and name in reading.stated else job, name),
        )
        differs = bool(ours) != bool(theirs) if is_alias else theirs not in (ours, None)
        if differs and (_decides(job, name) or name in reading.kept):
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
    return sorted(value or ["all-linear"]) if name == "lora_target_modules" else value


def _merged(plan: Plan, theirs: Job, reading: Reading) -> Job:
    """The plan's base job, with the command's values in place of the assumed ones."""

    def is_taken(name: str) -> bool:
        if not DECLARATIONS[name].tunable or name in reading.kept:
            return True
        is_appended = name in plan.best.tuned or theirs.keys[name].written == "always"
        return name in reading.stated and not is_appended

    measured = [
        name for name in plan.derived if DECLARATIONS[name].describes and name not in theirs.keys
    ]
    ours = {
        name: plan.derived[name]
        for name in {*measured, "dataloader_num_workers"} & plan.derived.keys()
    }
    job = plan.job.unless_given({n: v for n, v in theirs.given.items() if is_taken(n)} | ours)
    before, after = plan.base_job.to_dict(), job.to_dict()
    if plan.data and any(before.get(cap) != after.get(cap) for cap in _CAPS):
        return with_data(
            job.without(name for name in measured if name.endswith("_length")), plan.data
        )
    return job


def _judge_again(plan: Plan, job: Job, hardware: Hardware, predictor: Predictor) -> None:
    """The candidates stay if the best of them still runs and fits. Otherwise it plans again."""
    before, after, best = plan.base_job.to_dict(), job.to_dict(), plan.best
    if changed := [name for name in job.keys if before.get(name) != after.get(name)]:
        logger.info(
            "From the command: %s.", ", ".join(f"{name}={after.get(name)}" for name in changed)
        )
    derived = {name: value for name, value in job.given.items() if name not in plan.job.given}
    kept = [
        Candidate(tuned=each.tuned, prediction=predictor.predict(tuned, hardware), why=each.why)
        for each in plan.candidates
        if all(derived.get(name, value) == value for name, value in each.tuned.items())
        and not planner.problems(tuned := job.unless_given(each.tuned), hardware)
    ]
    holds = kept and kept[0].tuned == best.tuned and kept[0].prediction.approved
    # An engine that the plan did not know of has settings of its own to tune.
    if holds and (best.prediction.kv_cache_mib or not kept[0].prediction.kv_cache_mib):
        plan.candidates, plan.ways_out = kept, []
    else:
        try:
            fresh = planner.suggest(job, hardware, predictor=predictor)
        except InputError as error:
            raise InputError(
                f"With the command's own values, the plan cannot run. {error}"
            ) from error
        logger.warning("With the command's values the pick does not hold, so it is planned again.")
        plan.candidates, plan.ways_out = fresh.candidates, fresh.ways_out
    plan.derived = derived
    plan.notes = [note for note in plan.notes if not note.startswith("Assumed ")]
