"""What a framework is to the rest of vramplan, and the one list of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

from vramplan.core.footprint import STAGES_OF_ROLE, Footprint, Prior, Stages
from vramplan.core.settings import Key, Tuning, Value
from vramplan.core.step import Step

if TYPE_CHECKING:
    from vramplan.core.hardware import Hardware
    from vramplan.core.job import Job
    from vramplan.core.versions import Releases

MODULES = {
    "verl": "vramplan.frameworks.verl",
    "trl": "vramplan.frameworks.trl",
    "nemo-rl": "vramplan.frameworks.nemo_rl",
    "llama-factory": "vramplan.frameworks.llama_factory",
    "vllm": "vramplan.frameworks.vllm",
    "builtin": "vramplan.frameworks.builtin",
}
"""Each exports a `FRAMEWORK`. The first that has a kind of job is that kind's default."""


class SettingsPart(Protocol):
    """A framework's `settings.py`."""

    def keys(self, kind: str) -> Mapping[str, Key]:
        """The settings that a launch carries. They drive `--set`, writing and reading."""

    def defaults(self, kind: str) -> Mapping[str, Value]:
        """What a job is planned with, where that is not the declared default."""


class MemoryPart(Protocol):
    """A framework's `memory.py`."""

    def footprint(self, job: Job, hardware: Hardware) -> Footprint:
        """The job's stages on its fullest device."""


class TimingPart(Protocol):
    """A framework's `timing.py`."""

    def step(self, job: Job, hardware: Hardware) -> Step:
        """The work of one step on the job's slowest device."""


class RulesPart(Protocol):
    """A framework's `rules.py`."""

    def problems(self, job: Job, hardware: Hardware) -> Iterable[str]:
        """Every rule that these settings break, whatever the memory."""


class SpacePart(Protocol):
    """A framework's `space.py`. It leaves alone whatever is in `job.given`."""

    def ladders(self, job: Job, hardware: Hardware) -> Sequence[Sequence[Tuning]]:
        """Every choice. Along one ladder, memory rises and time falls."""

    def side_ladders(self, job: Job, hardware: Hardware, tuning: Tuning) -> list[list[Tuning]]:
        """Batches of stages that rarely limit: raised on top of a tuning, as far as is safe."""

    def handicap(self, job: Job) -> float:
        """A small share added to its time in the ranking, which decides between equals."""

    def why(self, job: Job, hardware: Hardware) -> str:
        """What makes these settings fast, in a sentence."""


class Framework(Protocol):
    """A tool that runs jobs. Subclass it, or `launch.command.Command` if a command starts it."""

    name: str
    kinds: tuple[str, ...]
    settings: SettingsPart
    memory: MemoryPart
    timing: TimingPart
    rules: RulesPart
    space: SpacePart
    start_up_seconds: float
    """Of a trial with a small model."""

    side_kinds: tuple[str, ...] = ()
    """Of `kinds`, those whose default is another framework, wherever that is in `MODULES`."""
    runs_here: bool = False
    """Whether vramplan's own workers run it, so that it takes no command."""
    releases: Mapping[str, Releases] = {}
    """The version settings that it depends on, its own first."""
    priors: Mapping[str, Prior] = {}
    """Of its terms. Without any, its footprint stands as it is until a fit is made."""
    scatter: float = 0
    """One standard deviation of one setting's tensors between people's scripts, as a share."""
    outside_torch: frozenset[str] = frozenset()
    cached: frozenset[str] = frozenset()
    """Its own additions to the two sets of these names in `memory.terms`."""
    kinds_share_terms: bool = False
    """Whether a measurement of one kind of job corrects the others."""
    cuts_prompts: bool = True
    """Whether `max_prompt_length` is a cap, and not merely what the prompts are planned at."""
    templates_text: bool = True
    """Whether a prompt of plain text goes through the chat template."""
    sets_own_margin: bool = False
    """Whether it fills the card to a share of its own, so that what it leaves is the margin."""
    takes_first_fit: bool = False
    """Whether the first ladder that fits is the only one offered."""

    def implied(self, given: Mapping[str, Value]) -> Mapping[str, Value]:
        """The settings that follow from their aliases, so that all else reads just one name."""
        return {}

    def chosen(self, job: Job, hardware: Hardware) -> Mapping[str, Value]:
        """What planning settles before it searches, where the job leaves it open."""
        return {}

    def variant(self, settings: Mapping[str, Value]) -> str | None:
        """Which of several programs such a job runs, where one's runs say nothing of another's."""
        return None

    def card_defaults(self, job: Job, hardware: Hardware) -> Mapping[str, Value]:
        """The defaults that depend on the card or the release, and so are not in the table."""
        return {}

    def with_fixed_batch(self, job: Job, hardware: Hardware) -> Job:
        """The job with its effective batch in terms that no tuning moves."""
        return job

    def epoch_steps(self, job: Job, hardware: Hardware, rows: int) -> int | None:
        """The steps of one pass over so many rows of training data, where that is known."""
        return rows // job.settings.train_batch_size

    def needs_bf16(self, job: Job) -> bool:
        return job.settings.dtype == "bfloat16" or bool(job.settings.bf16)

    def needless(self, job: Job) -> Tuning:
        """Settings whose defaults only waste room, at the values that are enough."""
        return {}

    def traits(self, job: Job, hardware: Hardware) -> dict[str, float]:
        """Positive figures, compared by ratio, that say how far a job is from the fitted runs."""
        return {"model size": job.shape.parameters, "GPU count": hardware.gpu_count}

    def seen_during(self, role: str, job: Job, hardware: Hardware, stages: Stages) -> Stages:
        """The stages whose memory can be on the device while a log or a table says `role`."""
        names = (role, *STAGES_OF_ROLE.get(role, ()))
        return {name: stages[name] for name in names if name in stages}


@cache
def framework_named(name: str) -> Framework:
    """The framework of that name, imported on first use."""
    framework: Framework = import_module(MODULES[name]).FRAMEWORK
    return framework


def frameworks(kind: str | None = None) -> Iterator[Framework]:
    """All of them, or those that run this kind of job, its default first."""
    yield from (
        each
        for is_side in (False, True)
        for each in map(framework_named, MODULES)
        if kind in (None, *each.kinds) and (kind in each.side_kinds) == is_side
    )
