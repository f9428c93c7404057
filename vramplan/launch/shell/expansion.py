"""Turns words into arguments as bash does, except that file names are never globbed."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vramplan.launch.shell.arithmetic import evaluate
from vramplan.launch.shell.state import POSITIONAL, Argument, ShellState
from vramplan.launch.shell.syntax import Arithmetic, Block, Parameter, Span, Substitution, Word
from vramplan.launch.shell.unknowns import NOT_SET, Unknown, first_mark, is_known


@dataclass(frozen=True)
class _Piece:
    """The text that one part of a word expands to, before it is split into arguments."""

    text: str
    quoted: bool
    starts_argument: bool = False
    span: Span | None = None
    written: bool = False
    """Whether it is typed in the word itself; bash splits only what an expansion gives."""


class Expander:
    """Expands words with a shell's variables. `output_of` gives what a `$(...)` prints."""

    def __init__(self, state: ShellState, output_of: Callable[[Block], str]) -> None:
        self._state = state
        self._output_of = output_of

    def arguments(self, words: Sequence[Word]) -> list[Argument]:
        return [argument for word in words for argument in self._split(word)]

    def text(self, word: Word | None) -> str:
        """The word as one string, as in an assignment."""
        pieces = self._pieces(word) if word else ()
        return "".join(" " * piece.starts_argument + piece.text for piece in pieces)

    def pattern(self, word: Word | None) -> str:
        pieces = self._pieces(word) if word else ()
        texts = (glob.escape(piece.text) if piece.quoted else piece.text for piece in pieces)
        return "".join(texts).replace("[^", "[!")

    def number(self, word: Word | None) -> str:
        return evaluate(self.text(word), self._state)

    def key(self, name: str, index: Word) -> int | str:
        """An array's subscript. Arithmetic that has no value is an associative array's key."""
        text = self.text(index)
        number = evaluate(text, self._state)
        if not is_known(number):
            return text
        return int(number) + (len(self._state.array(name)) if int(number) < 0 else 0)

    def _split(self, word: Word) -> Iterator[Argument]:
        separators = self._state.text("IFS") if "IFS" in self._state.values else " \t\n"
        splitter = re.compile(f"[{re.escape(separators)}]+" if separators else "(?!)")
        texts: list[str] = []
        span = word.span
        for piece in self._pieces(word, written=True):
            chunks = [piece.text] if piece.quoted or piece.written else splitter.split(piece.text)
            self._state.spend(20 * len(chunks))
            for position, chunk in enumerate(chunks):
                if texts and (position or piece.starts_argument):
                    yield Argument("".join(texts), span)
                    texts, span = [], word.span
                if chunk or piece.quoted:
                    texts.append(chunk)
                    span = piece.span or span
        if texts:
            yield Argument("".join(texts), span)

    def _pieces(self, word: Word, written: bool = False) -> Iterator[_Piece]:
        for position, part in enumerate(word.parts):
            if isinstance(part, Parameter):
                pieces = self._parameter(part, word.span)
            elif isinstance(part, Arithmetic):
                pieces = [_Piece(self.number(part.expression), part.quoted)]
            elif isinstance(part, Substitution):
                pieces = [_Piece(self._output_of(part.body), part.quoted)]
            elif position == 0 and not part.quoted and word.span.text.split("/")[0] == "~":
                pieces = [_Piece(self._state.scalar("HOME") or "~", True)]
            else:
                pieces = [_Piece(part.text, part.quoted, written=written)]
            self._state.spend(sum(20 + len(piece.text) for piece in pieces))
            yield from pieces

    def _parameter(self, part: Parameter, span: Span) -> list[_Piece]:
        selector = part.index.span.text if part.index else part.name
        is_list = selector in ("@", "*")
        values = self._values(part, is_list)
        joined = " ".join(value.text for value in values)
        if part.operator[-1:] in ("-", "=", "+"):
            is_missing = not values or (part.operator.startswith(":") and not joined)
            if part.operator.endswith("+") and not is_known(joined):
                return [_Piece(first_mark(joined), part.quoted)]
            if is_missing or part.operator.endswith("+"):
                return list(self._alternative(part, is_missing))
        if not values and not is_list:
            return [_Piece(Unknown(part.name, NOT_SET).mark, part.quoted)]
        if part.prefix == "#":
            length = str(len(values) if is_list else len(joined))
            return [_Piece(length if is_known(joined) else first_mark(joined), part.quoted)]
        if part.operator == ":":
            values = self._sliced(part, values, is_list)
        elif part.operator[-1:] not in ("", "-", "=", "?"):
            values = list(self._edited(part, values, span))
        if selector == "*" and part.quoted:
            separator = (self._state.text("IFS") or " ")[:1]
            values = [Argument(separator.join(value.text for value in values))]
        return [_Piece(each.text, part.quoted, at > 0, each.span) for at, each in enumerate(values)]

    def _alternative(self, part: Parameter, is_missing: bool) -> Iterator[_Piece]:
        assert part.operand
        if part.quoted:
            yield _Piece("", True)
        if part.operator.endswith("="):
            self._state.assign(part.name, self.text(part.operand))
            yield _Piece(self._state.text(part.name), part.quoted)
        elif is_missing != part.operator.endswith("+"):
            yield from self._pieces(part.operand)

    def _values(self, part: Parameter, is_list: bool) -> list[Argument]:
        """The values that a parameter names, before its operator; none if it is not set."""
        state = self._state
        name = POSITIONAL if part.name == "*" else part.name
        if is_list and part.prefix == "!":
            return [Argument(str(key)) for key in state.array(name)]
        if is_list:
            return state.elements(name)
        if name == "#":
            return [Argument(str(len(state.array(POSITIONAL))))]
        if name in ("?", "$", "!", "-", "RANDOM"):
            return [Argument(Unknown("", f"comes from ${name}").mark)]
        if part.index:
            key = self.key(name, part.index)
            if not is_known(str(key)):
                return [Argument(first_mark(str(key)))]
            array = state.array(name)
            return [array[key]] if key in array else []
        text = state.scalar(name)
        if part.prefix == "!" and text and is_known(text):
            text = state.scalar(text)
        return [] if text is None else [Argument(text)]

    def _edited(self, part: Parameter, values: list[Argument], span: Span) -> Iterator[Argument]:
        pattern, replacement = self.pattern(part.operand), self.text(part.second)
        for value in values:
            inputs = value.text + pattern + replacement
            self._state.spend(len(value.text) * (len(inputs) + 1))
            text = _edit(part.operator, value.text, pattern, replacement)
            if not is_known(inputs):
                text = first_mark(inputs)
            elif text is None:
                text = Unknown("", f"comes from an expansion that is not followed ({span})").mark
            yield Argument(text)

    def _sliced(self, part: Parameter, values: list[Argument], is_list: bool) -> list[Argument]:
        offset = self.number(part.operand)
        length = self.number(part.second) if part.second else ""
        inputs = offset + length + ("" if is_list else values[0].text)
        if not is_known(inputs):
            return [Argument(first_mark(inputs))]
        if part.name in ("@", "*"):
            values = [Argument(self._state.text("0")), *values]
        size = len(values) if is_list else len(values[0].text)
        start = int(offset) + (size if int(offset) < 0 else 0)
        stop = int(length) + (start if int(length) >= 0 else 0) if length else size
        window = slice(start, stop) if start >= 0 else slice(0)
        return values[window] if is_list else [Argument(values[0].text[window])]

    def array(self, name: str, words: Sequence[Word], append: bool) -> dict[int | str, Argument]:
        """The value of `name=(...)` or `name+=(...)`."""
        array = dict(self._state.array(name)) if append else {}
        if words and all(re.match(r"\[[^\]=]+\]=", word.span.text) for word in words):
            for word in words:
                key, _, text = self.text(word)[1:].partition("]=")
                array[int(key) if re.fullmatch("[0-9]{1,9}", key) else key] = Argument(text)
            return array
        following = 1 + max((key for key in array if isinstance(key, int)), default=-1)
        return array | dict(enumerate(self.arguments(words), start=following))


def _edit(operator: str, text: str, pattern: str, replacement: str) -> str | None:
    """`text` after `${x#p}`, `${x%p}`, `${x/p/r}` or a change of case. None for rarer forms."""
    if operator[0] in "^," and not pattern:
        cut = len(text) if operator[1:] else 1
        return (text[:cut].upper() if operator[0] == "^" else text[:cut].lower()) + text[cut:]
    cuts = range(len(text) + 1)
    if operator in ("#", "##"):
        order = cuts if operator == "#" else reversed(cuts)
        return next((text[cut:] for cut in order if fnmatchcase(text[:cut], pattern)), text)
    if operator in ("%", "%%"):
        order = reversed(cuts) if operator == "%" else cuts
        return next((text[:cut] for cut in order if fnmatchcase(text[cut:], pattern)), text)
    if operator in ("/", "//") and not re.search(r"[*?\[]", pattern) and "&" not in replacement:
        return text.replace(pattern, replacement, 1 if operator == "/" else -1) if pattern else text
    return None
