"""`test`, `[ ]` and `[[ ]]` in three-valued logic."""

import operator
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from vramplan.launch.shell.arithmetic import evaluate
from vramplan.launch.shell.state import ShellState
from vramplan.launch.shell.unknowns import first_mark, is_known, is_unset, without_marks

Truth = bool | str
"""True, false, or the mark of the unknown that the answer depends on."""

_NUMERIC = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
_BINARY = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC)

Operand = tuple[str, str]
"""A word of a test, expanded as text and as a pattern, since `==` reads it as the latter."""


def negate(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else truth


def any_of(truths: Iterable[Truth]) -> Truth:
    """`a || b || ...`. One true side decides it, even if another is unknown."""
    possible = [truth for truth in truths if truth is not False]
    return True in possible or next(iter(possible), False)


def matches(text: str, pattern: str) -> Truth:
    if pattern == "*":
        return True
    return fnmatchcase(text, pattern) if is_known(text + pattern) else first_mark(text + pattern)


def decide(operands: Sequence[Operand], state: ShellState, doubt: str) -> Truth:
    """The truth of a test; `doubt` where it depends on the machine, as a file's existence does."""
    test = _Test(operands, state, doubt)
    truth = test.alternatives() if operands else False
    return doubt if test.pending else truth


def _has_text(text: str) -> Truth:
    """Whether `text` is not empty. A variable that nothing sets is empty, as in `${X:-default}`."""
    if not text or is_unset(text):
        return False
    return bool(without_marks(text)) or first_mark(text)


class _Test:
    """Evaluates the operands of one test by recursive descent."""

    def __init__(self, operands: Sequence[Operand], state: ShellState, doubt: str) -> None:
        self.pending = list(reversed(operands))
        self._state = state
        self._doubt = doubt

    def _take(self, *texts: str) -> bool:
        found = len(self.pending) > 1 and self.pending[-1][0] in texts
        if found:
            self.pending.pop()
        return found

    def _joined(self, part: Callable[[], Truth], *signs: str) -> list[Truth]:
        truths = [part()]
        while self._take(*signs):
            truths.append(part())
        return truths

    def alternatives(self) -> Truth:
        return any_of(self._joined(self._conjunction, "||", "-o"))

    def _conjunction(self) -> Truth:
        return negate(any_of(map(negate, self._joined(self._primary, "&&", "-a"))))

    def _primary(self) -> Truth:
        pending = self.pending
        if len(pending) > 2 and pending[-2][0] in _BINARY:
            return self._compare(pending.pop()[0], pending.pop()[0], *pending.pop())
        if self._take("!"):
            return negate(self._primary())
        if self._take("("):
            truth = self.alternatives()
            return truth if pending and pending.pop()[0] == ")" else self._doubt
        first, _ = pending.pop()
        if not (pending and len(first) == 2 and first.startswith("-")):
            return _has_text(first)
        subject, _ = pending.pop()
        has_text, is_set = _has_text(subject), subject in self._state.values
        return {"-n": has_text, "-z": negate(has_text), "-v": is_set}.get(first, self._doubt)

    def _compare(self, left: str, sign: str, right: str, pattern: str) -> Truth:
        if sign in ("=", "==", "!="):
            equal = matches(left, pattern) if right else negate(_has_text(left))
            return negate(equal) if sign == "!=" else equal
        if sign not in _NUMERIC:
            return self._doubt
        first, second = evaluate(left, self._state), evaluate(right, self._state)
        if not is_known(first + second):
            return first_mark(first + second)
        return bool(getattr(operator, sign[1:])(int(first), int(second)))
