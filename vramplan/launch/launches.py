"""Recognises, among the commands of a script, those that start a trainer or a server."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from vramplan.core import InputError
from vramplan.core.files import is_file
from vramplan.launch.command import Command, ReadPart, commands
from vramplan.launch.shell.state import Argument
from vramplan.launch.shell.syntax import Span
from vramplan.launch.shell.trace import Call
from vramplan.launch.shell.unknowns import first_unknown, is_known, is_unset, without_marks

# These take a trainer's name as text, without starting it.
_ONLY_MENTION = frozenset(
    {"echo", "printf", "cat", "cp", "ls", "grep", "sed", "pgrep", "pkill", "pip", "pip3", "git"}
)
_LAUNCH_MODULES = (
    *("torch.distributed.run", "torch.distributed.launch", "deepspeed.launcher.runner"),
    *("accelerate.commands.launch", "accelerate.commands.accelerate_cli"),
)
_LONGEST_PATH = 1024


class Entry(NamedTuple):
    """A program that a framework recognises as its own."""

    kind: str | None
    """None where the arguments decide it, or vramplan has no such job."""
    name: str
    """The module or subcommand, as written."""
    words: int = 1


@dataclass(frozen=True)
class Launch:
    """A command that starts a trainer or a server. `kind` and `entry` are its `Entry`'s."""

    tool: Command
    kind: str | None
    entry: str
    call: Call
    first_argument: int
    is_lenient: bool = False
    """Whether to read its keys even where the program, or its version, is not the modelled one."""
    versions: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The version settings that the user gave, which decide what its keys mean."""

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.call.arguments[self.first_argument :]

    @property
    def launcher(self) -> tuple[Argument, ...]:
        """What comes before: `srun python -m ...`, `accelerate launch --num_processes 4 ...`."""
        return self.call.arguments[: self.first_argument]

    @property
    def span(self) -> Span:
        return self.call.command.span

    def config_file(self, values: dict[str, Any], doubts: Mapping[str, str]) -> Path | None:
        """The file that `--config` names, which is taken out of the command's `values`."""
        if "config" in doubts:
            raise InputError(f"{self.span}: --config is not known: {doubts['config']}.")
        name, before = str(values.pop("config", "")), self.span.source.text[: self.span.start]
        if name and re.search(
            rf"(?m)^[^#\n]*(?:>|\btee |\bsed -i.* )[ \"']*{re.escape(name)}", before
        ):
            raise InputError(
                f"{self.span}: the script writes {name} itself. Check the file that it makes."
            )
        return self.find(name) if name else None

    def find(self, name: str) -> Path:
        """A file that the command names: from its working folder, else from the script's."""
        script = self.span.source.path or Path()
        paths = [self.call.directory / name, script.parent / name]
        return next(filter(is_file, paths), paths[0])


def find_launches(calls: Iterable[Call]) -> list[Launch]:
    readers = [(tool, tool.reader()) for tool in commands()]
    return [launch for call in calls if (launch := _recognise(call, readers))]


def find_own_programs(calls: Iterable[Call]) -> list[Launch]:
    """The user's own Python programs that take a framework's flags. Their kind is left open."""
    launches = []
    for call in (each for each in calls if not only_mentions(each)):
        words = list(pairwise(["", *map(without_marks, call.texts)]))
        programs = (
            at
            for at, (flag, word) in enumerate(words)
            if word.endswith(".py") or (flag in ("-m", "--module") and word not in _LAUNCH_MODULES)
        )
        if (at := next(programs, None)) is not None:
            options = (Launch(tool, None, words[at][1], call, at + 1) for tool in commands())
            launches += [each for each in options if each.tool.takes(each)][:1]
    return launches


def main_launches(launches: Sequence[Launch]) -> Sequence[Launch]:
    """The trainers. A server beside one only helps it."""
    return [launch for launch in launches if launch.kind != "serve"] or launches


def only_mentions(call: Call) -> bool:
    return Path(without_marks(call.texts[0])).name in _ONLY_MENTION


def _recognise(call: Call, readers: Sequence[tuple[Command, ReadPart]]) -> Launch | None:
    texts = [without_marks(text) for text in call.texts]
    if only_mentions(call):
        return None
    for at, (text, following) in enumerate(pairwise([*texts, ""])):
        if "=" not in text and len(text) <= _LONGEST_PATH:
            for tool, reader in readers:
                if entry := reader.recognise(text.removeprefix("-m"), following):
                    return Launch(tool, entry.kind, entry.name, call, at + entry.words)
    return None


@dataclass(frozen=True)
class Flag:
    name: str
    """Without dashes in front, and with `_` for `-`."""
    values: tuple[str, ...]
    arguments: tuple[Argument, ...]

    @property
    def doubt(self) -> str | None:
        text = "".join(argument.text for argument in self.arguments)
        return None if is_known(text) else str(first_unknown(text))


def split_flags(arguments: Sequence[Argument]) -> tuple[list[Argument], list[Flag]]:
    """What precedes the first flag, and each `--flag`, `--flag=value` or `--flag value...`."""
    groups: list[list[Argument]] = [[]]
    for argument in arguments:
        if re.match(r"--?[A-Za-z]", argument.text):
            groups.append([])
        group = groups[-1]
        has_value = len(group) > 1 or (bool(group) and "=" in group[0].text)
        # `$EXTRA_ARGS` with nothing that sets it counts as empty, like `"$@"`.
        if not (has_value and is_unset(argument.text)):
            group.append(argument)
    flags = []
    for head, *rest in groups[1:]:
        name, equals, value = head.text.partition("=")
        values = (*([value] if equals else []), *(argument.text for argument in rest))
        flags.append(Flag(without_marks(name).lstrip("-").replace("-", "_"), values, (head, *rest)))
    return groups[0], flags
