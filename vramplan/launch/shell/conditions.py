"""`test`, `[ ]` and `[[ ]]` in three-valued logic."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vramplan.launch.shell.arithmetic import evaluate
from vramplan.launch.shell.state import ShellState
from vramplan.launch.shell.unknowns import (
    NOT_SET,
    first_mark,
    first_unknown,
    is_known,
    without_marks,
)
from vramplan.launch.shell.words import MAX_NESTING

Truth = bool | str
"""True, false, or the mark of the unknown that the answer depends on."""

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC)


@dataclass(frozen=True)
class Operand:
    """A word of a test, expanded as text and as a pattern, since `==` reads it as the latter."""

    text: str
    pattern: str


def negate(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else truth


def conjunction(left: Truth, right: Truth) -> Truth:
    """`left && right`. One false side decides it, even if the other is unknown."""
    if left is False or right is False:
        return False
    return right if left is True else left


def disjunction(left: Truth, right: Truth) -> Truth:
    """`left || right`. One true side decides it, even if the other is unknown."""
    return negate(conjunction(negate(left), negate(right)))


def matches(text: str, pattern: str) -> Truth:
    if pattern == "*":
        return True
    return fnmatchcase(text, pattern) if is_known(text + pattern) else first_mark(text + pattern)


def decide(operands: Sequence[Operand], state: ShellState, doubt: str) -> Truth:
    """The truth of a test; `doubt` where it depends on the machine, as a file's existence does."""
    test = _Test(operands, state, doubt)
    truth = test.alternatives(depth=0) if operands else False
    return doubt if test.pending else truth


def _has_text(text: str) -> Truth:
    """Whether `text` is not empty. A variable that nothing sets is empty, as in `${X:-default}`."""
    if without_marks(text):
        return True
    return False if not text or first_unknown(text).why == NOT_SET else first_mark(text)


class _Test:
    """Evaluates the operands of one test by recursive descent."""

    def __init__(self, operands: Sequence[Operand], state: ShellState, doubt: str) -> None:
        self.pending = list(reversed(operands))
        self._state = state
        self._doubt = doubt

    def _take(self, *texts: str) -> bool:
        found = len(self.pending) > 1 and self.pending[-1].text in texts
        if found:
            self.pending.pop()
        return found

    def alternatives(self, depth: int) -> Truth:
        truth = self._and_chain(depth)
        while self._take("||", "-o"):
            truth = disjunction(truth, self._and_chain(depth))
        return truth

    def _and_chain(self, depth: int) -> Truth:
        truth = self._primary(depth)
        while self._take("&&", "-a"):
            truth = conjunction(truth, self._primary(depth))
        return truth

    def _primary(self, depth: int) -> Truth:
        pending = self.pending
        if depth > MAX_NESTING:
            return self._doubt
        if len(pending) > 2 and pending[-2].text in _BINARY:
            return self._compare(pending.pop().text, pending.pop().text, pending.pop())
        if self._take("!"):
            return negate(self._primary(depth + 1))
        if self._take("("):
            truth = self.alternatives(depth + 1)
            return truth if pending and pending.pop().text == ")" else self._doubt
        first = pending.pop().text
        if not (pending and len(first) == 2 and first.startswith("-")):
            return _has_text(first)
        subject = pending.pop().text
        if first == "-v":
            return subject in self._state.values
        return {"-n": _has_text(subject), "-z": negate(_has_text(subject))}.get(first, self._doubt)

    def _compare(self, left: str, sign: str, right: Operand) -> Truth:
        if sign in ("=", "==", "!="):
            equal = matches(left, right.pattern) if right.text else negate(_has_text(left))
            return negate(equal) if sign == "!=" else equal
        if sign not in _NUMERIC:
            return self._doubt
        first, second = evaluate(left, self._state), evaluate(right.text, self._state)
        if not is_known(first + second):
            return first_mark(first + second)
        return _NUMERIC[sign](int(first), int(second))
