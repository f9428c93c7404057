"""Finds the failure in a log."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

from vramplan.launch.command import commands
from vramplan.launch.logs import failures
from vramplan.launch.logs.advice import CAUSES, Change, changes_for
from vramplan.launch.logs.failures import MEMORY_FAILURES, OTHER_FAILURES, Wording
from vramplan.launch.logs.stream import blocks, clean, last_step, lines_with

CONTEXT_BYTES = 2**15
"""Around a failure; enough for its traceback, with other ranks' lines between."""
_EVIDENCE_CHARACTERS = 400

_STAGE_OF_KIND = {
    **dict.fromkeys(("startup_refusal", "empty_kv_pool", "context_too_long"), "startup"),
    **dict.fromkeys(("warmup_oom", "length_above_model"), "startup"),
}


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    kind: str
    """A key of `advice.CAUSES`."""
    memory: bool
    """Whether the log proves that device or host memory ran out."""
    stage: str | None = None
    cause: str
    changes: list[Change] = field(default_factory=list)
    evidence: str = ""
    line: int | None = None
    steps: int = 0
    """Training steps that verl finished before it."""
    framework: str | None = None


@dataclass(frozen=True)
class _Place:
    """A line of the log, with what surrounds it."""

    kind: str
    text: str
    line: int
    steps: int
    before: bytes
    after: bytes


@dataclass(frozen=True)
class _LogChunk:
    data: bytes
    before: bytes
    after: bytes
    first_line: int
    steps: int

    def place(self, kind: str, start: int, end: int) -> _Place:
        return _Place(
            kind,
            clean(self.data[start:end]).strip(),
            self.first_line + self.data.count(b"\n", 0, start),
            last_step(self.data[:start]) or self.steps,
            (self.before + self.data[max(0, start - CONTEXT_BYTES) : start])[-CONTEXT_BYTES:],
            (self.data[end : end + CONTEXT_BYTES] + self.after)[:CONTEXT_BYTES],
        )


def diagnose(path: Path) -> Diagnosis:
    """The first failure of memory, since the rest follow from it; else the last other error.

    An early traceback is often harmless: a reward function that fails on one sample prints one.
    """
    head, steps = b"", 0
    known: _Place | None = None
    last_error: _Place | None = None
    for block in _numbered_blocks(path):
        head = head or block.data[: 8 * CONTEXT_BYTES]
        if place := _first(block, MEMORY_FAILURES):
            return _explain(place, head, memory=True)
        known = known or _first(block, OTHER_FAILURES)
        error = _last_error(block)
        if error and not (last_error and _echoes(error, last_error)):
            last_error = error
        steps = last_step(block.data) or steps
    # Training that went on for steps afterwards survived it.
    place = known or (last_error if last_error and steps <= last_error.steps + 1 else None)
    if place is None:
        return Diagnosis(kind="none", memory=False, cause=CAUSES["none"], steps=steps)
    return _explain(place, head, memory=False)


def _echoes(error: _Place, earlier: _Place) -> bool:
    return error.steps == earlier.steps and bool(failures.CONSEQUENCE.search(error.text))


def _numbered_blocks(path: Path) -> Iterator[_LogChunk]:
    before, line, steps = b"", 1, 0
    for data, following in pairwise(chain(blocks(path), [b""])):
        yield _LogChunk(data, before, following[:CONTEXT_BYTES], line, steps)
        before = (before + data[-CONTEXT_BYTES:])[-CONTEXT_BYTES:]
        line += data.count(b"\n")
        steps = last_step(data) or steps


def _first(block: _LogChunk, wordings: tuple[Wording, ...]) -> _Place | None:
    hits = []
    for phrase in {wording.phrase for wording in wordings}:
        for start, end in lines_with(block.data, phrase):
            if found := failures.match_failure(clean(block.data[start:end]).strip(), wordings):
                hits.append((start, end, found[0]))
                break
    if not hits:
        return None
    start, end, kind = min(hits)
    return block.place(kind, start, end)


def _last_error(block: _LogChunk) -> _Place | None:
    """The last exception or kill that is more than the echo of another process's failure."""
    phrases = (b"Error", b"Exception", b"Killed", b"SIGKILL", b"code 137", b"exitcode", b"signal 9")
    lines = sorted({line for phrase in phrases for line in _last_lines_with(block.data, phrase)})
    echo = None
    for start, end in reversed(lines):
        text = clean(block.data[start:end]).strip()
        is_raised = failures.EXCEPTION.search(text) and not failures.CHATTER.search(text[:80])
        kind = "killed" if failures.KILLED.search(text) else "error" if is_raised else None
        if kind and not failures.CONSEQUENCE.search(text):
            return block.place(kind, start, end)
        if kind == "killed" or (kind and not echo):
            echo = kind, start, end
    return block.place(*echo) if echo else None


def _last_lines_with(data: bytes, phrase: bytes) -> Iterator[tuple[int, int]]:
    """Those near the last one: a failure's lines lie together."""
    last = data.rfind(phrase)
    if last >= 0:
        offset = data.rfind(b"\n", 0, max(0, last - CONTEXT_BYTES)) + 1
        offset = max(offset, last - 2 * CONTEXT_BYTES)
        near = data[offset : last + CONTEXT_BYTES]
        yield from ((offset + start, offset + end) for start, end in lines_with(near, phrase))


def _explain(place: _Place, head: bytes, *, memory: bool) -> Diagnosis:
    before, after = clean(place.before), clean(place.after)
    # What was printed before the last finished step belongs to an earlier, survived error.
    before = re.split(r"(?m)^step:\d+ - ", before)[-1]
    kind, text = place.kind, place.text
    if kind == "device_oom":
        # vLLM raises its own, more telling error from torch's.
        kind = next((k for k in ("warmup_oom", "wakeup_oom") if _says(after, k)), kind)
    stage = _STAGE_OF_KIND.get(kind) or failures.stage_of(before, after)
    if kind == "wakeup_oom":
        kind, stage = ("device_oom", stage) if "in load_model" in before else (kind, "wake_up")
    found = failures.match_failure(text, MEMORY_FAILURES + OTHER_FAILURES)
    figures = {
        name: value for name, value in (found[1].groupdict() if found else {}).items() if value
    }
    if fitting := re.search(r"estimated maximum model length is (\d+)", text):
        figures["fitting_length"] = fitting[1]
    seen = head + place.before + place.text.encode() + place.after
    framework = next(
        (tool.name for tool in commands() if any(s in seen for s in tool.log_signs)), None
    )
    start = max(0, found[1].start() - _EVIDENCE_CHARACTERS // 4) if found else 0
    return Diagnosis(
        kind=kind,
        memory=memory,
        stage=stage,
        cause=CAUSES[kind],
        changes=changes_for(kind, stage, framework, figures),
        evidence="".join(filter(str.isprintable, text[start : start + _EVIDENCE_CHARACTERS])),
        line=place.line,
        steps=place.steps,
        framework=framework,
    )


def _says(text: str, kind: str) -> bool:
    return any(wording.pattern.search(text) for wording in MEMORY_FAILURES if wording.kind == kind)
