"""Bash's integer arithmetic: 64 bits, division towards zero, C's precedence."""

import operator as op
import re
from collections.abc import Callable

from vramplan.launch.shell.state import ShellState
from vramplan.launch.shell.unknowns import NOT_SET, Unknown, first_mark, is_known
from vramplan.launch.shell.words import NAME

_TOKEN = re.compile(r"[\w#]+|\*\*|<<|>>|&&|\|\||[-+*/%=!<>]=|\S", re.A)
_STEP_BEFORE = re.compile(rf"(?<![\w)])([+-])\1({NAME.pattern})")
_STEP_AFTER = re.compile(rf"\b({NAME.pattern})([+-])\2(?!\s*[\w(])")
_RANGE = 2**64


class _UnknownError(Exception):
    """A result that depends on an unknown; the message is that unknown's mark."""


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("a negative exponent")
    return pow(base, exponent, _RANGE)


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": op.or_},
    {"^": op.xor},
    {"&": op.and_},
    {"==": op.eq, "!=": op.ne},
    {"<": op.lt, "<=": op.le, ">": op.gt, ">=": op.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": op.add, "-": op.sub},
    {"*": op.mul, "/": _divide, "%": lambda left, right: left - _divide(left, right) * right},
    {"**": _power},
)
_BINARY = {sign: (level, row[sign]) for level, row in enumerate(_LEVELS) for sign in row}
_UNARY: dict[str, Callable[[int], int]] = {"-": op.neg, "+": op.pos, "!": op.not_, "~": op.inv}


def evaluate(expression: str, state: ShellState) -> str:
    """The expression's value in decimal, or the mark of an unknown."""
    try:
        return str(_Evaluator(expression, state).enclosed("", live=True))
    except _UnknownError as unknown:
        return str(unknown)
    except (ValueError, ZeroDivisionError, RecursionError):
        return Unknown("", f"comes from $(({expression[:60]})), which has no integer value").mark


def _wrap(value: int) -> int:
    return (value + _RANGE // 2) % _RANGE - _RANGE // 2


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    if base:
        return int(digits, int(base))
    if token[:2].lower() == "0x":
        return int(token, 16)
    return int(token, 8 if token.startswith("0") else 10)


class _Evaluator:
    """Evaluates one expression by precedence climbing.

    `live` is false in the operand that `&&`, `||` or `?:` skips, which must assign nothing.
    """

    def __init__(self, expression: str, state: ShellState) -> None:
        if not is_known(expression):
            raise _UnknownError(first_mark(expression))
        state.spend(50 * len(expression))
        expression = _STEP_AFTER.sub(r"((\1 += \g<2>1) - \g<2>1)", expression)
        expression = _STEP_BEFORE.sub(r"(\2 += \g<1>1)", expression)
        self._tokens = ["", "", *reversed(_TOKEN.findall(expression) or ["0"])]
        self._state = state

    def enclosed(self, closer: str, live: bool) -> int:
        """The last value of a list with commas, which must end in `closer`."""
        value = self._assignment(live)
        while (token := self._tokens.pop()) == ",":
            value = self._assignment(live)
        if token != closer:
            raise ValueError(f"expected {closer}")
        return value

    def _assignment(self, live: bool) -> int:
        name, sign = self._tokens[-1], self._tokens[-2]
        if not (NAME.fullmatch(name) and sign in ("=", "+=", "-=", "*=", "/=", "%=")):
            return self._choice(live)
        del self._tokens[-2:]
        try:
            value = self._assignment(live)
            if live and sign != "=":
                value = _wrap(_BINARY[sign[0]][1](self._variable(name), value))
        except _UnknownError as unknown:
            self._state.assign(name, str(unknown))
            raise
        if live:
            self._state.assign(name, str(value))
        return value

    def _choice(self, live: bool) -> int:
        condition = self._binary(0, live)
        if self._tokens[-1] != "?":
            return condition
        self._tokens.pop()
        then = self.enclosed(":", live and bool(condition))
        otherwise = self._choice(live and not condition)
        return then if condition else otherwise

    def _binary(self, lowest_level: int, live: bool) -> int:
        left = self._operand(live)
        while (sign := self._tokens[-1]) in _BINARY and _BINARY[sign][0] >= lowest_level:
            level, function = _BINARY[self._tokens.pop()]
            skipped = (sign == "&&" and not left) or (sign == "||" and left)
            right = self._binary(level if sign == "**" else level + 1, live and not skipped)
            left = _wrap(function(left, right)) if live else 0
        return left

    def _operand(self, live: bool) -> int:
        token = self._tokens.pop()
        if token in _UNARY:
            return _wrap(_UNARY[token](self._operand(live)))
        if token == "(":
            return self.enclosed(")", live)
        if NAME.fullmatch(token):
            return self._variable(token) if live else 0
        return _wrap(_number(token))

    def _variable(self, name: str) -> int:
        value = self._state.scalar(name)
        expression = Unknown(name, NOT_SET).mark if value is None else value
        return _Evaluator(expression, self._state).enclosed("", live=True)
