"""A shell's variables, and how two possible sets of them become one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vramplan.core import InputError
from vramplan.launch.shell.syntax import Span
from vramplan.launch.shell.unknowns import is_known, named

MAX_WORK = 30_000_000
"""The limit on one trace, roughly in characters handled: a second or two.

Real scripts need under a hundredth of it.
"""
COMMAND_WORK = 500
POSITIONAL = "@"
OUTPUT = ">"
"""The variable that collects what a `$(...)` prints, so that it forks and merges like the rest."""


@dataclass(frozen=True)
class Argument:
    """An expanded word, and where it was written."""

    text: str
    span: Span | None = None


Array = Mapping[int | str, Argument]
Value = str | Array
Values = dict[str, Value]


class ShellState:
    """A shell's variables, and the work spent on following its script.

    Arrays are replaced and never changed, so that a shallow copy of `values` is a snapshot.
    """

    def __init__(self, given: Mapping[str, str], script_name: str) -> None:
        self.given = given
        self.values: Values = {**given, POSITIONAL: {}}
        self.scopes: list[dict[str, Value | None]] = [{}]
        """For each command in progress, the outer values of the variables that are local to it."""
        self._script_name = script_name
        self._work = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise InputError(
                f"{self._script_name} loops or expands too much to follow (the limit is about "
                f"{MAX_WORK // COMMAND_WORK:,} commands). Check a script with one launch in it."
            )

    def snapshot(self) -> Values:
        self.spend(len(self.values))
        return dict(self.values)

    def array(self, name: str) -> Array:
        value = self.values.get(name, {})
        return {0: Argument(value)} if isinstance(value, str) else value

    def elements(self, name: str) -> list[Argument]:
        array = self.array(name)
        self.spend(10 * len(array))
        return list(array.values())

    def scalar(self, name: str) -> str | None:
        if name.isdigit() and name != "0":
            element = self.array(POSITIONAL).get(int(name[:9]) - 1)
            return element.text if element else self.given.get(name)
        element = self.array(name).get(0)
        return element.text if element else None

    def text(self, name: str) -> str:
        return self.scalar(name) or ""

    def assign(self, name: str, value: str) -> None:
        """Sets a variable. What the user gave for it stands in for a value that is unknown."""
        self.spend(len(value))
        if not is_known(value) and name != OUTPUT:
            value = self.given.get(name, named(value, name))
        self.values[name] = value

    def assign_array(self, name: str, array: Array) -> None:
        self.spend(4 * len(array))
        self.values[name] = array

    def assign_list(self, name: str, arguments: Sequence[Argument]) -> None:
        self.assign_array(name, dict(enumerate(arguments)))

    def make_local(self, *names: str) -> None:
        for name in names:
            self.scopes[-1].setdefault(name, self.values.get(name))

    def restore(self, outer: Mapping[str, Value | None]) -> None:
        for name, value in outer.items():
            if value is None:
                self.values.pop(name, None)
            else:
                self.values[name] = value

    def merge(self, other: Values, doubt: str) -> None:
        """Joins another branch's variables to these. What differs gets the mark `doubt`."""
        self.spend(10 * len(other))
        for name in {*self.values, *other}:
            mine, theirs = self.values.get(name), other.get(name)
            if mine is theirs or mine == theirs:
                continue
            if isinstance(mine, Mapping) or isinstance(theirs, Mapping):
                their_elements = list(theirs.values()) if isinstance(theirs, Mapping) else []
                merged = _merge_arguments(self.elements(name), their_elements, named(doubt, name))
                self.assign_list(name, merged)
            elif "=" in f"{mine}{theirs}":
                # A string of `key=value` words: only the keys that differ are in doubt.
                ours, others = (list(map(Argument, (v or "").split())) for v in (mine, theirs))
                words = _merge_arguments(ours, others, doubt)
                self.assign(name, " ".join(word.text for word in words))
            else:
                self.assign(name, doubt)


def _merge_arguments(mine: list[Argument], theirs: list[Argument], doubt: str) -> list[Argument]:
    """The arguments of two branches as one list; those that only one has end in `doubt`."""
    shared = 0
    while shared < min(len(mine), len(theirs)) and mine[shared].text == theirs[shared].text:
        shared += 1
    my_texts, their_texts = ({each.text for each in side[shared:]} for side in (mine, theirs))
    rest = mine[shared:] + [each for each in theirs[shared:] if each.text not in my_texts]
    in_both = my_texts & their_texts
    return mine[:shared] + [
        each if each.text in in_both else replace(each, text=each.text + doubt) for each in rest
    ]
