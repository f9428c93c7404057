"""Recognises, among the commands of a script, those that start a trainer or a server."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vramplan.launch.shell.state import Argument
from vramplan.launch.shell.syntax import Span, Word
from vramplan.launch.shell.trace import Call, is_file
from vramplan.launch.shell.unknowns import NOT_SET, first_unknown, is_known, without_marks

# These take a trainer's name as text, without starting it.
_ONLY_MENTION = frozenset(
    {"echo", "printf", "cat", "cp", "ls", "grep", "sed", "pgrep", "pkill", "pip", "pip3", "git"}
)
_LONGEST_PATH = 1024
_VERL = re.compile(
    r"(?:^|[/.])(main_ppo(?:_\w+)?(?:\.py)?)$"
    r"|^(?:verl\.(?:trainer|experimental)|recipe)\.[\w.]*(?:main|trainer)\w*$"
)
_TRL_KINDS = {"dpo": "dpo", "grpo": "grpo", "sft": "sft", "reward": "rm"}
_TRL_SCRIPT = re.compile(r"(?:^|/)trl[./]scripts[./](\w+?)(?:\.py)?$")
_NEMO_SCRIPT = re.compile(r"(?:^|/)examples/run_(dpo|rm|sft|grpo)\w*\.py$")
_VLLM_SERVER = re.compile(r"^vllm\.entrypoints\.(?:openai\.)?api_server$")


@dataclass(frozen=True)
class Launch:
    framework: str
    kind: str | None
    """None where the arguments decide it, or vramplan has no such job."""
    entry: str
    """The module or subcommand, as written."""
    call: Call
    first_argument: int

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

    def find(self, name: str) -> Path:
        """A file that the command names: from its working folder, else from the script's."""
        script = self.span.source.path or Path()
        paths = [self.call.directory / name, script.parent / name]
        return next(filter(is_file, paths), paths[0])


def find_launches(calls: Iterable[Call]) -> list[Launch]:
    return [launch for launch in map(_recognise, calls) if launch]


def _recognise(call: Call) -> Launch | None:
    texts = [without_marks(argument.text) for argument in call.arguments]
    if Path(texts[0]).name in _ONLY_MENTION:
        return None
    for at, text in enumerate(texts):
        text = text.removeprefix("-m")
        program, subcommand = text.rpartition("/")[2], "".join(texts[at + 1 : at + 2])
        if "=" in text or len(text) > _LONGEST_PATH:
            continue
        if _VERL.search(text):
            return Launch("verl", None, text, call, at + 1)
        if program == "vllm" and subcommand == "serve":
            return Launch("vllm", "serve", "vllm serve", call, at + 2)
        if _VLLM_SERVER.match(text):
            return Launch("vllm", "serve", text, call, at + 1)
        if program == "trl" and subcommand in (*_TRL_KINDS, "kto", "rloo"):
            return Launch("trl", _TRL_KINDS.get(subcommand), f"trl {subcommand}", call, at + 2)
        if script := _TRL_SCRIPT.search(text):
            return Launch("trl", _TRL_KINDS.get(script[1]), text, call, at + 1)
        if script := _NEMO_SCRIPT.search(text):
            return Launch("nemo-rl", script[1], text, call, at + 1)
    return None


def written_words(call: Call) -> list[Word]:
    return [word for word in call.command.words if isinstance(word, Word)]


def is_unset_variable(argument: Argument) -> bool:
    """`$EXTRA_ARGS` on its own, with nothing that sets it: like `"$@"`, it counts as empty."""
    return not without_marks(argument.text) and first_unknown(argument.text).why == NOT_SET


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
        if not (has_value and is_unset_variable(argument)):
            group.append(argument)
    flags = []
    for head, *rest in groups[1:]:
        name, equals, value = head.text.partition("=")
        values = (*([value] if equals else []), *(argument.text for argument in rest))
        flags.append(Flag(without_marks(name).lstrip("-").replace("-", "_"), values, (head, *rest)))
    return groups[0], flags
