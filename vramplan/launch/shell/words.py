"""Reads the words of a script: quotes, escapes and `$` forms."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from vramplan.core import InputError
from vramplan.launch.shell import syntax
from vramplan.launch.shell.syntax import Block, Literal, Part, SourceText, Span, Word

MAX_NESTING = 40
WORD_ENDS = " \t\n;&|<>()"
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_PLAIN = re.compile(r"[A-Za-z0-9_.,=+-]+|.", re.S)
_CHARACTER = re.compile(".", re.S)
_SHORT_PARAMETER = re.compile(rf"\$(?:{NAME.pattern}|[0-9@*#?$!-])")
_PREFIX = re.compile(r"[#!](?=[\w@*])")
_BRACED_NAME = re.compile(rf"{NAME.pattern}|[0-9]+|[@*#?$!-]")
_OPERATOR = re.compile(r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]")
_UP_TO_QUOTE = re.compile(r"[^']*")
_UP_TO_UNESCAPED_QUOTE = re.compile(r"(?:[^'\\]|\\.)*", re.S)
_UP_TO_BACKQUOTE = re.compile(r"(?:[^`\\]|\\.)*", re.S)
_ANSI_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\'"]|x[0-9a-fA-F]{2})""")


class WordReader(ABC):
    """A cursor over a script. Commands nest inside words, so the parser supplies those."""

    def __init__(self, source: SourceText, depth: int = 0) -> None:
        self.source = source
        self.text = source.text
        self.at = 0
        self.depth = depth

    @abstractmethod
    def block(self, closer: str) -> Block:
        """The commands up to and including `closer`; an empty one is the end of the text."""

    def span_from(self, start: int) -> Span:
        return Span(self.source, start, self.at)

    def error(self, what: str, at: int | None = None) -> InputError:
        return InputError(f"{self.span_from(self.at if at is None else at)}: {what}.")

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def take(self, expected: str) -> bool:
        found = self.text.startswith(expected, self.at)
        self.at += len(expected) * found
        return found

    def ahead(self, pattern: re.Pattern[str]) -> str:
        """The text at the cursor that `pattern` matches; empty if there is none."""
        return found[0] if (found := pattern.match(self.text, self.at)) else ""

    def read(self, pattern: re.Pattern[str]) -> str:
        text = self.ahead(pattern)
        self.at += len(text)
        return text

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
                parts += self._parts(quoted)
        return Word(tuple(parts), self.span_from(start))

    def arithmetic(self, closer: str, quoted: bool = False) -> syntax.Arithmetic:
        start, expression = self.at, self.word(closer[0], quoted=True, pair="()")
        self.close(closer, start)
        return syntax.Arithmetic(expression, quoted)

    def _parts(self, quoted: bool) -> tuple[Part, ...]:
        start = self.at
        if self.take("\\"):
            escaped = self.read(_CHARACTER)
            keeps_backslash = quoted and escaped not in '$`"\\'
            return () if escaped in "\n" else (Literal("\\" * keeps_backslash + escaped, True),)
        if self.take('"'):
            inner = self.word('"', quoted=True).parts
            self.close('"', start)
            return inner or (Literal("", True),)
        if not quoted and self.take("'"):
            return (Literal(self._enclosed(_UP_TO_QUOTE, "'"), True),)
        if not quoted and self.take("$'"):
            body = self._enclosed(_UP_TO_UNESCAPED_QUOTE, "'")
            text = _ANSI_ESCAPE.sub(lambda found: codecs.decode(found[0], "unicode_escape"), body)
            return (Literal(text.replace("\0", ""), True),)
        if self.take("`"):
            text = re.sub(r"\\([$`\\])", r"\1", self._enclosed(_UP_TO_BACKQUOTE, "`"))
            inside = SourceText(text, str(self.span_from(start)))
            return (syntax.Substitution(type(self)(inside, self.depth).block(""), quoted),)
        if self.take("$(("):
            return (self.arithmetic("))", quoted),)
        if self.take("$("):
            return (syntax.Substitution(self.block(")"), quoted),)
        if self.take("${"):
            return (self._braced(quoted),)
        if name := self.read(_SHORT_PARAMETER):
            return (syntax.Parameter(name[1:], quoted),)
        text = self.read(_PLAIN)
        is_translated = text == "$" and self.peek() == '"' and not quoted
        return () if is_translated else (Literal(text, quoted),)

    def _enclosed(self, pattern: re.Pattern[str], closer: str) -> str:
        start, text = self.at, self.read(pattern)
        self.close(closer, start)
        return text

    def _braced(self, quoted: bool) -> syntax.Parameter:
        start, prefix, name = self.at, self.read(_PREFIX), self.read(_BRACED_NAME)
        if not name:
            raise self.error("bash calls this ${...} a bad substitution")
        index, operator = self.subscript(), self.read(_OPERATOR)
        operand = second = None
        if operator.startswith("/") or operator == ":":
            operand = self.word("}" + operator[0])
            second = self.word("}") if self.take(operator[0]) else None
        elif operator:
            # Outer quotes reach a default value, but not a pattern.
            operand = self.word("}", quoted and operator[-1] in "-=?+")
        elif self.peek() not in ("}", ""):
            raise self.error(
                f"bash calls ${{{prefix}{name}{self.peek()}...}} a bad substitution; "
                "put an interpolation meant for Hydra in single quotes"
            )
        self.close("}", start)
        return syntax.Parameter(name, quoted, prefix, index, operator, operand, second)

    def subscript(self) -> Word | None:
        start = self.at
        if not self.take("["):
            return None
        index = self.word("]", pair="[]")
        self.close("]", start)
        return index
