"""verl's parts, each answering for the RL trainer or for the SFT trainer as the job's kind says."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vramplan.core import Footprint, Hardware, Job
from vramplan.core.settings import Key, Tuning, Value
from vramplan.core.step import Step
from vramplan.frameworks.verl import export, fitted, memory, rules, settings, space, timing
from vramplan.frameworks.verl.sft import export as sft_export
from vramplan.frameworks.verl.sft import memory as sft_memory
from vramplan.frameworks.verl.sft import rules as sft_rules
from vramplan.frameworks.verl.sft import settings as sft_settings
from vramplan.frameworks.verl.sft import space as sft_space
from vramplan.frameworks.verl.sft import timing as sft_timing
from vramplan.frameworks.verl.sft.actor import as_actor

MODEL_KEYS = (*export.MODEL_KEYS, *sft_export.MODEL_KEYS)
arguments = export.arguments
handicap = space.handicap


def keys(kind: str) -> Mapping[str, Key]:
    return (sft_settings.keys if kind == "sft" else settings.keys)(kind)


def defaults(kind: str) -> Mapping[str, Value]:
    return (sft_settings.defaults if kind == "sft" else settings.defaults)(kind)


def footprint(job: Job, hardware: Hardware) -> Footprint:
    return (sft_memory.footprint if job.kind == "sft" else memory.footprint)(job, hardware)


def problems(job: Job, hardware: Hardware) -> Iterable[str]:
    return (sft_rules.problems if job.kind == "sft" else rules.problems)(job, hardware)


def with_default_batch(job: Job, hardware: Hardware) -> Job:
    own = sft_space.with_default_batch if job.kind == "sft" else space.with_default_batch
    return own(job, hardware)


def ladders(job: Job, hardware: Hardware) -> Sequence[Sequence[Tuning]]:
    return (sft_space.ladders if job.kind == "sft" else space.ladders)(job, hardware)


def side_ladders(job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
    return [] if job.kind == "sft" else space.side_ladders(job, hardware, tuning)


def step(job: Job, hardware: Hardware) -> Step:
    return (sft_timing.step if job.kind == "sft" else timing.step)(job, hardware)


def why(job: Job, hardware: Hardware) -> str:
    return (sft_space.why if job.kind == "sft" else space.why)(job, hardware)


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    return (sft_export.config if job.kind == "sft" else export.config)(job, hardware)


def launch_text(job: Job, hardware: Hardware) -> str:
    return (sft_export.launch_text if job.kind == "sft" else export.launch_text)(job, hardware)


def traits(job: Job, hardware: Hardware) -> dict[str, float]:
    """No run of SFT was measured. A switch counts as a doubling."""
    is_sft = job.kind == "sft"
    return fitted.traits(as_actor(job) if is_sft else job, hardware) | {"SFT": 1 + is_sft}
