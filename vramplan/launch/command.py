"""A framework that a command starts: how its launch is written, read and tried."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from vramplan.core import Hardware, InputError, Job, Measurement, Tuning
from vramplan.core.framework import Framework, frameworks
from vramplan.core.versions import package_of

if TYPE_CHECKING:
    from vramplan.launch.launches import Entry, Launch
    from vramplan.launch.reading import LoggedCommand, Reading
    from vramplan.launch.shell.syntax import Span


class TimedStep(NamedTuple):
    job: Job
    """With the batch and the lengths that the step had."""
    seconds: float
    tokens: float | None = None
    """Over all devices."""


class Timing(NamedTuple):
    job: Job
    """With the lengths that the timed steps have."""
    passes: int
    """In one of its steps, on one device."""
    step_tokens: float
    """Over all devices, on average."""
    cycle_steps: int = 1
    """Steps that share one round of generation."""


class ExportPart(Protocol):
    """A framework's `export.py`."""

    @property
    def MODEL_KEYS(self) -> tuple[str, ...]:
        """Those that name the model."""

    def config(self, job: Job, hardware: Hardware) -> dict[str, Any]:
        """The job by the framework's own keys, dotted where its config nests."""

    def arguments(self, values: Mapping[str, Any]) -> list[str]:
        """Keys and values for the command: quoted for Hydra if need be, not for a shell."""

    def launch_text(self, job: Job, hardware: Hardware) -> str:
        """Text to paste into a shell."""


class ReadPart(Protocol):
    """A framework's `read.py`."""

    def recognise(self, word: str, following: str) -> Entry | None:
        """What a word of a command starts, if it is this framework's."""

    def read_launch(self, launch: Launch, env: Mapping[str, str]) -> Reading:
        """The job that a command describes."""

    def read_config(
        self, path: Path, raw: Mapping[Any, Any], env: Mapping[str, str]
    ) -> Reading | None:
        """The job that a YAML file describes, if it is this framework's. `raw` is its content."""

    def edit(self, launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
        """Where the command gives the key, if it does, and the shell text that sets it."""


class TrialPart(Protocol):
    """A framework's `trial.py`."""

    @property
    def STEPS(self) -> int:
        """Of training. Without any, it is a server, and the trial ends when `is_ready`."""

    def config(self, job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
        """What to change for a few worst-case steps that leave nothing outside `scratch`."""

    def doubt(self, job: Job, log: Path, scratch: Path) -> str | None:
        """Why the log does not prove that the overrides took effect and steps ran, if so."""

    def timed(self, job: Job, hardware: Hardware, log: Path, scratch: Path) -> TimedStep | None:
        """A finished trial's last step, where its log or its output times it."""


class LivePart(Protocol):
    """A framework's `live.py`: its trainer as a running script has it. See `vramplan.steering`."""

    @property
    def ARGUMENTS(self) -> tuple[str, ...]:
        """The settings that `tune` chooses."""

    def read(self, script: Mapping[str, Any], pinned: Mapping[str, Any]) -> Reading:
        """The job of a script's description. Its `kept` are what cannot be set in the process."""

    def fields(self, job: Job, hardware: Hardware, names: frozenset[str]) -> dict[str, Any]:
        """The trainer's fields for those of the job's settings."""

    def trial_fields(
        self, job: Job, hardware: Hardware, scratch: Path, names: frozenset[str]
    ) -> tuple[dict[str, Any], int | None]:
        """What a trial changes on top, and the length that its rows are to be given."""

    def timing(self, job: Job, hardware: Hardware, script: Mapping[str, Any]) -> Timing:
        """How a trial's timed steps stand to the job's."""


@runtime_checkable
class Command(Framework, Protocol):
    """`reader` and `trial` are imported when asked for, which keeps them off `suggest`'s path."""

    export: ExportPart
    entry_points: str
    """What `check` knows it by, for an error message."""
    log_signs: tuple[bytes, ...]
    """Text in a log that gives it away."""
    backend_keys: tuple[str, ...] = ()
    """Those that choose a back end or a layout. A command that is not wholly read keeps its own."""
    trial_env: Mapping[str, str] = {}

    def reader(self) -> ReadPart: ...

    def trial(self) -> TrialPart: ...

    def overrides(self, job: Job, hardware: Hardware) -> list[str]:
        """The whole job as arguments."""
        return self.export.arguments(self.export.config(job, hardware))

    def unsaid(self, job: Job) -> Tuning:
        """Settings, defaults too, that reading its command would not give back."""
        return {}

    def claims(self, keys: Collection[str]) -> bool:
        """Whether these keys prove a job to be its own, though another framework has some too."""
        return False

    def takes(self, program: Launch) -> bool:
        """Whether a Python program that no framework knows by name is given this one's flags."""
        return False

    def refuses_overrides(self, launch: Launch) -> str | None:
        """Why this way to start it would not read `export.arguments`, if so."""
        return None

    def is_ready(self, line: str) -> bool:
        """Whether a line of the log says that a server is up."""
        return False

    def command_in_log(self, log: str) -> LoggedCommand | None:
        """The job that a log prints, if it is this framework's."""
        return None

    def measurements_from_log(
        self, path: Path, card: str | None, model: str | None, settings: Mapping[str, Any]
    ) -> Sequence[Measurement]:
        """What its log teaches. The other arguments supply, or overrule, what the log says."""
        return ()


@runtime_checkable
class Steerable(Command, Protocol):
    """One whose settings can be applied inside the process of a user's own script."""

    def live(self) -> LivePart: ...

    @property
    def packages(self) -> list[str]:
        return [package_of(setting) for setting in self.releases]


def live_command() -> Steerable:
    """The framework that a script's Trainer is planned as."""
    return next(each for each in frameworks() if isinstance(each, Steerable))


def commands() -> Iterator[Command]:
    return (each for each in frameworks() if isinstance(each, Command))


def command_of(job: Job) -> Command:
    if not isinstance(job.tool, Command):
        raise InputError(f"{job.kind} runs on vramplan's own engine. Leave out the command.")
    return job.tool
