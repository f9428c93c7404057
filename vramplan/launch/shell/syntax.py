"""The tree of a parsed script.

It has fewer forms than bash: `&&`, `||`, `!` and `until` are written with `If` and the commands
True and False, and a pipeline is a block of subshells.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True, eq=False)
class SourceText:
    """A script's text. It has no path when it is the argument of `eval` or `bash -c`."""

    text: str
    name: str
    path: Path | None = None

    def as_stored(self) -> str:
        """With the line ends and the byte-order mark that its file has."""
        return self.path.read_bytes().decode() if self.path and self.path.is_file() else self.text

    @cached_property
    def line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer("\n", self.text)]


@dataclass(frozen=True)
class Span:
    """A stretch of a script, kept so that messages name its line and edits replace it."""

    source: SourceText
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def holds(self, other: Span) -> bool:
        return other.source is self.source and self.start <= other.start < self.end

    def __str__(self) -> str:
        if self.source.path is None:
            return self.source.name
        return f"{self.source.name}, line {bisect_left(self.source.line_ends, self.start) + 1}"


@dataclass(frozen=True)
class Literal:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """A variable: from `$name` to `${<prefix><name>[<index>]<operator><operand>/<second>}`."""

    name: str
    quoted: bool
    prefix: str = ""
    index: Word | None = None
    operator: str = ""
    operand: Word | None = None
    second: Word | None = None


@dataclass(frozen=True)
class Arithmetic:
    """`$((...))` in a word, or `((...))` as a command."""

    expression: Word
    quoted: bool = False


@dataclass(frozen=True)
class Substitution:
    body: Block
    quoted: bool


Part = Literal | Parameter | Arithmetic | Substitution


@dataclass(frozen=True)
class Word:
    parts: tuple[Part, ...]
    span: Span


@dataclass(frozen=True)
class Assignment:
    name: str
    index: Word | None
    append: bool
    value: Word | tuple[Word, ...]


@dataclass(frozen=True)
class Simple:
    """A command of words, with the assignments before them or after `export` and its like."""

    assignments: tuple[Assignment, ...]
    words: tuple[Word, ...]
    redirects_output: bool
    span: Span


@dataclass(frozen=True)
class Block:
    commands: tuple[AnyCommand, ...]


@dataclass(frozen=True)
class Subshell:
    body: AnyCommand
    feeds_pipe: bool = False


@dataclass(frozen=True)
class If:
    condition: AnyCommand
    then: AnyCommand
    otherwise: AnyCommand


@dataclass(frozen=True)
class CaseCommand:
    subject: Word
    arms: tuple[tuple[tuple[Word, ...], Block], ...]


@dataclass(frozen=True)
class For:
    name: str
    words: tuple[Word, ...]
    body: AnyCommand


@dataclass(frozen=True)
class While:
    condition: AnyCommand
    body: AnyCommand
    step: AnyCommand = True


@dataclass(frozen=True)
class Function:
    name: str
    body: AnyCommand


@dataclass(frozen=True)
class Conditional:
    """A test in `[[ ... ]]`."""

    words: tuple[Word, ...]


Compound = Block | Subshell | If | CaseCommand | For | While
AnyCommand = Simple | Compound | Function | Conditional | Arithmetic | bool
