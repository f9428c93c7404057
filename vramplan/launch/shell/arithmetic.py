"""Bash's integer arithmetic: 64 bits, division towards zero, C's precedence."""

import operator
import re
from collections.abc import Callable
from typing import Protocol

from vramplan.launch.shell.unknowns import NOT_SET, Unknown, first_mark, is_known
from vramplan.launch.shell.words import MAX_NESTING, NAME

_TOKEN = re.compile(r"[\w#]+|\*\*|<<|>>|&&|\|\||[-+*/%=!<>]=|\S", re.A)
_STEP_BEFORE = re.compile(rf"(?<![\w)])([+-])\1({NAME.pattern})")
_STEP_AFTER = re.compile(rf"\b({NAME.pattern})([+-])\2(?!\s*[\w(])")
_RANGE = 2**64


class Variables(Protocol):
    """What arithmetic needs of a shell's state."""

    def scalar(self, name: str) -> str | None: ...
    def assign(self, name: str, value: str) -> None: ...
    def spend(self, work: int) -> None: ...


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
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, right: left - _divide(left, right) * right},
    {"**": _power},
)
_BINARY = {sign: (level, row[sign]) for level, row in enumerate(_LEVELS) for sign in row}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


def evaluate(expression: str, variables: Variables) -> str:
    """The expression's value in decimal, or the mark of an unknown."""
    try:
        return str(_Evaluator(expression, variables, depth=0).result())
    except _UnknownError as unknown:
        return str(unknown)
    except (ValueError, ZeroDivisionError):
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

    def __init__(self, expression: str, variables: Variables, depth: int) -> None:
        if not is_known(expression):
            raise _UnknownError(first_mark(expression))
        variables.spend(50 * len(expression))
        expression = _STEP_AFTER.sub(r"((\1 += \g<2>1) - \g<2>1)", expression)
        expression = _STEP_BEFORE.sub(r"(\2 += \g<1>1)", expression)
        self._tokens = ["", "", *reversed(_TOKEN.findall(expression))]
        self._variables = variables
        self._depth = depth

    def result(self) -> int:
        value = self._list(live=True) if self._tokens[-1] else 0
        self._expect("")
        return value

    def _take(self, token: str) -> bool:
        found = self._tokens[-1] == token
        if found:
            self._tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise ValueError(f"expected {token}")

    def _deeper(self, part: Callable[[], int]) -> int:
        if self._depth >= MAX_NESTING:
            raise ValueError("nested too deeply")
        self._depth += 1
        value = part()
        self._depth -= 1
        return _wrap(value)

    def _list(self, live: bool) -> int:
        value = self._assignment(live)
        while self._take(","):
            value = self._assignment(live)
        return value

    def _assignment(self, live: bool) -> int:
        name, sign = self._tokens[-1], self._tokens[-2]
        if not (NAME.fullmatch(name) and sign in ("=", "+=", "-=", "*=", "/=", "%=")):
            return self._choice(live)
        del self._tokens[-2:]
        try:
            value = self._deeper(lambda: self._assignment(live))
            if live and sign != "=":
                value = _wrap(_BINARY[sign[0]][1](self._variable(name), value))
        except _UnknownError as unknown:
            self._variables.assign(name, str(unknown))
            raise
        if live:
            self._variables.assign(name, str(value))
        return value

    def _choice(self, live: bool) -> int:
        condition = self._binary(0, live)
        if not self._take("?"):
            return condition
        then = self._deeper(lambda: self._list(live and bool(condition)))
        self._expect(":")
        otherwise = self._deeper(lambda: self._choice(live and not condition))
        return then if condition else otherwise

    def _binary(self, lowest_level: int, live: bool) -> int:
        left = self._operand(live)
        while self._tokens[-1] in _BINARY and _BINARY[self._tokens[-1]][0] >= lowest_level:
            left = self._apply(left, self._tokens.pop(), live)
        return left

    def _apply(self, left: int, sign: str, live: bool) -> int:
        level, function = _BINARY[sign]
        skipped = (sign == "&&" and not left) or (sign == "||" and left)
        right_level = level if sign == "**" else level + 1
        right = self._deeper(lambda: self._binary(right_level, live and not skipped))
        return _wrap(function(left, right)) if live else 0

    def _operand(self, live: bool) -> int:
        token = self._tokens.pop()
        if token in _UNARY:
            return self._deeper(lambda: _UNARY[token](self._operand(live)))
        if token == "(":
            value = self._deeper(lambda: self._list(live))
            self._expect(")")
            return value
        if NAME.fullmatch(token):
            return self._variable(token) if live else 0
        return _wrap(_number(token))

    def _variable(self, name: str) -> int:
        value = self._variables.scalar(name)
        if value is None:
            raise _UnknownError(Unknown(name, NOT_SET).mark)
        return self._deeper(lambda: _Evaluator(value, self._variables, self._depth).result())
