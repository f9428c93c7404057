"""Binding a plan to a running script, which has the last word on what decides the result."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vramplan import planner
from vramplan.core import DECLARATIONS, Hardware, InputError, Job, Plan
from vramplan.core.models import load_shape
from vramplan.core.shape import ModelShape
from vramplan.devices import local_hardware
from vramplan.devices.of_script import devices_of
from vramplan.launch.command import live_command
from vramplan.launch.reading import Reading
from vramplan.predictor import Predictor
from vramplan.prober.adoption import commands_job, judge_again, pinned_job

logger = logging.getLogger(__name__)

Script = Mapping[str, Any]
"""What `steering.describe` made of a trainer."""

_AFRESH = "Or leave the plan to `vramplan probe`, which writes one that does not exist yet."
_ADDED_TOKENS = 1024


def plan_of(script: Script, hardware: Hardware) -> Plan:
    """A plan with nothing pinned, so that it follows the script when that is edited."""
    reading = live_command().live().read(script, {})
    own = reading.job()
    job = _left_open(own.tool.with_fixed_batch(own, hardware), reading)
    plan = planner.suggest(job, hardware)
    bare = Job(job.kind, job.model, job.framework)
    derived = dict(plan.base_job.given)
    # The planner's notes are about a printed command, but for the first where nothing fits.
    notes = plan.notes[: not plan.fits] + reading.notes + _unmodelled_notes(reading)
    return replace(plan, job=bare, derived=derived, notes=notes, from_script=True)


def hardware_of(script: Script, memory_mib: int | None = None) -> Hardware:
    node = local_hardware(devices_of(script), memory_mib)
    count = script["processes"]
    return node.replace(gpu_count=count, nodes=count // script["local_processes"])


def adopt_script(plan: Plan, script: Script, hardware: Hardware) -> frozenset[str]:
    """Take the script's job into the plan. Returns the settings that are the plan's to set."""
    pinned = pinned_job(plan)
    reading = live_command().live().read(script, pinned.given)
    _refuse_another_job(plan, reading, script, hardware)
    own = commands_job(pinned, reading, hardware, fills_in=False)
    job = planner.prepare(plan.job.unless_given(_left_open(own, reading).given), hardware)
    if job.to_dict() != plan.base_job.to_dict():
        judge_again(plan, job, hardware, Predictor.load())
        for note in reading.notes + _unmodelled_notes(reading):
            logger.warning("%s", note)
    return _settable(job, reading)


def check_flags_arrived(job: Job, script: Script, hardware: Hardware, passes: int | None) -> None:
    """Stop a program that took the flags, and then set its batch itself.

    With the plan's accumulation and its own micro-batch, it would train on another batch.
    """
    if "get_train_dataloader" in script["own_parts"]:
        raise InputError(
            "The script has a data loader of its own, which the flag for the micro-batch does not "
            f"reach. {_AFRESH.replace('Or leave', 'Leave')}"
        )
    names = frozenset({"actor_micro_batch", "gradient_accumulation_steps"})
    sent = live_command().live().fields(job, hardware, names)
    sent |= {"gradient_accumulation_steps": passes} if passes else {}
    if lost := [name for name in sent if script["fields"][name] != sent[name]]:
        raise InputError(
            f"The plan's settings did not arrive: the script has {lost[0]}="
            f"{script['fields'][lost[0]]}, where its flag says {sent[lost[0]]}. Take that out of "
            f"its code. {_AFRESH}"
        )


def _unmodelled_notes(reading: Reading) -> list[str]:
    listing = ", ".join(reading.unmodelled)
    return [f"Not modelled, so only a trial tells what it needs: {listing}."] if listing else []


def _settable(job: Job, reading: Reading) -> frozenset[str]:
    return frozenset(name for name in job.keys if DECLARATIONS[name].tunable) - reading.kept


def _left_open(own: Job, reading: Reading) -> Job:
    return own.without(_settable(own, reading))


def _refuse_another_job(plan: Plan, reading: Reading, script: Script, hardware: Hardware) -> None:
    job = plan.job
    shape = load_shape(reading.model or job.model, job.settings.trust_remote_code)
    if reading.kind != job.kind or not _is_alike(shape, job.shape):
        raise InputError(
            f"The plan is for {job.kind} of {job.model}, and the script runs {reading.kind} of "
            f"{script['model']['name'] or 'another model'}. Plan that. {_AFRESH}"
        )
    used = devices_of(script)
    planned = ",".join(name.removeprefix("cuda:") for name in hardware.devices)
    planned = f"cpu:{hardware.gpus_per_node}" if hardware.is_cpu else planned
    if script["processes"] != hardware.gpu_count or {*used.split(",")} != {*planned.split(",")}:
        raise InputError(
            f"The plan is for {hardware} (--devices {planned}), and the script runs "
            f"{script['processes']} process(es) on --devices {used}. The effective batch depends "
            f"on that: make them agree. {_AFRESH}"
        )


def _is_alike(one: ModelShape, other: ModelShape) -> bool:
    """But for a few added tokens."""
    in_layers = [each.parameters - each.embedding_parameters for each in (one, other)]
    return in_layers[0] == in_layers[1] and abs(one.vocab_size - other.vocab_size) <= _ADDED_TOKENS
