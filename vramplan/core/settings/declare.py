"""How a setting is declared, and how a typed value becomes its value."""

import dataclasses
import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeVar

from vramplan.core.errors import InputError, did_you_mean

Value = bool | int | float | str | tuple[str, ...] | None
_T = TypeVar("_T")

KINDS = ("grpo", "ppo", "dpo", "rm", "sft", "serve", "generate", "score", "precompute")
RL = frozenset({"grpo", "ppo"})
OFFLINE = frozenset({"dpo", "rm", "sft"})
TRAINING = RL | OFFLINE
BUILTIN = frozenset({"generate", "score", "precompute"})
WITH_VLLM = RL | {"serve"}
ALL_JOBS = TRAINING | BUILTIN | {"serve"}

MAX_COUNT = 10**12
_FLAGS = {
    **dict.fromkeys(["true", "yes", "on", "1", "1.0"], True),
    **dict.fromkeys(["false", "no", "off", "0", "0.0"], False),
}


@dataclasses.dataclass(frozen=True)
class Declaration:
    name: str
    default: Value
    doc: str
    parse: Callable[[Any], Value]
    jobs: Collection[str]
    tunable: bool = False
    """Whether it leaves the result alone, so that the planner may choose it."""
    describes: bool = False
    """Whether it is a fact of the data, the checkpoint or the software, and so holds unlaunched."""
    shared: bool = True
    """Whether every framework takes it. Otherwise only those do that have a key for it."""

    def read(self, raw: object, spelled: str) -> Value:
        return parsed(self.parse, raw, spelled)


def parsed(parse: Callable[[Any], _T], raw: object, key: str) -> _T:
    """The parsed value, or an error that names its key."""
    try:
        return parse(raw)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{key}={raw!r}: {error}") from error


def setting(
    default: Value, parse: Callable[[Any], Value], doc: str, *, jobs: Collection[str], **flags: bool
) -> Any:
    """A dataclass field with a `Declaration`. A default of None is derived: `doc` says how."""
    metadata = {"doc": doc, "parse": parse, "jobs": jobs, **flags}
    return dataclasses.field(default=default, metadata=metadata)


def flag(raw: object) -> bool:
    try:
        return _FLAGS[str(raw).strip().lower()]
    except KeyError:
        raise ValueError("expected true or false") from None


def number(
    low: float, high: float = MAX_COUNT, *, open_low: bool = False
) -> Callable[[Any], float]:
    def parse(raw: Any) -> float:
        value = _finite(raw)
        if not low <= value <= high or (open_low and value == low):
            upper = f" and at most {high:g}" if high < MAX_COUNT or value > high else ""
            raise ValueError(f"must be {'above' if open_low else 'at least'} {low:g}{upper}")
        return value

    return parse


def whole(low: int = 1, high: int = MAX_COUNT) -> Callable[[Any], int]:
    in_range = number(low, high)

    def parse(raw: Any) -> int:
        value = in_range(raw)
        if not value.is_integer():
            raise ValueError("expected a whole number")
        return int(value)

    return parse


def choice(*names: str, also: Mapping[str, str] | None = None) -> Callable[[Any], str]:
    """One of `names` in any letter case; `also` maps other spellings to them."""
    spellings = {name: name for name in names} | dict(also or {})

    def parse(raw: Any) -> str:
        word = str(raw).strip().lower()
        if word not in spellings:
            raise ValueError(f"expected one of {', '.join(names)}.{did_you_mean(word, names)}")
        return spellings[word]

    return parse


def unless_auto(parse: Callable[[Any], Value]) -> Callable[[Any], Value]:
    """For a setting whose default is called `auto`, which is then not given."""
    return lambda raw: None if str(raw).strip().lower() == "auto" else parse(raw)


def text(raw: object) -> str:
    return str(raw)


def texts(raw: object) -> tuple[str, ...]:
    """A list of strings, or a single one."""
    return tuple(map(str, raw)) if isinstance(raw, list | tuple) else (str(raw),)


def json_object(raw: object) -> str:
    """A mapping, or its JSON, as JSON."""
    value = json.loads(raw) if isinstance(raw, str) else raw
    if not isinstance(value, Mapping):
        raise ValueError('expected a JSON object, such as {"enable_thinking": false}')
    return json.dumps(dict(value), default=str)


def names(raw: object) -> tuple[str, ...]:
    """A list, also typed as `a,b`, `a b` or `[a, b]`."""
    words = " ".join(texts(raw)).translate(str.maketrans("[],'\"", "     ")).split()
    if not words:
        raise ValueError("expected at least one name")
    return tuple(words)


def version(raw: object) -> str:
    """`0.24`, `v0.24.0` or `0.24.0+cu129` as `0.24.0`. A development version stays one."""
    from packaging.version import InvalidVersion, Version

    try:
        found = Version(str(raw))
    except InvalidVersion:
        raise ValueError("expected a version such as 0.24.0") from None
    return f"{found.major}.{found.minor}.{found.micro}" + ".dev0" * found.is_devrelease


def _finite(raw: Any) -> float:
    try:
        value = math.nan if isinstance(raw, bool) else float(raw)
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("expected a number, written like 1024 or 0.6")
    return value


class Key:
    """How a framework's launch carries one setting.

    names:      the first is written; all are read, and taken by `--set`.
    default:    the framework's own, in its spelling, which holds where a file is silent.
    written:    `by_code` leaves writing and reading to the framework, as having no name does.
    values:     where only some values can be carried, each of them in the framework's spelling.
    followers:  other keys that are written for this setting.
    since:      the framework's first version that has the key.
    fills_in:   whether a plan's value goes into a user's command that is silent, pinned or not.
    in_program: the user's own program decides it, so that no command carries it.
    """

    def __init__(
        self,
        *names: str,
        default: Any = None,
        written: Literal["always", "if_given", "by_code"] = "if_given",
        values: Mapping[Value, Any] | None = None,
        followers: tuple[str, ...] = (),
        since: str | None = None,
        fills_in: bool = False,
        in_program: bool = False,
    ) -> None:
        self.names = names
        self.default = default
        self.written = written if names else "by_code"
        self.values = values or {}
        self.followers = followers
        self.since = since
        self.fills_in = fills_in
        self.in_program = in_program
