"""Reading small files within limits, and writing so that nothing is lost."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from vramplan.core.errors import InputError
from vramplan.core.units import MIB

MAX_TEXT_BYTES = 1 * MIB
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 100_000


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """A UTF-8 file, without its byte-order mark and with line ends as `\\n`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if len(text.encode()) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes / MIB:g} MiB for such a file.")
    return text


def load_yaml(path: Path) -> Any:
    """Plain data only: no tags that build objects, and bounded in size and nesting."""
    text = read_text(path)
    try:
        _check_yaml_limits(text, path)
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise InputError(f"{where}: {getattr(error, 'problem', error)}: not valid YAML.") from error


class _Loader(yaml.SafeLoader):
    """PyYAML lets the last of a repeated key win, which would drop a user's edit in silence."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _check_yaml_limits(text: str, path: Path) -> None:
    """Count an alias at the size of what it stands for, since readers walk it each time."""
    values = 0
    anchored_values: dict[str, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = open_collections.pop()
            anchored_values[anchor or ""] = values - values_before
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in open_collections):
                raise InputError(f"{path}: the alias *{event.anchor} contains itself.")
            values += anchored_values.get(event.anchor or "", 0)
        values += 1
        if len(open_collections) > MAX_YAML_DEPTH:
            raise InputError(f"{path} is nested deeper than the limit of {MAX_YAML_DEPTH} levels.")
        if values > MAX_YAML_VALUES:
            raise InputError(f"{path} holds more than the limit of {MAX_YAML_VALUES:,} values.")


def refuse_existing(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or replace it with --overwrite.")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Give a temporary name to write to; it becomes `path` only if the block succeeds."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a plain file. Give a file name.")
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_version(found: object, supported: int, what: str) -> None:
    """Refuse a stored format that this release does not know."""
    if isinstance(found, bool) or not isinstance(found, int) or found < 1:
        raise InputError(f"{what} has no format version, so vramplan did not write it.")
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, and this vramplan reads up to {supported}. "
            "Upgrade vramplan."
        )
