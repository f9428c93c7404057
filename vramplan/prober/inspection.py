"""Reading the command that a plan is to run, and refusing one that the plan is not for."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vramplan.core import CannotJudgeError, Hardware, InputError, Job
from vramplan.core.models import load_shape
from vramplan.devices import local_hardware, trainer_env
from vramplan.launch.forwarding import receivers
from vramplan.launch.launches import Launch
from vramplan.launch.reading import Reading
from vramplan.launch.scripts import agreed

logger = logging.getLogger(__name__)

BATCH_FACTORS = {"actor_micro_batch", "gradient_accumulation_steps"}
GENERATION_FACTORS = {"generation_batch_size", "steps_per_generation"}


def inspect(pinned: Job, command: Sequence[str], hardware: Hardware) -> Reading | None:
    """The command's job. None, with a warning, where it cannot be read."""
    env = {**os.environ, **(trainer_env(hardware) if hardware.devices else {})}
    launches, reading, cause = [], None, "It starts no program whose settings can be seen."
    try:
        launches = list(receivers(command, pinned, env))
        reading = agreed([_read(each, pinned, env) for each in launches]) if launches else None
    except (InputError, CannotJudgeError) as error:
        cause = str(error)
    if len(entries := dict.fromkeys(each.entry for each in launches)) > 1:
        raise InputError(f"The overrides would reach {' and '.join(entries)}. Run one at a time.")
    if reading is None:
        logger.warning(
            "The command's own settings cannot be read. %s Only tunable and pinned settings are "
            "appended; the prediction holds only if it has the values that the plan assumed.",
            cause,
        )
    else:
        _refuse_another_job(pinned, reading)
        if not hardware.is_cpu:
            _compare_gpus(pinned, reading, hardware)
        for problem in reading.problems:
            logger.warning("%s", problem)
    return _with_known_batch(pinned, reading) if _accumulates(pinned) else reading


def _read(launch: Launch, job: Job, env: Mapping[str, str]) -> Reading:
    """The launch's job. Of a fork, another version or another back end, only its stated keys."""
    read = launch.tool.reader().read_launch
    versions = {name: job.given[name] for name in job.tool.releases if name in job.given}
    launch = replace(launch, kind=launch.kind or job.kind, versions=versions)
    try:
        return read(launch, env)
    except CannotJudgeError as error:
        reading = read(replace(launch, is_lenient=True), env)
        logger.warning("%s Its keys are read all the same, but the prediction may be off.", error)
    defaults = {n for n, key in job.keys.items() if key.default is not None and not key.fills_in}
    assumed = defaults - reading.stated
    settings = {name: value for name, value in reading.settings.items() if name not in assumed}
    return replace(reading, settings=settings, unresolved=reading.unresolved | {"its defaults": ""})


def _accumulates(job: Job) -> bool:
    """Whether the batch is a product of micro-batch, accumulation and processes."""
    return job.applies("gradient_accumulation_steps")


def _refuse_another_job(job: Job, reading: Reading) -> None:
    """Another model of the same shape is the same job, and one that cannot be looked up may be."""
    advice = "Make a plan for it with `vramplan check SCRIPT --out`."
    if (reading.framework, reading.kind) != (job.framework, job.kind):
        started = f"{reading.kind} in {reading.framework}"
        raise InputError(f"The plan is for {job.title}, and the command starts {started}. {advice}")
    if reading.model in (None, job.model) or "model" in reading.unresolved:
        return
    try:
        shape = load_shape(reading.model, job.settings.trust_remote_code)
    except InputError:
        logger.warning("The command loads %s, for which %s stands in.", reading.model, job.model)
        return
    if shape != job.shape:
        raise InputError(
            f"The plan is for {job.model}, and the command loads {reading.model}. {advice}"
        )


def _compare_gpus(job: Job, reading: Reading, hardware: Hardware) -> None:
    if reading.gpu_count not in (None, hardware.gpu_count):
        difference = f"The command is for {reading.gpu_count} GPUs, and the plan for {hardware}."
        if _accumulates(job):
            raise InputError(f"{difference} The effective batch depends on that: make them agree.")
        logger.warning("%s The plan's are appended.", difference)
    is_implied = _accumulates(job) and "train_batch_size" not in job.given and hardware.devices
    if is_implied and (count := local_hardware().gpu_count) > hardware.gpus_per_node:
        logger.warning("The effective batch is counted for %s, of the %d here.", hardware, count)


def _with_known_batch(pinned: Job, reading: Reading | None) -> Reading | None:
    """Accumulation cannot be set without knowing the batch, so an unknown one must be pinned."""
    unknown = reading.unresolved.keys() if reading else {*BATCH_FACTORS, "rollout_n"}
    is_open = not unknown.isdisjoint(BATCH_FACTORS | GENERATION_FACTORS)
    lacks_samples = "rollout_n" in unknown and pinned.kind == "grpo"
    needed = {"train_batch_size": is_open, "rollout_n": lacks_samples}
    if lacking := [name for name in needed if needed[name] and name not in pinned.given]:
        raise InputError(
            "The command's effective batch cannot be read, and tuning the micro-batch would "
            f"change it. Pin it in the plan: `vramplan suggest ... --set {lacking[0]}=N`."
        )
    if not (reading and is_open):
        return reading
    return replace(
        reading,
        settings={n: v for n, v in reading.settings.items() if n != "steps_per_generation"},
        stated=set(reading.stated) - {"train_batch_size", "completions_per_step"},
    )
