"""A NeMo RL YAML, composed with OmegaConf as NeMo RL composes it, and resolved only where read.

OmegaConf keeps one table of resolvers for the whole process, and follows references without
limit. So each `${...}` is redirected to one resolver of ours as it is loaded: `${mul:2,3}` becomes
`${vramplan:'mul',2,3}`, and `${a.b}` becomes `${${vramplan:key,'a'}.b}`, the same key, counted.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from itertools import count
from operator import add, mul, truediv
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, __version__, errors

from vramplan.core import InputError
from vramplan.core.files import is_file, read_text
from vramplan.core.yaml_files import MAX_YAML_DEPTH, load_yaml

MAX_FILES = 16
MAX_REFERENCES = 200
MAX_VALUE_CHARACTERS = 4096
MAX_CONFIG_CHARACTERS = 100_000
_INDIRECT = object()
_LARGEST_NUMBER = 1e18
_ARITHMETIC: dict[str, Any] = {"add": add, "mul": mul, "div": truediv, "max": max}

_OPENING = r"(?<!\\)((?:\\\\)*\$\{\s*)"
_RESOLVER = re.compile(rf"{_OPENING}((?:[\w.-]|\$\{{[^{{}}]*\}})+)\s*:")
_FIRST_KEY = re.compile(rf"""{_OPENING}([.\[]*)([^\\{{}}()[\]:.\s'"]+)(?=[\s.[\]}}])""")
_LOOKUP: ContextVar[tuple[Mapping[str, str], Iterator[int]]] = ContextVar("lookup")
"""The environment of the latest call into OmegaConf, and the count of its references."""
_FAILURES = (errors.OmegaConfBaseException, RecursionError, TypeError, ValueError)
# Each of OmegaConf 2.3 and 2.4 deprecates the name that the other uses.
_register = OmegaConf.register_new_resolver if __version__ < "2.4" else OmegaConf.register_resolver


class UnresolvedError(Exception):
    """A value that cannot be known from the file; the message says why."""


class _Refusal(BaseException):
    """A limit that was passed. It is no `Exception`, because a merge swallows those."""


class NemoConfig:
    """A file over its `defaults`, under the command's overrides. `env` is what `oc.env` sees."""

    def __init__(
        self, path: Path | None, env: Mapping[str, str], overrides: Mapping[str, Any]
    ) -> None:
        self._env = env
        self._written: dict[str, str] = {}
        self._tree = self._load(path, []) if path else OmegaConf.create()
        self._of_yaml = OmegaConf.to_container(self._tree)
        for key, value in overrides.items():
            if key.count(".") >= MAX_YAML_DEPTH:
                raise InputError(f"An override is nested deeper than {MAX_YAML_DEPTH} levels.")
            with self._resolving(f"The override {key}"):
                OmegaConf.update(self._tree, key.lstrip("+"), _map_texts(self._redirect, value))
        self._plain = OmegaConf.to_container(self._tree)

    def raw(self, key: str) -> Any:
        """The value as it is written; None where it is absent."""
        if (value := self._direct(key)) is not _INDIRECT:
            return _map_texts(lambda text: self._written.get(text, text), value)
        section, _, name = key.rpartition(".")
        with suppress(UnresolvedError), self._resolving():
            if isinstance(parent := OmegaConf.select(self._tree, section), DictConfig):
                values: Any = OmegaConf.to_container(parent)
                return _map_texts(lambda text: self._written.get(text, text), values.get(name))
        return None

    def get(self, key: str, default: Any = None) -> Any:
        """The resolved value as plain data; `default` where it is absent or null."""
        if not isinstance(value := self._direct(key), int | float | None):
            with self._resolving():
                value = _map_texts(_short, OmegaConf.select(self._tree, key, throw_on_missing=True))
        return default if value is None else value

    def lacks(self, key: str) -> bool:
        """Whether the YAML itself surely lacks the key, which one that holds null does not."""
        value: Any = self._of_yaml
        for name in key.split("."):
            if not isinstance(value, dict):
                return False
            if name not in value:
                return True
            value = value[name]
        return False

    def leaves(self, key: str) -> list[str]:
        """The keys of all values in that section, at any depth."""
        section = self.raw(key)
        if not isinstance(section, dict):
            return [] if section in (None, "{}") else [key]
        return [leaf for name in section for leaf in self.leaves(f"{key}.{name}")]

    def _direct(self, key: str) -> Any:
        """The value without OmegaConf, which is slow, unless the way to it leads elsewhere."""
        value: Any = self._plain
        for name in key.split("."):
            if not isinstance(value, dict | None):
                return _INDIRECT
            value = value.get(name) if value else None
        return value

    def _load(self, path: Path, loaded: list[Path]) -> DictConfig:
        loaded.append(path)
        if len(loaded) > MAX_FILES:
            raise InputError(
                f"The `defaults` of {loaded[0]} go in a circle, or name over {MAX_FILES} files."
            )
        with self._resolving(str(path)):
            written = _parsed(path, read_text(path))
            own = DictConfig(_map_texts(self._redirect, written))
            if "defaults" not in written:
                return own
            names = _map_texts(_short, own.pop("defaults")) or []
        layers = []
        for name in names if isinstance(names, list) else [names]:
            if not isinstance(name, str):
                raise InputError(f"{path}: `defaults` must name YAML files, not {name!r}.")
            if not is_file(base := path.parent / name):
                raise InputError(
                    f"{path} inherits from {base}, which is not there. Check it inside the "
                    "NeMo RL checkout, or copy that file along."
                )
            layers.append(self._load(base, loaded))
        tree = OmegaConf.create()
        for layer in [*layers, own]:
            with self._resolving(f"{path}, merged with what it inherits"):
                # Only a top-level section is replaced by `_override_: true`.
                for key, section in layer.items_ex(resolve=False):
                    if isinstance(section, DictConfig) and section.get("_override_"):
                        del section["_override_"]
                        tree[key] = None
                tree.merge_with(layer)
        return tree

    def _redirect(self, text: str) -> str:
        redirected = _RESOLVER.sub(r"\1vramplan:'\2',", text)
        redirected = _FIRST_KEY.sub(r"\1\2${vramplan:key,'\3'}", redirected)
        self._written[redirected] = text
        return redirected

    @contextmanager
    def _resolving(self, place: str | None = None) -> Iterator[None]:
        """Lets OmegaConf resolve. While `place` is composed a failure is fatal, as for NeMo RL."""
        if not OmegaConf.has_resolver("vramplan"):
            _register("vramplan", _resolve)
        _LOOKUP.set((self._env, count(1)))
        try:
            yield
        except (_Refusal, *_FAILURES) as error:
            why = _reason(error)
            raise (InputError(f"{place}: {why}.") if place else UnresolvedError(why)) from error


@lru_cache(maxsize=MAX_FILES)
def _parsed(path: Path, text: str) -> Any:
    """Our reader has the limits and names lines. OmegaConf's types `1e-5` and dates its own way."""
    if not isinstance(checked := load_yaml(path), dict):
        raise InputError(f"{path} is no NeMo RL config: it must be a mapping.")
    _short(repr(checked), MAX_CONFIG_CHARACTERS)
    return OmegaConf.to_container(OmegaConf.create(text))


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Plain data with each text changed. OmegaConf 2.4's `to_container` would skip the count."""
    if isinstance(value, Mapping):
        return {key: _map_texts(change, value[key]) for key in value}
    if isinstance(value, list) or OmegaConf.is_list(value):
        return [_map_texts(change, value[index]) for index in range(len(value))]
    return change(value) if isinstance(value, str) else value


def _short(text: str, limit: int = MAX_VALUE_CHARACTERS) -> str:
    if len(text) > limit:
        raise _Refusal(f"it is over the limit of {limit:,} characters")
    return text


def _reason(error: BaseException) -> str:
    """The cause in one line: our own words, else OmegaConf's with the key."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, UnresolvedError):
            return str(cause)
        if isinstance(cause, RecursionError) or "Recursive interpolation" in str(cause):
            return "its references go in a circle, or too deep"
        cause = cause.__context__
    said, key = str(error).partition("\n")[0], getattr(error, "full_key", None)
    if isinstance(error, errors.MissingMandatoryValue | errors.InterpolationToMissingValueError):
        return "it is ???, or refers to a value that is, to be given at launch"
    if isinstance(error, errors.GrammarParseError):
        return f"{key} has a ${{...}} that OmegaConf cannot parse ({said})"
    return f"{said} (at {key})" if key else said


def _resolve(name: str, *operands: Any, _root_: Any) -> Any:
    env, references = _LOOKUP.get()
    if next(references) > MAX_REFERENCES:
        raise _Refusal(f"it is over the limit of {MAX_REFERENCES} references")
    match name, operands:
        case "key", (key,):
            # A merge copies the section that a reference names, so the config may double.
            _short(repr(_root_), MAX_CONFIG_CHARACTERS)
            return key
        case "oc.env", (variable, *_) if str(variable) in env:
            return env[str(variable)]
        case "oc.env", (_, default):
            return None if default is None else str(default)
        case "oc.env", (unset,):
            raise UnresolvedError(f"${unset} is not set (give it with --env {unset}=VALUE)")
    if name not in _ARITHMETIC:
        raise UnresolvedError(f"it uses the resolver {name}, which vramplan does not know")
    are_numbers = [isinstance(x, int | float) and abs(x) < _LARGEST_NUMBER for x in operands]
    if are_numbers != [True, True] or (name == "div" and not operands[1]):
        raise UnresolvedError(f"{name}{operands!r:.80} is no arithmetic on two numbers")
    return _ARITHMETIC[name](*operands)
