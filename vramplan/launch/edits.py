"""Changed values, written into a user's script or YAML as a diff. No file is touched."""

import difflib
import json
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import yaml

from vramplan.launch.hydra import override, split_override
from vramplan.launch.launches import Launch, split_flags
from vramplan.launch.shell.state import Argument
from vramplan.launch.shell.syntax import SourceText, Span

_PASSES_ON = ('"$@"', "$@", '"${@}"', "${@}", "$*")


def script_diff(launch: Launch, changes: Mapping[str, Any]) -> str:
    """Each key is changed where it is written. Failing that it is added, since the last wins.

    Empty where the command is inside a string (`bash -c`, `eval`), which has no lines to edit.
    """
    edits = [launch.tool.reader().edit(launch, key, value) for key, value in changes.items()]
    placed = [(span, text) for span, text in edits if span and span.source.path]
    if added := [text for span, text in edits if not (span and span.source.path)]:
        if launch.span.source.path is None:
            return ""
        placed.append(_addition(launch, added))
    by_source = defaultdict(list)
    for span, text in placed:
        by_source[span.source].append((span.start, span.end, text))
    return "".join(_diff(source, _spliced(source.text, own)) for source, own in by_source.items())


def hydra_edit(launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
    """`ReadPart.edit` for `key=value` arguments. The key may have Hydra's `++` in front."""
    for argument in reversed(launch.arguments):
        parts = split_override(argument.text)
        if parts and parts[1] == key.lstrip("+") and parts[0] != "~":
            written = parts[0] + parts[1]
            if span := _own_word(launch, [argument], f"{written}="):
                return span, shlex.quote(override(written, value))
            break
    return None, shlex.quote(override(key, value))


def flag_edit(launch: Launch, names: Collection[str], words: list[str]) -> tuple[Span | None, str]:
    """`ReadPart.edit` for a flag that goes by any of `names`, and is to become `words`."""
    for flag in reversed(split_flags(launch.arguments)[1]):
        if flag.name.removeprefix("no_") in names:
            name, equals, _ = flag.arguments[0].text.partition("=")
            if len(words) == 2 and not flag.name.startswith("no_"):
                words = [f"{name}={words[1]}"] if equals else [name, words[1]]
            return _own_word(launch, flag.arguments, name), shlex.join(words)
    return None, shlex.join(words)


def _own_word(launch: Launch, these: Sequence[Argument], start: str) -> Span | None:
    """Where `these` are written, if they are written out and share their words with no other."""
    first, last = these[0].span, these[-1].span
    if not (first and last and first.source is last.source):
        return None
    span = Span(first.source, first.start, last.end)
    inside = [each for each in launch.arguments if each.span and span.holds(each.span)]
    return span if inside == list(these) and span.text.lstrip("\"'").startswith(start) else None


def _addition(launch: Launch, added: list[str]) -> tuple[Span, str]:
    """At the end of the command, but before a closing `"$@"`, which must stay last."""
    *_, previous, last = (word.span for word in launch.call.command.words * 2)
    line_start = last.source.text[: last.start].rpartition("\n")[2]
    is_one_line = "\n" not in last.source.text[launch.span.start : last.start]
    indent = line_start[: len(line_start) - len(line_start.lstrip())]
    separator = " " if is_one_line else f" \\\n{indent}"
    at = previous.end if last.text in _PASSES_ON else last.end
    return Span(last.source, at, at), "".join(separator + text for text in added)


def yaml_diff(source: SourceText, changes: Mapping[str, Any]) -> str:
    """Keys are dotted where the file nests. Comments and layout stay."""
    text = source.text
    for key, value in changes.items():
        root = yaml.compose(text, yaml.SafeLoader)
        assert root, "an empty file is refused when it is read"
        text = _spliced(text, [_yaml_edit(text, root, key.split("."), json.dumps(value))])
    return _diff(source, text.replace("\n", "\r\n") if "\r\n" in source.as_stored() else text)


def _yaml_edit(text: str, node: yaml.Node, path: list[str], value: str) -> tuple[int, int, str]:
    start, end = node.start_mark.index, node.end_mark.index
    if not (path and isinstance(node, yaml.MappingNode)):
        anchor = f"{text[start:end].split()[0]} " if text[start:end].startswith("&") else ""
        return start, end, " " * (start == end) + anchor + _flow(path, value)
    for name, child in reversed(node.value):
        if name.value == path[0]:
            return _yaml_edit(text, child, path[1:], value)
    if node.flow_style:
        at = text.index("{", start) + 1
        return at, at, f"{path[0]}: {_flow(path[1:], value)}" + ", " * bool(node.value)
    first_key = node.value[0][0].start_mark
    indent = " " * first_key.column
    lines = [f"{'  ' * depth}{name}:" for depth, name in enumerate(path)]
    return first_key.index, first_key.index, f"\n{indent}".join(lines) + f" {value}\n{indent}"


def _flow(path: list[str], value: str) -> str:
    return "".join(f"{{{name}: " for name in path) + value + "}" * len(path)


def _spliced(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    return text


def _diff(source: SourceText, edited: str) -> str:
    """In the form that `patch` takes: against the file as it is stored."""
    stored = source.as_stored()
    before, after = (
        [f"{line}\n" for line in lines[:-1]]
        + [f"{lines[-1]}\n\\ No newline at end of file\n"] * bool(lines[-1])
        for lines in (stored.split("\n"), edited.split("\n"))
    )
    return "".join(difflib.unified_diff(before, after, source.name, source.name, n=1))
