"""What a failure's own figures, and the config in its log, add to the usual account."""

import re
from collections.abc import Iterator

from vramplan.core import format_mib
from vramplan.launch.logs.failures import NUMBER

_SIZE = rf"({NUMBER}) (GiB|MiB|KiB|bytes)"
_MIB = {"GiB": 1024, "MiB": 1, "KiB": 2**-10, "bytes": 2**-20}
# Chosen: less than this share of the card is no cause.
_WORTH_SAYING = 0.1
# Ray's table of the processes that use most: PID, MEM(GB) and COMMAND.
_RAY_USER = re.compile(rf"COMMAND\s+\d+\s+({NUMBER})\s+(\S[^\n]{{0,80}})")
_KERNEL_VICTIM = re.compile(r"Killed process \d+ \(([^)\n]{1,40})\).{0,80}?anon-rss:(\d{1,12})kB")


def of_gpu(line: str) -> Iterator[str]:
    """From torch's message, which lists what holds the card."""
    [total_mib] = _sizes_mib(rf"total capac\w+ of {_SIZE}", line)[:1] or [0]
    others_mib = _sizes_mib(rf"Process \d+ has {_SIZE} memory in use", line)
    [unused_mib] = _sizes_mib(rf"{_SIZE} is reserved by PyTorch but unallocated", line)[:1] or [0]
    [wanted_mib] = _sizes_mib(rf"Tried to allocate {_SIZE}", line)[:1] or [0]
    if "this process has" not in line and others_mib:
        # In a container torch does not know its own process, which holds at least what it reserved.
        own_mib = unused_mib + sum(_sizes_mib(rf"{_SIZE} is allocated by PyTorch", line))
        others_mib.remove(min(others_mib, key=lambda mib: (mib < own_mib, abs(mib - own_mib))))
    if total_mib and sum(others_mib) > _WORTH_SAYING * total_mib:
        yield (
            f"Other processes hold {format_mib(sum(others_mib))} of this card's "
            f"{format_mib(total_mib)}: the job's own engine or trainer, or another program. "
            "`nvidia-smi` shows which. If it is another program, free the card first."
        )
    if total_mib and unused_mib > max(wanted_mib, _WORTH_SAYING * total_mib):
        yield (
            f"{format_mib(unused_mib)} is reserved by torch and unused, in pieces too small for "
            "the request. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True mends that, where "
            "the job allows it."
        )


def largest_process(text: str) -> tuple[str, str] | None:
    """The name of the one that used up host RAM, and a sentence on it."""
    if found := _RAY_USER.search(text):
        name = _plain(found[2])
        return name, f"The largest process was {name}, with {found[1]} GB: look there first."
    if found := _KERNEL_VICTIM.search(text):
        name = _plain(found[1])
        return name, f"The kernel killed {name}, with {format_mib(int(found[2]) / 1024)}."
    return None


def switches(text: str) -> dict[str, set[bool]]:
    """By the last part of each key, the values that a printed config or command gives it."""
    values: dict[str, set[bool]] = {}
    for name, value in re.findall(r"\b(\w{1,60})(?:['\"]?: |=)([Tt]rue|[Ff]alse)\b", text):
        values.setdefault(name, set()).add(value.lower() == "true")
    return values


def _sizes_mib(pattern: str, text: str) -> list[float]:
    return [float(number) * _MIB[unit] for number, unit in re.findall(pattern, text)]


def _plain(text: str) -> str:
    return "".join(filter(str.isprintable, text)).strip()
