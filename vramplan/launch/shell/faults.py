"""Slips that make bash run a script otherwise than it reads."""

import re
from collections.abc import Iterator

from vramplan.launch.shell.syntax import SourceText
from vramplan.launch.shell.trace import Trace
from vramplan.launch.shell.unknowns import without_marks
from vramplan.launch.shell.words import NAME

_AN_ARGUMENT = re.compile(r"--[A-Za-z][\w-]*(?:=|$)|[+~]{0,2}\w+(?:\.[\w@]+)+=|\+{1,2}\w+=")
_PRINT = ("echo", "printf")


def faults(source: SourceText, traced: Trace) -> Iterator[str]:
    sources = dict.fromkeys([source, *(call.command.span.source for call in traced.calls)])
    for name in dict.fromkeys(each.name for each in sources if "\r\n" in each.as_stored()):
        yield (
            f"{name} has CRLF line ends, which bash cannot run. Save it with LF, or run dos2unix."
        )
    stray = (call for call in traced.calls if _AN_ARGUMENT.match(call.texts[0]))
    if call := next(stray, None):
        yield (
            f"{call.command.span}: bash takes `{without_marks(call.texts[0], '...')[:80]}` for a "
            "command, because the one above it ends early: at a comment, a blank line, or a "
            "backslash that is missing or has a blank after it. The figures are without the "
            "arguments from there on."
        )
    spaced = (call for call in traced.calls if _is_spaced_assignment(call.texts))
    if call := next(spaced, None):
        yield (
            f"{call.command.span}: bash takes `{call.texts[0]}` for a command, because of the "
            "blank before `=`. The figures are without that assignment."
        )


def _is_spaced_assignment(words: list[str]) -> bool:
    return bool(NAME.fullmatch(words[0])) and words[1:2] == ["="] and words[0] not in _PRINT
