"""`tune`: a trainer's arguments with the fastest settings that fit, from inside its script."""

import copy
import logging
import math
import re
import sys
from typing import Any, TypeVar

from vramplan import planner
from vramplan.core import (
    MIB,
    CannotJudgeError,
    DoesNotFitError,
    Hardware,
    InputError,
    Job,
    Plan,
    VramplanError,
    format_mib,
)
from vramplan.core.plan import Candidate
from vramplan.devices import local_hardware
from vramplan.devices.of_script import devices_of
from vramplan.launch.command import live_command
from vramplan.launch.reading import Reading
from vramplan.memory.runtime import CONTEXT_MIB
from vramplan.predictor import Predictor
from vramplan.steering import arguments
from vramplan.steering.describe import describe
from vramplan.steering.ranks import from_first_rank

logger = logging.getLogger(__name__)

Arguments = TypeVar("Arguments")
_AS_OPTION = re.compile(r"--set |: --(?:gpus?|memory) [^ ]*(?=\.$)")


def tune(
    args: Arguments,
    model: Any,
    peft_config: Any = None,
    dataset: Any = None,
    hardware: Hardware | str | None = None,
) -> Arguments:
    """A copy of any `TrainingArguments` with the fastest settings that are predicted to fit.

    It chooses the micro-batch, accumulation, checkpointing, loader workers and the reference's
    batch, and keeps the effective batch. `model` is an id, a folder or a loaded model. `dataset`
    gives real lengths. `hardware` defaults to the devices of this launch. Every rank must call it,
    and gets rank 0's answer. Raises DoesNotFitError, with the ways out, where nothing fits.
    """
    if not hasattr(args, "per_device_train_batch_size") or isinstance(args, type):
        raise InputError(
            f"tune takes a trainer's TrainingArguments first, not {type(args).__name__}: "
            "vramplan.tune(args, model)."
        )
    if isinstance(dataset, (dict, str)):
        raise InputError("`dataset` must be the training split itself, as the trainer gets it.")
    hardware = Hardware(hardware) if isinstance(hardware, str) else hardware
    given = {"args": args, "model": model, "peft_config": peft_config, "train_dataset": dataset}
    tuned, packages = copy.copy(args), live_command().packages
    arguments.apply(tuned, from_first_rank(lambda: _fields(describe(given, packages), hardware)))
    return tuned


def _fields(script: dict[str, Any], hardware: Hardware | None) -> dict[str, Any]:
    live = live_command().live()
    reading = live.read(script, {})
    hardware = hardware or _own_hardware(script)
    own = reading.job()
    own = own.tool.with_fixed_batch(own, hardware)
    free = frozenset(live.ARGUMENTS) - reading.kept
    plan = _plan(own, free, reading, hardware)
    if not plan.fits:
        raise _refusal(plan, script["model"])
    chosen = live.fields(plan.tuned_job, hardware, free)
    listing = ", ".join(f"{name}={chosen[name]}" for name in sorted(chosen))
    peak = f"{format_mib(plan.best.prediction.peak_mib)} of {format_mib(hardware.capacity_mib)}"
    words = [f"vramplan: {listing}; predicted peak {peak} on {hardware}."]
    if doubts := _unbounded(reading):
        words.append(f"Not modelled: {', '.join(doubts)}. `vramplan probe` measures that.")
    _say(" ".join([*words, *reading.notes]))
    return chosen


def _plan(own: Job, free: frozenset[str], reading: Reading, hardware: Hardware) -> Plan:
    """What is not modelled gets room; where it has no bound, settings that fit stay."""
    predictor, job = Predictor.load(), own.without(free)
    room_share = 1 - 1 / (1 + sum(reading.most_growth.values()))
    margin_mib = hardware.margin_mib + math.ceil(room_share * hardware.limit_mib)
    hardware = hardware.replace(margin_mib=margin_mib)
    if _unbounded(reading):
        if (prediction := predictor.predict(own, hardware)).approved:
            return Plan(own, hardware, [Candidate(tuned={}, prediction=prediction)])
        job = job.unless_given({"gradient_checkpointing": True})
    return planner.suggest(job, hardware, predictor=predictor)


def _refusal(plan: Plan, model: dict[str, Any]) -> VramplanError:
    if model.get("has_frozen") and not model["adapter"]:
        return CannotJudgeError(
            f"With every weight trained it would not fit {plan.hardware}, and freezing some is not "
            "modelled. `vramplan probe` measures it."
        )
    ways_out = "".join(f"\n  - {_AS_OPTION.sub('', way)}" for way in plan.ways_out)
    return DoesNotFitError(
        f"No setting of this {plan.job.kind} job fits {plan.hardware}. {plan.notes[0]}"
        + (f" Ways out:{ways_out}" if ways_out else "")
    )


def _unbounded(reading: Reading) -> list[str]:
    return [
        each for each in reading.unmodelled if each.partition("=")[0] not in reading.most_growth
    ]


def _own_hardware(script: dict[str, Any]) -> Hardware:
    """The launch's devices. What this job holds on them already is part of its prediction."""
    node = local_hardware(devices_of(script))
    own_mib = script["model"].get("bytes_on_gpu", 0) / MIB + CONTEXT_MIB
    return node.replace(
        gpu_count=script["processes"],
        nodes=script["processes"] // script["local_processes"],
        occupied_mib=max(0, round(node.occupied_mib - own_mib)),
    )


def _say(line: str) -> None:
    """Through `logging` where the script lets this logger speak; most set up none."""
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info("%s", line)
    else:
        print(line, file=sys.stderr, flush=True)
