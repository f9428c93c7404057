"""Whether arguments appended to a command reach the trainer that it starts."""

import logging
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from vramplan.core import InputError, Job
from vramplan.launch.command import command_of
from vramplan.launch.hydra import split_override
from vramplan.launch.launches import Launch, find_launches, main_launches
from vramplan.launch.shell.syntax import SourceText
from vramplan.launch.shell.trace import Call, Trace, trace
from vramplan.launch.shell.unknowns import without_marks

logger = logging.getLogger(__name__)

# Several, so that a script which takes its own `$1` and shifts is seen to swallow one.
_APPENDED = ("vramplan.first=1", "vramplan.last=1")
_PYTHON = re.compile(r"(?:^|/)(?:python|torchrun|accelerate|deepspeed)[^/]*$|\.py$")
_YAML = re.compile(r"^(?!--config=).*\.ya?ml$")


def trace_command(command: Sequence[str], env: Mapping[str, str] = os.environ) -> Trace:
    """Follows a command in the environment in which it would really run."""
    here = {**env, "PWD": str(Path.cwd())}  # `os.chdir` leaves the variable as it was.
    return trace(SourceText(shlex.join(command), "the command"), here)


def receivers(command: Sequence[str], job: Job, env: Mapping[str, str]) -> Sequence[Launch]:
    """The trainers that the command starts.

    A Python program that none recognises is taken for the job's, if it gets appended arguments
    and no YAML that it reads in a way of its own.
    """
    calls = trace_command(command, env).calls
    if trainers := main_launches(find_launches(calls)):
        return trainers
    marked = trace_command([*command, *_APPENDED], env).calls
    for call, with_marks in reversed(list(zip(calls, marked, strict=False))):
        words = list(pairwise(["", *call.texts]))
        programs = [
            at
            for at, (flag, word) in enumerate(words)
            if word.endswith(".py") or flag in ("-m", "-c")
        ]
        if (
            _forwards(with_marks)
            and programs
            and any(map(_PYTHON.search, call.texts[: programs[0] + 1]))
        ):
            at = programs[0]
            if any(_YAML.search(word) and flag != "--config" for flag, word in words[at:]):
                return []
            logger.warning(
                "What %s sets in its code, such as a batch, is not seen.", call.texts[at][:60]
            )
            return [Launch(command_of(job), job.kind, call.texts[at], call, at + 1)]
    return []


def refusal(command: Sequence[str]) -> str | None:
    """Why appended overrides would be lost, with the line to change.

    None also for a script that cannot be followed: the trial's log must then prove it.
    """
    try:
        calls = trace_command([*command, *_APPENDED]).calls
    except InputError:
        return None
    trainers = main_launches(find_launches(calls))
    for launch in trainers:
        if reason := launch.tool.refuses_overrides(launch):
            return reason
        if _holds(launch.call, _APPENDED[-1]) and not _forwards(launch.call):
            return (
                f"{launch.span}: the script takes the first appended override for an argument of "
                "its own. Give its own arguments in the command, and shift them off before "
                '"$@" is passed on.'
            )
        if not _forwards(launch.call):
            return _lost(launch.call)
        if _is_overruled(launch):
            return (
                f'{launch.span} passes "$@" before settings of its own, and the last of a key '
                f'wins. Move "$@" to the end:\n{_appended_line(launch.call)}'
            )
    if trainers or any(_forwards(call) for call in calls):
        return None
    programs = [call for call in calls if any(map(_PYTHON.search, call.texts))]
    return _lost(programs[-1]) if programs else None


def _forwards(call: Call) -> bool:
    return all(_holds(call, appended) for appended in _APPENDED)


def _holds(call: Call, appended: str) -> bool:
    """As a word of its own, also inside a quoted command for another shell."""
    return any(appended in text.split() for text in call.texts)


def _is_overruled(launch: Launch) -> bool:
    texts = [without_marks(argument.text) for argument in launch.arguments]
    last = max((at for at, text in enumerate(texts) if _APPENDED[-1] in text), default=len(texts))
    return any(split_override(text) or text.startswith("--") for text in texts[last + 1 :])


def _lost(call: Call) -> str:
    """Blames the outermost function or script call that drops the arguments."""
    while call.caller and not _forwards(call.caller) and call.caller.command.span.source.path:
        call = call.caller
    return (
        f'{call.command.span} starts the trainer without passing on "$@". The overrides would be '
        f"lost, and the real job would start as it is written. Change one line:\n"
        f"{_appended_line(call)}"
    )


def _appended_line(call: Call) -> str:
    last = call.command.words[-1].span
    before = last.source.text[: last.end].rpartition("\n")[2]
    after = last.source.text[last.end :].partition("\n")[0]
    return f'- {before}{after}\n+ {before} "$@"{after}'
