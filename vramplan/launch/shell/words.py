"""Reads the words of a script: quotes, escapes and `$` forms."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from vramplan.core import InputError
from vramplan.launch.shell.syntax import (
    Arithmetic,
    Block,
    Literal,
    Parameter,
    Part,
    SourceText,
    Span,
    Substitution,
    Word,
)

MAX_NESTING = 40
WORD_ENDS = " \t\n;&|<>()"
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_PLAIN = re.compile(r"[A-Za-z0-9_.,=+-]+|.", re.S)
_SHORT_NAME = re.compile(rf"{NAME.pattern}|[0-9@*#?$!-]")
_BRACED_NAME = re.compile(rf"([#!](?=[\w@*]))?({NAME.pattern}|[0-9]+|[@*#?$!-])")
_OPERATOR = re.compile(r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]")
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_ANSI_QUOTED = re.compile(r"\$'([^'\\]*(?:\\.[^'\\]*)*)'", re.S)
_ANSI_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\'"]|x[0-9a-fA-F]{2})""")
_BACKQUOTED = re.compile(r"`([^`\\]*(?:\\.[^`\\]*)*)`", re.S)


class WordReader(ABC):
    """A cursor over a script. Commands nest inside words, so the parser supplies those."""

    def __init__(self, source: SourceText, depth: int = 0) -> None:
        self.source = source
        self.text = source.text
        self.at = 0
        self.depth = depth

    @abstractmethod
    def parenthesised(self) -> Block:
        """The commands up to and including `)`."""

    @abstractmethod
    def script(self) -> Block:
        """The commands up to the end of the text."""

    def error(self, what: str, at: int | None = None) -> InputError:
        start = self.at if at is None else at
        return InputError(f"{Span(self.source, start, start)}: {what}.")

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def take(self, expected: str) -> bool:
        found = self.text.startswith(expected, self.at)
        self.at += len(expected) * found
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.at)
        if found:
            self.at = found.end()
        return found

    def close(self, closer: str, opened_at: int) -> None:
        if not self.take(closer):
            raise self.error(f"the closing {closer} is missing; `bash -n` shows more", opened_at)

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self.depth >= MAX_NESTING:
            raise self.error(f"nested more than {MAX_NESTING} deep, the most that is read")
        self.depth += 1
        yield
        self.depth -= 1

    def word(self, ends: str = WORD_ENDS, quoted: bool = False, pair: str = "") -> Word:
        """The word up to the first of `ends` that is outside the two brackets of `pair`."""
        start, parts, open_brackets = self.at, list[Part](), 0
        with self.nested():
            while (char := self.peek()) and (open_brackets or char not in ends):
                if char in pair:
                    open_brackets += 1 if char == pair[0] else -1
                parts += self._parts(char, quoted)
        return Word(tuple(parts), Span(self.source, start, self.at))

    def arithmetic(self, quoted: bool = False) -> Arithmetic:
        """The expression after `((`, up to and including `))`."""
        start = self.at
        expression = self.word(")", quoted=True, pair="()")
        self.close("))", start)
        return Arithmetic(expression, quoted)

    def _parts(self, char: str, quoted: bool) -> tuple[Part, ...]:
        start = self.at
        if char == "\\":
            return self._escape(quoted)
        if self.take('"'):
            inner = self.word('"', quoted=True).parts
            self.close('"', start)
            return inner or (Literal("", True),)
        if char == "'" and not quoted:
            return (Literal(self._enclosed(_SINGLE_QUOTED, "'"), True),)
        if char == "`":
            text = re.sub(r"\\([$`\\])", r"\1", self._enclosed(_BACKQUOTED, "`"))
            inside = SourceText(text, str(Span(self.source, start, start)))
            return (Substitution(type(self)(inside, self.depth).script(), quoted),)
        if char == "$":
            return self._dollar(quoted)
        plain = self.match(_PLAIN)
        assert plain
        return (Literal(plain[0], quoted),)

    def _enclosed(self, pattern: re.Pattern[str], closer: str) -> str:
        if found := self.match(pattern):
            return found[1]
        raise self.error(f"the closing {closer} is missing; `bash -n` shows more")

    def _escape(self, quoted: bool) -> tuple[Part, ...]:
        escaped = self.text[self.at + 1 : self.at + 2]
        self.at += 1 + len(escaped)
        if escaped in ("\n", ""):
            return ()
        keeps_backslash = quoted and escaped not in '$`"\\'
        return (Literal("\\" * keeps_backslash + escaped, True),)

    def _dollar(self, quoted: bool) -> tuple[Part, ...]:
        if not quoted and self.text.startswith("$'", self.at):
            body = self._enclosed(_ANSI_QUOTED, "'")
            text = _ANSI_ESCAPE.sub(lambda found: codecs.decode(found[0], "unicode_escape"), body)
            return (Literal(text.replace("\0", ""), True),)
        self.at += 1
        if self.take("(("):
            return (self.arithmetic(quoted),)
        if self.take("("):
            return (Substitution(self.parenthesised(), quoted),)
        if self.take("{"):
            return (self._braced(quoted),)
        if name := self.match(_SHORT_NAME):
            return (Parameter(name[0], quoted),)
        return () if self.peek() == '"' and not quoted else (Literal("$", quoted),)

    def _braced(self, quoted: bool) -> Parameter:
        start = self.at
        head = self.match(_BRACED_NAME)
        if not head:
            raise self.error("bash calls this ${...} a bad substitution")
        index = self.subscript()
        operator = found[0] if (found := self.match(_OPERATOR)) else ""
        operand = second = None
        if operator.startswith("/") or operator == ":":
            operand = self.word("}" + operator[0])
            second = self.word("}") if self.take(operator[0]) else None
        elif operator:
            # Outer quotes reach a default value, but not a pattern.
            operand = self.word("}", quoted and operator[-1] in "-=?+")
        elif self.peek() not in ("}", ""):
            raise self.error(
                f"bash calls ${{{head[0]}{self.peek()}...}} a bad substitution; "
                "put an interpolation meant for Hydra in single quotes"
            )
        self.close("}", start)
        return Parameter(head[2], quoted, head[1] or "", index, operator, operand, second)

    def subscript(self) -> Word | None:
        start = self.at
        if not self.take("["):
            return None
        index = self.word("]", pair="[]")
        self.close("]", start)
        return index
