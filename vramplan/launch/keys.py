"""Settings written as a framework's keys and as a command, and read back from those keys."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vramplan.core import DECLARATIONS, InputError, Job, spelling
from vramplan.core.carriage import carries


def written(job: Job, derived: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Each key that the table says to write, with its value.

    `derived` replaces the values of some settings, and None there leaves one out.
    """
    values = job.to_dict() | dict(derived or {})
    return {
        key.names[0]: key.values.get(values[name], values[name])
        for name, key in job.keys.items()
        if key.written == "always" or (key.written == "if_given" and name in job.given)
        if values.get(name) is not None and carries(job, name)
    }


@dataclass
class Found:
    """Settings as a file has them."""

    settings: dict[str, Any] = field(default_factory=dict)
    stated: set[str] = field(default_factory=set)
    """Those that the file spells out. The others are the framework's defaults."""
    unresolved: dict[str, str] = field(default_factory=dict)

    def state(self, **settings: Any) -> None:
        self.settings |= settings
        self.stated |= settings.keys()

    def refuse_unresolved(self) -> None:
        """For a config, in which a value that cannot be read is a mistake and not an unknown."""
        if self.unresolved:
            raise InputError(next(iter(self.unresolved.values())))


def read(
    kind: str,
    framework: str,
    value_of: Callable[[str], Any],
    doubts: Mapping[str, str],
    shown: Callable[[str], str] = str,
) -> Found:
    """The table's settings. `doubts` say why a key's value is not known; `shown` spells a key.

    Of a setting's several keys, the first that departs from the default counts.
    """
    found = Found()
    for name, key in spelling.keys(kind, framework).items():
        # No file decides whether vramplan runs a model's code.
        if key.written == "by_code" or name == "trust_remote_code":
            continue
        departing = (n for n in key.names if n in doubts or value_of(n) not in (None, key.default))
        own = next(departing, key.names[0])
        if own in doubts:
            found.unresolved[name] = f"{shown(own)}: {doubts[own]}"
            continue
        if (value := value_of(own)) is not None:
            found.stated.add(name)
        elif (value := key.default) is None:
            continue
        ours = next((each for each, theirs in key.values.items() if theirs == value), value)
        try:
            found.settings[name] = DECLARATIONS[name].read(ours, shown(own))
        except InputError as error:
            found.unresolved[name] = str(error)
    return found


def shell_text(head: Sequence[str], arguments: Sequence[str]) -> str:
    """The command with one argument a line; a value stays on the line of its `--flag`."""
    lines = [shlex.join(head)]
    previous = ""
    for argument in arguments:
        follows_flag = previous.startswith("--") and "=" not in previous
        if follows_flag and not argument.startswith("--"):
            lines[-1] += f" {shlex.quote(argument)}"
        else:
            lines.append(shlex.quote(argument))
        previous = argument
    return " \\\n    ".join(lines)
