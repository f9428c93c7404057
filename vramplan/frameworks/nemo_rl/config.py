"""A NeMo RL YAML, composed with OmegaConf as NeMo RL composes it, and resolved only where read.

OmegaConf keeps one table of resolvers for the whole process, and follows references without
limit. So each `${...}` is redirected as it is loaded: `${mul:2,3}` to `${vramplan.mul:2,3}`, which
leaves a host program's resolvers alone, and `${a.b}` to `${${vramplan.follow:'a'}.b}`, which
means the same and is counted.
"""

import io
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import omegaconf
from omegaconf import DictConfig, OmegaConf, errors

from vramplan.core import InputError
from vramplan.core.files import MAX_YAML_DEPTH, load_yaml, read_text

MAX_FILES = 16
MAX_REFERENCES = 200
MAX_VALUE_CHARACTERS = 4096
MAX_CONFIG_CHARACTERS = 100_000
_LARGEST_NUMBER = 1e18

_OPENING = r"(?<!\\)((?:\\\\)*\$\{\s*)"
_RESOLVER = re.compile(rf"{_OPENING}(?=[\w.-]+\s*:)")
_FIRST_KEY = re.compile(
    rf"""{_OPENING}(?![\w.-]+\s*:)([.\[]*)([^\\{{}}()[\]:.\s'"]+)(?=[\s.[\]}}])"""
)
_COMPUTED_RESOLVER = re.compile(r"\$\{[^{}:]*\$\{.*\}[^{}:]*:", re.S)

# Each of OmegaConf 2.3 and 2.4 deprecates the name that the other uses.
_IS_2_3 = omegaconf.__version__.startswith("2.3.")
_register = OmegaConf.register_new_resolver if _IS_2_3 else OmegaConf.register_resolver


class UnresolvedError(Exception):
    """A value that cannot be known from the file; the message says why."""


class NemoConfig:
    """A file over its `defaults`, under the command's overrides. `env` is what `oc.env` sees."""

    def __init__(
        self, path: Path | None, env: Mapping[str, str], overrides: Mapping[str, Any]
    ) -> None:
        self._env = env
        self._written: dict[str, str] = {}
        self._tree = self._load(path, []) if path else OmegaConf.create()
        for key, value in overrides.items():
            if key.count(".") >= MAX_YAML_DEPTH:
                raise InputError(f"An override is nested deeper than {MAX_YAML_DEPTH} levels.")
            with self._composing(f"The override {key}"):
                OmegaConf.update(self._tree, key.lstrip("+"), _map_texts(self._redirect, value))

    def raw(self, key: str) -> Any:
        """The value as it is written; None where it is absent."""
        section, _, name = key.rpartition(".")
        try:
            with _resolving(self._env):
                parent = OmegaConf.select(self._tree, section)
        except UnresolvedError:
            return None
        values = OmegaConf.to_container(parent) if OmegaConf.is_config(parent) else None
        value = values.get(name) if isinstance(values, dict) else None
        return _map_texts(lambda text: self._written.get(text, text), value)

    def get(self, key: str, default: Any = None) -> Any:
        """The resolved value as plain data; `default` where it is absent or null."""
        with _resolving(self._env):
            value = _select(self._tree, key)
        if isinstance(value, str) and len(value) > MAX_VALUE_CHARACTERS:
            raise UnresolvedError(f"{key} is over the limit of {MAX_VALUE_CHARACTERS} characters")
        return default if value is None else value

    def _load(self, path: Path, loaded: list[Path]) -> DictConfig:
        loaded.append(path)
        if len(loaded) > MAX_FILES:
            raise InputError(
                f"The `defaults` of {loaded[0]} go in a circle, or name over {MAX_FILES} files."
            )
        # Our reader has the limits and names lines. OmegaConf's types `1e-5` and dates its own way.
        if not isinstance(checked := load_yaml(path), dict):
            raise InputError(f"{path} is no NeMo RL config: it must be a mapping.")
        with self._composing(str(path)):
            _check_size(checked)
            written = OmegaConf.to_container(OmegaConf.load(io.StringIO(read_text(path))))
            own = DictConfig(_map_texts(self._redirect, written))
            bases = _select(own, "defaults") or []
        if "defaults" not in checked:
            return own
        del own["defaults"]
        tree = OmegaConf.create()
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, str) or "\0" in base:
                raise InputError(f"{path}: `defaults` must name YAML files, not {base!r}.")
            try:
                self._merge(tree, self._load(path.parent / base, loaded), path.parent / base)
            except InputError as error:
                if isinstance(error.__cause__, FileNotFoundError):
                    raise InputError(
                        f"{path} inherits from {path.parent / base}, which is not there. Check it "
                        "inside the NeMo RL checkout, or copy that file along."
                    ) from error
                raise
        self._merge(tree, own, path)
        return tree

    def _merge(self, tree: DictConfig, later: DictConfig, path: Path) -> None:
        """Merges into `tree`. Only a top-level section is replaced by `_override_: true`."""
        with self._composing(f"{path}, merged with what it inherits"):
            for key, section in later.items_ex(resolve=False):
                if isinstance(section, DictConfig) and section.get("_override_"):
                    del section["_override_"]
                    tree[key] = None
            tree.merge_with(later)
            _check_size(tree)

    @contextmanager
    def _composing(self, place: str) -> Iterator[None]:
        """Makes a failure the fault of the input at `place`, since NeMo RL would fail on it too."""
        try:
            with _resolving(self._env):
                yield
        except UnresolvedError as error:
            raise InputError(f"{place}: {error}.") from error

    def _redirect(self, text: str) -> str:
        if "${" not in text:
            return text
        if len(text) > MAX_VALUE_CHARACTERS or text.count("${") > MAX_YAML_DEPTH:
            redirected = "${vramplan.refuse:a value is over the limit of length or references}"
        elif _COMPUTED_RESOLVER.search(text):
            redirected = "${vramplan.refuse:it computes the name of a resolver}"
        else:
            redirected = _RESOLVER.sub(r"\1vramplan.", text)
            redirected = _FIRST_KEY.sub(r"\1\2${vramplan.follow:'\3'}", redirected)
        self._written[redirected] = text
        return redirected


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(change, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_texts(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


def _select(tree: DictConfig, key: str) -> Any:
    return _plain(OmegaConf.select(tree, key, throw_on_missing=True))


def _plain(value: Any) -> Any:
    """Resolved plain data. OmegaConf 2.4's `to_container` repeats references without a count."""
    if OmegaConf.is_dict(value):
        return {key: _plain(value[key]) for key in value}
    if OmegaConf.is_list(value):
        return [_plain(value[index]) for index in range(len(value))]
    return value


@dataclass
class _Lookup:
    """What the resolvers share during one call into OmegaConf."""

    env: Mapping[str, str]
    references: int = 0


_LOOKUP: ContextVar[_Lookup] = ContextVar("lookup")


class _Refusal(BaseException):
    """A limit that was passed. It is no `Exception`, because a merge swallows those."""


@contextmanager
def _resolving(env: Mapping[str, str]) -> Iterator[None]:
    """Lets OmegaConf resolve within the limits, and turns its errors into `UnresolvedError`."""
    for name, resolver in _RESOLVERS.items():
        if not OmegaConf.has_resolver(f"vramplan.{name}"):
            _register(f"vramplan.{name}", resolver)
    token = _LOOKUP.set(_Lookup(env))
    try:
        yield
    except InputError:
        raise
    except (
        errors.OmegaConfBaseException,
        _Refusal,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise UnresolvedError(_reason(error)) from error
    finally:
        _LOOKUP.reset(token)


def _reason(error: BaseException) -> str:
    """The cause in one line: a resolver's own words, else OmegaConf's with the key."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, UnresolvedError | _Refusal):
            return str(cause)
        if isinstance(cause, RecursionError) or "Recursive interpolation" in str(cause):
            return "its references go in a circle, or too deep"
        cause = cause.__context__
    said, key = str(error).partition("\n")[0], getattr(error, "full_key", None)
    if isinstance(error, errors.UnsupportedInterpolationType):
        return (
            f"it uses the resolver {said.partition('vramplan.')[2]}, which vramplan does not know"
        )
    if isinstance(error, errors.MissingMandatoryValue | errors.InterpolationToMissingValueError):
        return "it is ???, or refers to a value that is, to be given at launch"
    if isinstance(error, errors.GrammarParseError):
        return f"{key} has a ${{...}} that OmegaConf cannot parse ({said})"
    return f"{said} (at {key})" if key else said


def _check_size(config: object) -> None:
    if len(repr(config)) > MAX_CONFIG_CHARACTERS:
        raise _Refusal(f"the config is over the limit of {MAX_CONFIG_CHARACTERS:,} characters")


def _follow(key: str, *, _root_: Any) -> str:
    """Counts a reference. A merge copies the section that one names, so the size is checked too."""
    lookup = _LOOKUP.get()
    lookup.references += 1
    if lookup.references > MAX_REFERENCES:
        raise _Refusal(f"it is over the limit of {MAX_REFERENCES} references")
    _check_size(_root_)
    return key


def _refuse(why: str) -> None:
    raise UnresolvedError(why)


def _variable(name: Any, *default: Any) -> str | None:
    """`oc.env` on the script's environment. As in OmegaConf, a default becomes text."""
    env = _LOOKUP.get().env
    if str(name) in env:
        return env[str(name)]
    if not default:
        raise UnresolvedError(f"${name} is not set (give it with --env {name}=VALUE)")
    return None if default[0] is None else str(default[0])


def _arithmetic(function: Callable[[Any, Any], Any], *operands: Any) -> Any:
    are_numbers = [isinstance(x, int | float) and abs(x) < _LARGEST_NUMBER for x in operands]
    if are_numbers != [True, True] or (function is operator.truediv and not operands[1]):
        raise UnresolvedError(
            f"{function.__name__}{operands!r:.80} is no arithmetic on two numbers"
        )
    return function(*operands)


_RESOLVERS: dict[str, Callable[..., Any]] = {
    "add": partial(_arithmetic, operator.add),
    "mul": partial(_arithmetic, operator.mul),
    "div": partial(_arithmetic, operator.truediv),
    "max": partial(_arithmetic, max),
    "oc.env": _variable,
    "follow": _follow,
    "refuse": _refuse,
}
