"""Trainers that vramplan does not model, whose files look like those of one that it does."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vramplan.core import CannotJudgeError
from vramplan.launch.launches import only_mentions
from vramplan.launch.shell.trace import Call
from vramplan.launch.shell.unknowns import without_marks


class _Signs(NamedTuple):
    command: str
    """A pattern for its command, with the words joined by blanks."""
    key: str = ""
    other_keys: tuple[str, ...] = ()
    """Its YAML has `key`, and one of these, at the top."""


_TOOLS = {
    "axolotl": _Signs(
        r"axolotl train|-m axolotl\.cli\S*",
        "base_model",
        ("sequence_len", "micro_batch_size", "datasets", "adapter"),
    ),
    "ms-swift": _Signs(
        r"(?:swift|megatron) (?:sft|rlhf|pt)|\S*swift[./]cli[./]\S+",
        "model",
        ("train_type", "tuner_type", "rlhf_type"),
    ),
    "OpenRLHF": _Signs(r"openrlhf[./]cli[./]\S+"),
    "EasyR1": _Signs(
        r"-m verl\.trainer\.main|worker\.actor\.\S+=\S*", "worker", ("algorithm", "trainer")
    ),
}


def refuse_their_commands(calls: Iterable[Call]) -> None:
    for call in calls:
        text = without_marks(" ".join(call.texts), "?")
        for name, signs in _TOOLS.items():
            if re.search(rf"(?:^|[ /])(?:{signs.command})(?: |$)", text) and not only_mentions(
                call
            ):
                raise CannotJudgeError(f"{call.command.span} starts {name}, which is not modelled.")


def refuse_their_config(name: str, raw: Mapping[Any, Any]) -> None:
    for tool, signs in _TOOLS.items():
        if signs.key in raw and not raw.keys().isdisjoint(signs.other_keys):
            raise CannotJudgeError(f"{name} is a config of {tool}, which is not modelled.")
