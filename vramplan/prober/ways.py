"""How a plan's settings reach a command: as appended flags, or inside its process."""

import ast
import os
import re
import sys
from collections.abc import Sequence
from enum import Enum
from itertools import pairwise
from pathlib import Path

from vramplan.core import InputError, Plan
from vramplan.core.files import is_file, read_text
from vramplan.launch.command import Steerable
from vramplan.launch.forwarding import trace_command
from vramplan.launch.launches import find_launches, only_mentions
from vramplan.launch.shell.trace import Call

_MAX_SOURCE_BYTES = 2**22
_BUILD_NO_TRAINER = {*sys.stdlib_module_names, "numpy", "psutil", "torch", "yaml"}
_LAUNCHERS = re.compile(r"(?:torch\.distributed|accelerate|deepspeed)\b")


class Way(Enum):
    FLAGS = "The program is known to obey appended flags."
    WATCHED_FLAGS = "Flags are appended, and a trial is stopped if it trains without a Trainer."
    INSIDE = "Nothing is appended."


def way_of(plan: Plan, command: Sequence[str]) -> Way:
    """Judged from the sources, since an unknown flag breaks a script and a missing one runs it."""
    if not isinstance(plan.job.tool, Steerable):
        return Way.FLAGS
    if plan.from_script:
        return Way.INSIDE
    try:
        calls = [call for call in trace_command(command).calls if not only_mentions(call)]
    except InputError:
        calls = []
    if find_launches(calls):
        return Way.FLAGS
    ways = {_way_of_source(source) for call in calls if (source := _source(call)) is not None}
    if not ways:  # Flags could keep the batch only if the plan says what it is.
        return Way.WATCHED_FLAGS if "train_batch_size" in plan.job.given else Way.INSIDE
    for way in (Way.FLAGS, Way.INSIDE):
        if way in ways:
            return way
    return Way.WATCHED_FLAGS


def _way_of_source(source: str) -> Way:
    if "ModelConfig" in source and re.search("TrlParser|HfArgumentParser", source):
        return Way.WATCHED_FLAGS
    takes_flags = all(name in source for name in ("per_device_train_batch_size", "max_steps"))
    builds_trainer = re.search(r"Trainer\b|TrainingArguments|\btrl\b", source)
    if takes_flags and "argparse" in source and not builds_trainer:
        return Way.FLAGS
    return Way.WATCHED_FLAGS if _imports(source) <= _BUILD_NO_TRAINER else Way.INSIDE


def _imports(source: str) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return {"what this Python cannot parse"}
    names = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    names += ["." * n.level + (n.module or "") for n in nodes if isinstance(n, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def _source(call: Call) -> str | None:
    """The text of the Python program that a call starts. Of a module elsewhere, its import."""
    for flag, word in pairwise(["", *call.texts]):
        if flag == "-c" and "python" in call.texts[0]:
            return word
        is_module = flag in ("-m", "--module") and not _LAUNCHERS.match(word)
        if is_module or word.endswith((".py", ".ipynb")):
            name = f"{word.replace('.', os.sep)}.py" if is_module else word
            if is_file(path := call.directory / name) and Path(name).suffix == ".py":
                return read_text(path, _MAX_SOURCE_BYTES)
            return "import elsewhere"
    return None
