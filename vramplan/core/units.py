"""Sizes, times and prices as people type them."""

import math
import re

from vramplan.core.errors import InputError

MIB = 2**20
GIB = 2**30

# Cards and schedulers say "GB" and "G" for binary units (a 24 GB card holds 24 GiB); so do we.
_MIB_PER_PREFIX = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_SECONDS_PER_UNIT = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
}
# A comma before three digits may be a thousands separator, so it is no decimal comma.
_NUMBER = r"(?:\d{1,12}(?:\.\d{0,12}|,\d{1,2})?|\.\d{1,12})"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b|i)?)?")
_TIME_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_PRICE = re.compile(rf"[$€£¥]?\s*({_NUMBER})\s*[$€£¥]?(?:\s*/\s*(?:h|hr|hour))?")
_CLOCK = re.compile(r"(\d{1,4}):([0-5]\d):([0-5]\d)")


def parse_size_mib(text: str, *, needs_unit: bool = True) -> int:
    """`24GB`, `24 GiB`, `1.5g` or `2048MiB` in MiB. Where allowed, a bare number is MiB."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or (needs_unit and match[2] is None):
        raise InputError(f"{text!r} is not a size. Give a number and a unit: 24GiB, 512MiB.")
    return round(_number(match[1]) * _MIB_PER_PREFIX[match[2] or "m"])


def parse_seconds(value: str | float) -> float:
    """`90s`, `5m`, `1h30m`, `2 min`, `00:05:00` or a bare number of seconds."""
    seconds = _seconds_in(value.strip().lower()) if isinstance(value, str) else value
    if not 0 < seconds < float("inf"):
        raise InputError(f"{value!r} is not a time above zero. Write it like 90s, 5m or 1h30m.")
    return float(seconds)


def parse_price(text: str) -> float:
    """`2.50`, `2,50`, `$2.50` or `2.50/h`. Costs are in the same currency, whichever it is."""
    if match := _PRICE.fullmatch(text.strip().lower()):
        return _number(match[1])
    raise InputError(
        f"{text!r} is not a price. Give that of one GPU for an hour, as a number that is not "
        "negative and has no thousands separator: 2.50."
    )


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def format_mib(mib: float) -> str:
    return f"{mib / 1024:,.1f} GiB" if abs(mib) >= 1024 else f"{mib:,.0f} MiB"


def format_amount(amount: float) -> str:
    """Three significant digits, which is more than a predicted time or cost has."""
    rounded = float(f"{amount:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(rounded))) if rounded else 0
    return f"{rounded:,.{decimals}f}"


def format_seconds(seconds: float) -> str:
    """In the largest unit of which there are two."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * size or (size == 1 and seconds >= 0.1):
            return f"{format_amount(seconds / size)} {unit}"
    return f"{format_amount(1000 * seconds)} ms"


def format_chance(probability: float) -> str:
    """Never 0% or 100%: no prediction is that sure."""
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"


def _seconds_in(text: str) -> float:
    """Zero where the text is no time."""
    if re.fullmatch(_NUMBER, text):
        return _number(text)
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    parts = _TIME_PART.findall(text)
    if _TIME_PART.sub("", text) or any(unit not in _SECONDS_PER_UNIT for _, unit in parts):
        return 0
    return sum(_number(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)


def _number(text: str) -> float:
    return float(text.replace(",", "."))
