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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from vramplan import planner
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.plan import Plan
from vramplan.core.settings import DECLARATIONS
from vramplan.devices import trainer_env
from vramplan.launch.command import command_of
from vramplan.launch.forwarding import receivers
from vramplan.launch.launches import Launch
from vramplan.launch.reading import Reading
from vramplan.launch.scripts import agreed
from vramplan.planner.preparation import with_data
from vramplan.predictor import Predictor

logger = logging.getLogger(__name__)

_ACCUMULATION = "gradient_accumulation_steps"
_BATCH_FACTORS = ("actor_micro_batch", _ACCUMULATION)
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
        ours = {
            key: value
            for key, value in export.config(job, hardware).items()
            if key not in self.withheld
        }
        return [*self.command, *export.arguments({**ours, **on_top})]


def adopt(plan: Plan, command: Sequence[str], hardware: Hardware, predictor: Predictor) -> Adoption:
    """Take the command's values into the plan, and judge the plan again with them."""
    tool = command_of(plan.job)
    reading = _read(plan.job, command, hardware)
    if reading is not None:
        _refuse_another_job(plan.job, reading)
    _refuse_unknown_batch(plan.job, reading, hardware)
    if reading is None:
        return Adoption(command, {*_withheld(plan.job, (), is_read=False), *tool.backend_keys})
    job = _merged(plan, reading, hardware)
    if job.to_dict() != plan.base_job.to_dict():
        _judge_again(plan, job, hardware, predictor)
    if unknown := [
        name for name in reading.unresolved if _decides(job, name) and name not in plan.job.given
    ]:
        logger.warning(
            "The command's %s cannot be read, and stays as it is. "
            "The prediction assumes the plan's.",
            ", ".join(unknown),
        )
    stated = {*reading.stated, *(reading.unresolved.keys() - plan.job.given.keys())}
    model_keys = tool.export.MODEL_KEYS if reading.model else ()
    return Adoption(command, {*_withheld(plan.job, stated, is_read=True), *model_keys})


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


def _withheld(pinned: Job, stated: Collection[str], is_read: bool) -> set[str]:
    """The keys that only settings have which are the command's to say."""
    theirs, ours = set[str](), set[str]()
    for name, key in pinned.keys.items():
        is_ours = name in pinned.given or (key.fills_in and is_read)
        is_appended = not _decides(pinned, name) or (is_ours and name not in stated)
        (ours if is_appended or name in _RESTATED else theirs).update(key.names, key.followers)
    return theirs - ours


def _refuse_unknown_batch(job: Job, reading: Reading | None, hardware: Hardware) -> None:
    """Where accumulation makes up the batch, it cannot be set without knowing the batch."""
    if not job.applies(_ACCUMULATION):
        return
    if reading and reading.gpu_count not in (None, hardware.gpu_count) and not hardware.is_cpu:
        raise InputError(
            f"The command starts {reading.gpu_count} processes, and the plan is for "
            f"{hardware.gpu_count}. The effective batch depends on that: make them agree."
        )
    is_pinned = "train_batch_size" in job.given or job.given.keys() >= set(_BATCH_FACTORS)
    if not is_pinned and (reading is None or reading.unresolved.keys() & _BATCH_FACTORS):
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
    if not reading.model or reading.model.lower() == job.model.lower():
        return
    is_folder = any(Path(model).expanduser().is_dir() for model in (reading.model, job.model))
    try:
        is_same = (
            is_folder
            and Job(
                job.kind,
                reading.model,
                job.framework,
                trust_remote_code=job.settings.trust_remote_code,
            ).shape
            == job.shape
        )
    except InputError:
        is_same = False
    if not is_same:
        raise InputError(
            f"The plan is for the model {job.model}, and the command loads {reading.model}. "
            "Make them agree, or make a plan with `vramplan check SCRIPT --out`."
        )


def _merged(plan: Plan, reading: Reading, hardware: Hardware) -> Job:
    """The plan's base job, with the command's values in place of the assumed ones."""
    planned = plan.job
    pinned = {**planned.given}
    if plan.derived.get("ref_logps_given"):  # The stored log-probs hold for that length alone.
        pinned |= {
            name: plan.derived[name]
            for name in ("ref_logps_given", "max_length")
            if name in plan.derived
        }
    own = reading.job(planned.model)
    silent = {name for name in own.given if name not in reading.stated}
    own = own.replace(
        **{name: None for name in silent if name in own.keys and own.keys[name].fills_in}
    )
    # With the command's own tunables, which are factors of its batch.
    filled = own.replace(
        **{
            name: value
            for name, value in pinned.items()
            if name not in reading.stated and not DECLARATIONS[name].tunable
        }
    )
    if planned.given.keys() >= set(_BATCH_FACTORS) and "train_batch_size" not in reading.stated:
        filled = filled.replace(**{name: planned.given[name] for name in _BATCH_FACTORS})
    if reading.late_defaults:
        late = reading.late_defaults(filled, hardware).items()
        filled = filled.replace(
            **{n: v for n, v in late if n not in filled.given and not filled.keys[n].fills_in}
        )
    if filled.applies("train_batch_size"):
        filled = filled.tool.with_fixed_batch(filled, hardware)
    _refuse_conflicts(planned.replace(**pinned), own, filled, reading)

    written = command_of(planned).export.config(plan.tuned_job, hardware)
    taken = {
        name: value
        for name, value in filled.given.items()
        if not DECLARATIONS[name].tunable
        or name in reading.kept
        or _stays(plan, name, reading, written)
    }
    measured = {name: value for name, value in plan.derived.items() if _is_ours(planned, name)}
    job = planned.replace(**measured | taken).replace(**pinned)
    if plan.data and any(
        job.to_dict().get(cap) != plan.base_job.to_dict().get(cap) for cap in _CAPS
    ):
        lengths = [name for name in measured if name.endswith("_length") and name not in pinned]
        job = with_data(job.replace(**dict.fromkeys(lengths)), plan.data)
    return job


def _is_ours(job: Job, name: str) -> bool:
    """Whether a derived setting is planning's own: neither an assumption nor a command's."""
    return name == "dataloader_num_workers" or (
        DECLARATIONS[name].describes and name not in job.keys
    )


def _stays(plan: Plan, name: str, reading: Reading, written: Mapping[str, Any]) -> bool:
    """Whether the command's value of a tunable setting is launched: the plan appends no other."""
    is_set = name in plan.best.tuned or any(key in written for key in plan.job.keys[name].names)
    return (
        name in reading.stated
        and not (is_set and name not in plan.derived)
        and name != "dataloader_num_workers"
    )


def _refuse_conflicts(pinned: Job, own: Job, filled: Job, reading: Reading) -> None:
    """`filled` is the command's job `own`, with the pinned settings that it does not state."""

    def value(job: Job, name: str) -> object:
        found = getattr(job.settings, name)
        return sorted(found or ["all-linear"]) if name == "lora_target_modules" else found

    conflicts = []
    for name in {*pinned.given, *pinned.tool.implied(pinned.given)}:
        # An alias of the other's may have won on either side.
        theirs = own if name in reading.stated and name in (*own.given, "lora_rank") else filled
        is_fixed = _decides(pinned, name) or name in reading.kept
        ours, stated = value(pinned, name), value(theirs, name)
        if name not in pinned.given:  # It follows from an alias, which says only whether it is on.
            is_fixed = is_fixed and (bool(ours) != bool(stated) or isinstance(ours, str))
        if is_fixed and stated not in (ours, None):
            conflicts.append(f"{name} is {ours} in the plan and {stated} in the command")
    if conflicts:
        raise InputError(
            f"The command conflicts with what you pinned: {'; '.join(sorted(conflicts))}. Change "
            "the command, or take the setting out of the plan's `pinned`."
        )


def _judge_again(plan: Plan, job: Job, hardware: Hardware, predictor: Predictor) -> None:
    """The candidates stay if the best of them still runs and fits. Otherwise it plans again."""
    before, after = plan.base_job.to_dict(), job.to_dict()
    if changes := [
        f"{name}={after.get(name)}"
        for name in after | before
        if before.get(name) != after.get(name) and name in job.keys
    ]:
        logger.info("From the command: %s.", ", ".join(changes))
    plan.derived = {name: value for name, value in job.given.items() if name not in plan.job.given}
    plan.notes = [note for note in plan.notes if not note.startswith("Assumed ")]
    kept = [
        msgspec.structs.replace(
            each, prediction=predictor.predict(plan.job_with(each.tuned), hardware)
        )
        for each in plan.candidates
        if all(plan.derived.get(name, value) == value for name, value in each.tuned.items())
        and not planner.problems(plan.job_with(each.tuned), hardware)
    ]
    if kept and kept[0].tuned == plan.best.tuned and kept[0].prediction.approved:
        plan.candidates, plan.ways_out = kept, []
        return
    fresh = planner.suggest(job, hardware, predictor=predictor)
    plan.candidates, plan.ways_out = fresh.candidates, fresh.ways_out
    logger.warning(
        "With the command's values the plan's pick does not hold, so it was planned again."
    )
