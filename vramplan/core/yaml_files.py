"""YAML within limits. It is apart from `files`, so that planning need not import PyYAML."""

from pathlib import Path
from typing import Any

import yaml

from vramplan.core.errors import InputError
from vramplan.core.files import read_text

MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 100_000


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


def dump_yaml(plain: Any) -> str:
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, width=100)


class _Dumper(yaml.SafeDumper):
    """Lists of numbers go on one line; everything else is one value a line, easy to edit."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        are_numbers = all(isinstance(item, int | float) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=are_numbers)


_Dumper.add_representer(list, _Dumper.represent_list)
