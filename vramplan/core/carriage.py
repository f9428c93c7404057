"""Which of a job's settings its launch carries, so that what is predicted is what is launched."""

from functools import cache

from vramplan.core import spelling
from vramplan.core.framework import framework_named
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.settings import DECLARATIONS, Tuning
from vramplan.core.versions import release, version_of


def carries(job: Job, name: str) -> bool:
    """Whether the framework, in the job's version, has a key for the setting at its value."""
    key = job.keys.get(name)
    if key is None or key.in_program:
        return False
    if key.values and getattr(job.settings, name) not in key.values:
        return False
    if key.since is None:
        return True
    return release(version_of(job, next(iter(job.tool.releases)))) >= release(key.since)


def left_behind(job: Job) -> Tuning:
    """The given settings that differ from their default and that no key carries."""
    usual = spelling.defaults(job.kind, job.framework)
    doubtful = filter(_not_always_carried(job.kind, job.framework).__contains__, job.given)
    return {n: job.given[n] for n in doubtful if job.given[n] != usual[n] and not carries(job, n)}


@cache
def _not_always_carried(kind: str, framework: str) -> set[str]:
    keys = spelling.keys(kind, framework)
    sure = {name for name, key in keys.items() if not (key.values or key.since or key.in_program)}
    return set() if framework_named(framework).runs_here else DECLARATIONS.keys() - sure


def described(job: Job) -> Tuning:
    """The settings left behind that describe the data, checkpoint or software, and still count."""
    return {n: value for n, value in left_behind(job).items() if DECLARATIONS[n].describes}


def as_launched(job: Job) -> tuple[Job, list[str]]:
    """The job without the settings that its command would ignore, and a note that names them."""
    lost = {n: value for n, value in left_behind(job).items() if not DECLARATIONS[n].describes}
    if not lost:
        return job, []
    listing = ", ".join(f"{name}={value}" for name, value in lost.items())
    note = (
        f"The command does not carry {listing}: {job.framework} has no key for that, so the "
        "prediction is without it."
    )
    return job.without(lost), [note]


def precision_problem(job: Job, hardware: Hardware) -> str | None:
    """Why the card cannot run the job's precision, if so."""
    if hardware.card.bf16 or hardware.is_cpu or not job.tool.needs_bf16(as_launched(job)[0]):
        return None
    lacking = f"The {hardware.card.name} has no bf16"
    if job.settings.bf16:
        return f"{lacking}. Set bf16=false and fp16=true."
    if job.tool.needs_bf16(job.replace(dtype="float16")):
        return f"{lacking}, in which {job.framework} computes. Choose a newer card."
    return f"{lacking}. Set dtype=float16."


def with_margin(job: Job, hardware: Hardware) -> Hardware:
    """The hardware with the margin that holds for this job, unless the user chose one."""
    is_ours = hardware.to_spec().margin_mib is None and not hardware.is_cpu
    return hardware.replace(margin_mib=0) if is_ours and job.tool.sets_own_margin else hardware
