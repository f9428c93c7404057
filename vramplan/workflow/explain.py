"""`explain` with the job at hand: a fix from the planner, and only advice that is still open."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

from vramplan.core import Job, format_mib
from vramplan.core.cards import catalog
from vramplan.launch.command import commands
from vramplan.launch.logs import Diagnosis
from vramplan.launch.logs.advice import UTILIZATION, Change
from vramplan.launch.logs.failures import NUMBER
from vramplan.launch.scripts import read_text_of_script
from vramplan.launch.shell.syntax import SourceText
from vramplan.workflow.check import Check, Fix
from vramplan.workflow.check_input import CheckedFile

# torch's message and vLLM's both give CUDA's total.
_CARD_GIB = re.compile(rf"total capac\w+ of ({NUMBER}) GiB|/({NUMBER}) GiB\) on startup")
_SAME_CARD = 0.01
_FULLEST_SHARE = 0.95
_BY_TOKENS = ("ppo_max_token_len_per_gpu", "log_prob_max_token_len_per_gpu")


def job_in_log(path: Path, log: str) -> CheckedFile | None:
    """The job, where the log holds enough of it to name the model."""
    for logged in filter(None, (tool.command_in_log(log) for tool in commands())):
        source = SourceText(shlex.join(logged.words), "the log's config")
        reading, _ = read_text_of_script(source, {}, logged.versions)
        if reading.model:
            reading = replace(reading, settings=reading.settings | logged.versions)
            return CheckedFile(path, reading, is_editable=False)
    return None


def card_in_log(log: str) -> str | None:
    """A catalog card of the size that the log gives, which is all that memory depends on."""
    if not (found := _CARD_GIB.search(log)):
        return None
    size_gib = found[1] or found[2]
    errors = {name: abs(c.usable_mib / 1024 / float(size_gib) - 1) for name, c in catalog().items()}
    nearest = min(errors, key=errors.__getitem__)
    return nearest if errors[nearest] < _SAME_CARD else f"{size_gib}GiB"


def fix_after(diagnosis: Diagnosis, check: Check) -> Fix | None:
    """The smallest fix. None where the prediction saw no failure, and so cannot size one."""
    return None if diagnosis.is_of_host or _is_surprise(check) else check.fix()


def _is_surprise(check: Check) -> bool:
    return check.prediction.label == "within_margin"


def differences(script: CheckedFile, logged: CheckedFile | None) -> list[str]:
    """A note where the log is of a run with other settings than the script has now."""
    ours, theirs = script.reading.settings, logged.reading if logged else script.reading
    names = sorted(theirs.stated & ours.keys() & theirs.settings.keys())
    listing = ", ".join(
        f"{name} is {theirs.settings[name]} in the log and {ours[name]} in the script"
        for name in names
        if theirs.settings[name] != ours[name]
    )
    return [f"The log is of another run, so no fix was planned: {listing}."] if listing else []


def notes(diagnosis: Diagnosis, check: Check) -> list[str]:
    prediction, job, hardware = check.prediction, check.job, check.hardware
    what = f"The job is taken as {job.title} of {job.model} on {hardware}"
    if diagnosis.is_of_host:
        need = f"{format_mib(prediction.host_mib)} of a node's RAM" if prediction.host_mib else ""
        return [f"{what}, which should need about {need}."] if need else []
    found = [f"{what}, with a predicted peak of {format_mib(prediction.peak_mib)}."]
    if _is_surprise(check):
        found.append(
            "By that it should have fitted, so something is missing from the prediction, or "
            "another program holds the card. No fix is planned: `vramplan probe` measures "
            "what fits."
        )
    if unmodelled := check.file.reading.unmodelled:
        found.append(f"Not modelled: {', '.join(unmodelled)}.")
    return found + check.problems


def still_open(changes: list[Change], job: Job) -> list[Change]:
    return [each for each in changes if _can_move(each, job)]


def _can_move(change: Change, job: Job) -> bool:
    name = change.setting
    if name == "gpu_count":
        return True
    is_dynamic = job.applies("use_dynamic_bsz") and job.settings.use_dynamic_bsz
    is_idle = name.endswith("micro_batch") if is_dynamic else name in _BY_TOKENS
    if is_idle or not job.applies(name):
        return False
    value = getattr(job.settings, name)
    if change.direction in ("on", "off"):
        return bool(value) != (change.direction == "on")
    if change.direction == "raise":
        return name != UTILIZATION or value < _FULLEST_SHARE
    least = 0 if name == "dataloader_num_workers" else 1
    return bool(value != least)
