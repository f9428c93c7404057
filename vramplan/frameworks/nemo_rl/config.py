"""A NeMo RL YAML with its `defaults` and OmegaConf's interpolations, resolved only where read.

OmegaConf itself is not a dependency: it pins an ANTLR runtime, and vramplan is installed beside
trainers that pin their own.
"""

import operator
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vramplan.core.errors import InputError
from vramplan.core.files import load_yaml
from vramplan.launch.hydra import parse_value

MAX_FILES = 16
MAX_REFERENCE_DEPTH = 32
MAX_VALUE_CHARACTERS = 4096

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "mul": operator.mul,
    "add": operator.add,
    "div": operator.truediv,
    "max": max,
}
_LARGEST_NUMBER = 1e18
_INNERMOST = re.compile(r"\$\{([^${}]*)\}")


class UnresolvedError(Exception):
    """A value that cannot be known from the file; the message says why."""


class NemoConfig:
    def __init__(
        self, path: Path | None, env: Mapping[str, str], overrides: Mapping[str, Any]
    ) -> None:
        self._tree = _load(path, []) if path else {}
        self._env = env
        self._resolved: dict[str, Any] = {}
        for key, value in overrides.items():
            parts = key.lstrip("+").split(".")
            if len(parts) > MAX_REFERENCE_DEPTH:
                raise InputError(f"An override is nested deeper than {MAX_REFERENCE_DEPTH} levels.")
            for part in reversed(parts):
                value = {part: value}
            self._tree = _merge(self._tree, value)

    def raw(self, key: str) -> Any:
        """As it is written; None where it is absent."""
        try:
            return self._find(key)
        except UnresolvedError:
            return None

    def get(self, key: str, default: Any = None) -> Any:
        value = None if self.raw(key) is None else self._resolve(key, ())
        return default if value is None else value

    def _find(self, key: str) -> Any:
        node: Any = self._tree
        for part in key.split("."):
            if not isinstance(node, dict) or part not in node:
                raise UnresolvedError(f"it refers to {key}, which is not set")
            node = node[part]
        return node

    def _resolve(self, key: str, pending: tuple[str, ...]) -> Any:
        if key in pending or len(pending) > MAX_REFERENCE_DEPTH:
            raise UnresolvedError(f"the references of {key} go in a circle, or too deep")
        if key not in self._resolved:
            value = self._find(key)
            if value == "???":
                raise UnresolvedError(f"{key} is ???, to be given at launch")
            is_text = isinstance(value, str)
            self._resolved[key] = self._expand(value, (*pending, key)) if is_text else value
        return self._resolved[key]

    def _expand(self, text: str, pending: tuple[str, ...]) -> Any:
        """From the innermost `${...}` outwards. One that is the whole text keeps its type."""
        for _ in range(MAX_REFERENCE_DEPTH):
            if len(text) > MAX_VALUE_CHARACTERS:
                break
            match = _INNERMOST.search(text)
            if match is None:
                return text
            value = self._evaluate(match[1].strip(), pending)
            if match[0] == text:
                return value
            text = f"{text[: match.start()]}{value}{text[match.end() :]}"
        raise UnresolvedError(
            f"{pending[-1]} is over the limit of {MAX_VALUE_CHARACTERS} characters or "
            f"{MAX_REFERENCE_DEPTH} references"
        )

    def _evaluate(self, expression: str, pending: tuple[str, ...]) -> Any:
        name, is_call, listed = expression.partition(":")
        if not is_call:
            return self._resolve(_absolute(expression, pending[-1]), pending)
        arguments = [parse_value(argument) for argument in listed.split(",")]
        if name == "oc.env":
            return self._variable(*arguments[:2])
        if name not in _ARITHMETIC:
            raise UnresolvedError(f"it uses the resolver {name}, which vramplan does not know")
        is_number = [isinstance(x, int | float) and abs(x) < _LARGEST_NUMBER for x in arguments]
        if is_number != [True, True] or (name == "div" and not arguments[1]):
            raise UnresolvedError(f"${{{expression}}} is no arithmetic on two numbers")
        return _ARITHMETIC[name](*arguments)

    def _variable(self, name: Any, *default: Any) -> Any:
        if str(name) not in self._env and not default:
            raise UnresolvedError(f"${name} is not set (give it with --env {name}=VALUE)")
        return self._env[str(name)] if str(name) in self._env else default[0]


def _absolute(reference: str, holder: str) -> str:
    """`.x` is a sibling of the key that holds the reference, `..x` a sibling of its parent."""
    name = reference.lstrip(".")
    levels = len(reference) - len(name)
    return ".".join([*holder.split(".")[:-levels], name]) if levels else name


def _load(path: Path, loaded: list[Path]) -> dict[str, Any]:
    loaded.append(path)
    if len(loaded) > MAX_FILES:
        raise InputError(
            f"The `defaults` of {loaded[0]} go in a circle, or name more than {MAX_FILES} files."
        )
    own = load_yaml(path)
    if not isinstance(own, dict):
        raise InputError(f"{path} is no NeMo RL config: it must be a mapping.")
    bases = own.pop("defaults", None) or []
    tree: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str) or "\0" in base:
            raise InputError(f"{path}: `defaults` must name YAML files, not {base!r}.")
        try:
            tree = _merge(tree, _load(path.parent / base, loaded))
        except InputError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise InputError(
                    f"{path} inherits from {path.parent / base}, which is not there. Check it "
                    "inside the NeMo RL checkout, or copy that file along."
                ) from error
            raise
    merged: dict[str, Any] = _merge(tree, own)
    return merged


def _merge(base: Any, own: Any) -> Any:
    """Mappings merge key by key, unless the later one says `_override_: true`."""
    if not (isinstance(base, dict) and isinstance(own, dict)) or own.get("_override_"):
        return own
    return base | {key: _merge(base.get(key), value) for key, value in own.items()}
