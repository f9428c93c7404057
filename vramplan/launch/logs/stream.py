"""A log in blocks. Searching bytes for a phrase is many times faster than looping over lines."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from vramplan.core import InputError
from vramplan.core.files import GZIP_MAGIC

BLOCK_BYTES = 2**22
LINE_BYTES = 2**14
"""Of a longer line, only this much on each side of a phrase is looked at."""

_LINE_END_BYTES = 2**20
_HEAD_BYTES = 512
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_PREFIX = re.compile(r"^(?:\([^()\n]{0,200}\) ?|\[rank\d+\]: ?|\d{1,4}: )+", re.M)
_STEP = re.compile(rb"step:(\d{1,9}) - ")


def blocks(path: Path) -> Iterator[bytes]:
    """Each ends at a line's end, unless the line is very long. `-` is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as raw:
            stored = io.BufferedReader(cast(Any, raw))
            is_packed = path.suffix == ".gz" or stored.peek().startswith(GZIP_MAGIC)
            file: Any = gzip.open(stored) if is_packed else stored  # noqa: SIM115
            is_first = True
            while block := file.read(BLOCK_BYTES):
                # A crash or a rotation leaves one hole of NULs; UTF-16 has them all through.
                if is_first and not (block := block.lstrip(b"\0")):
                    continue
                if is_first and b"\0" in block[:_HEAD_BYTES]:
                    raise InputError(
                        f"{path} is not UTF-8 text. If it is UTF-16, as PowerShell saves it, or an "
                        "archive other than gzip, convert or unpack it."
                    )
                is_first = False
                yield block + file.readline(_LINE_END_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Give the log of a run.") from error


def clean(raw: bytes) -> str:
    """Text without colours, outer blanks, or the prefixes of Ray, torchrun and srun."""
    text = _COLOUR.sub("", raw.decode("utf-8-sig", errors="replace"))
    return _PREFIX.sub("", text.replace("\r\n", "\n").replace("\r", "\n")).strip()


def lines_with(block: bytes, phrases: Iterable[str]) -> list[tuple[int, int]]:
    """The start and end of each line that holds any of the phrases, in order."""
    lines = set()
    for phrase in set(map(str.encode, phrases)):
        # Most blocks lack the phrase, and CPython finds that out twice as fast backwards.
        end, last = 0, block.rfind(phrase)
        while end <= last:
            at = block.find(phrase, end)
            earliest = max(end, at - LINE_BYTES)
            # A progress bar ends its lines with a carriage return.
            start = max(block.rfind(byte, earliest, at) for byte in (b"\n", b"\r")) + 1 or earliest
            end = block.find(b"\n", at, at + LINE_BYTES) + 1 or min(len(block), at + LINE_BYTES)
            lines.add((start, end))
    return sorted(lines)


def matching_lines(path: Path, phrases: Sequence[str]) -> Iterator[str]:
    """The cleaned lines that hold any of the phrases, in order."""
    for block in blocks(path):
        yield from (clean(block[start:end]) for start, end in lines_with(block, phrases))


def last_step(block: bytes) -> int:
    """The number of the last of verl's `step:N - ...` lines, or 0."""
    end = len(block)
    while (end := block.rfind(b"step:", 0, end)) >= 0:
        found = _STEP.match(block, end)
        # Metrics such as `timing_s/step:9` and `training/global_step:9` end in the same word.
        if found and (end == 0 or block[end - 1] in b" \n\r)m\xbf"):
            return int(found[1])
    return 0


def finished_steps(path: Path) -> int:
    return max(map(last_step, blocks(path)), default=0)
