"""Hydra's `key=value` overrides, written and read.

Importing Hydra's own parser would take longer than all of `suggest`. A test fuzzes this against it.
"""

import re
from typing import Any

_BARE = re.compile(r"[A-Za-z0-9_/.@+-]+")
_UNSIGNED = r"(?:0|[1-9](?:_?[0-9])*)"
_DIGITS = r"[0-9](?:_?[0-9])*"
_INTEGER = re.compile(rf"[+-]?{_UNSIGNED}")
_NUMBER = re.compile(
    rf"[+-]?(?:(?:{_UNSIGNED}\.?|{_UNSIGNED}?\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf|nan)", re.I
)
_WORDS = {"true": True, "false": False, "null": None}
_OVERRIDE = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w.@/-]*)(?:=(.*))?", re.DOTALL)


def override(key: str, value: Any) -> str:
    """One argument that Hydra reads back as exactly `value`."""
    return f"{key}={_spell(value)}"


def _spell(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, bool | int | float):
        return str(value)
    text = str(value)
    reads_as_another_type = text.lower() in _WORDS or _NUMBER.fullmatch(text)
    if _BARE.fullmatch(text) and not reads_as_another_type:
        return text
    # Two layers, each of which doubles only the backslashes that precede what it escapes:
    # OmegaConf's interpolations, then Hydra's quotes.
    text = re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r"(?<!\\)(\\+)(?='|\Z)", r"\1\1", text)
    return "'" + text.replace("'", "\\'") + "'"


def split_override(argument: str) -> tuple[str, str, str] | None:
    """The prefix (`+`, `++`, `~` or none), key and unparsed value; None for other arguments."""
    match = _OVERRIDE.fullmatch(argument)
    if not match or (match[3] is None and match[1] != "~"):
        return None
    return match[1], match[2], match[3] or ""


def parse_value(text: str) -> Any:
    """A scalar as Hydra types it. Lists and dicts stay text: no memory setting is one."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        quote = text[0]
        body = text[1:-1]
        runs = rf"(?<!\\)\\+(?={quote}|\Z)"
        return re.sub(runs, lambda run: "\\" * (len(run[0]) // 2), body)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    if _NUMBER.fullmatch(text):
        return float(text)
    return text
