"""Finds the failure in a log."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from vramplan.launch.command import commands
from vramplan.launch.logs import failures, findings
from vramplan.launch.logs.advice import CAUSES, Change, changes_for
from vramplan.launch.logs.failures import MEMORY_FAILURES, OTHER_FAILURES, UNKNOWN_MEMORY, Wording
from vramplan.launch.logs.stream import blocks, clean, last_step, lines_with

CONTEXT_BYTES = 2**15
"""Around a failure; enough for its traceback, with other ranks' lines between."""
HEAD_BYTES = 2**20
"""Enough for a printed config."""
_EVIDENCE_CHARACTERS = 400
_ERROR_PHRASES = ("Error", "Exception", "Killed", "SIGKILL", "code 137", "exitcode", "signal 9")
_AT_STARTUP = (
    "startup_refusal",
    "empty_kv_pool",
    "context_too_long",
    "warmup_oom",
    "too_few_state_blocks",
    "weights_do_not_fit",
    "length_above_model",
)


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

    @property
    def is_of_host(self) -> bool:
        return self.kind in ("host_oom", "host_allocation")

    @property
    def observed(self) -> dict[str, Any]:
        """What it adds to the measurement of a memory failure."""
        has_no_pool = self.kind in ("empty_kv_pool", "context_too_long")
        return {
            "failure_stage": self.stage if self.memory else None,
            "kv_cache_mib": 0.0 if has_no_pool else None,
        }


@dataclass(frozen=True)
class _Excerpt:
    """A block or a line of the log, with what surrounds it. A line that fails has a `kind`."""

    data: bytes
    before: bytes
    after: bytes
    line: int
    steps: int
    """Those finished before it."""
    kind: str = ""

    def part(self, start: int, end: int, kind: str) -> "_Excerpt":
        return _Excerpt(
            self.data[start:end],
            (self.before + self.data[max(0, start - CONTEXT_BYTES) : start])[-CONTEXT_BYTES:],
            (self.data[end : end + CONTEXT_BYTES] + self.after)[:CONTEXT_BYTES],
            self.line + self.data.count(b"\n", 0, start),
            last_step(self.data[:start]) or self.steps,
            kind,
        )


def diagnose(path: Path) -> Diagnosis:
    return read_log(path)[0]


def read_log(path: Path) -> tuple[Diagnosis, str]:
    """The diagnosis, and the text of the log's start and of what surrounds the failure.

    It is of the first failure of memory, since the rest follow from it; else of the last other
    error. An early traceback is often harmless, such as a reward function's on one sample.
    """
    head, before, line, steps = b"", b"", 1, 0
    known = last_error = mention = None
    for data, following in pairwise(chain(blocks(path), [b""])):
        block = _Excerpt(data, before, following[:CONTEXT_BYTES], line, steps)
        head = head or data[:HEAD_BYTES]
        if place := _first(block, MEMORY_FAILURES):
            return _explain(place, head, memory=True), _text(place, head)
        known = known or _first(block, OTHER_FAILURES)
        mention = mention or _first(block, UNKNOWN_MEMORY)
        error = _last_error(block)
        if error and not (last_error and _echoes(error, last_error)):
            last_error = error
        before = (before + data[-CONTEXT_BYTES:])[-CONTEXT_BYTES:]
        line, steps = line + data.count(b"\n"), last_step(data) or steps
    # Training that went on for steps afterwards survived it.
    place = known or (last_error if last_error and steps <= last_error.steps + 1 else None)
    is_recent = mention and steps <= mention.steps + 1
    if (
        mention
        and is_recent
        and (place is None or (place.kind == "error" and place.line == mention.line))
    ):
        place = mention
    if place is None:
        cause = CAUSES["none"] if head.strip() else "The log is empty."
        return Diagnosis(kind="none", memory=False, cause=cause, steps=steps), ""
    return _explain(place, head, memory=False), _text(place, head)


def _text(place: _Excerpt, head: bytes) -> str:
    return b"\n".join([head, place.before + place.data + place.after]).decode(errors="replace")


def _echoes(error: _Excerpt, earlier: _Excerpt) -> bool:
    return error.steps == earlier.steps and bool(failures.CONSEQUENCE.search(clean(error.data)))


def _first(block: _Excerpt, wordings: tuple[Wording, ...]) -> _Excerpt | None:
    for start, end in lines_with(block.data, (wording.phrase for wording in wordings)):
        if found := failures.match_failure(clean(block.data[start:end]), wordings):
            return block.part(start, end, found[0])
    return None


def _last_error(block: _Excerpt) -> _Excerpt | None:
    """The last exception or kill that is more than the echo of another process's failure."""
    lines = {line for phrase in _ERROR_PHRASES for line in _last_lines_with(block.data, phrase)}
    echo = None
    for start, end in sorted(lines, reverse=True):
        text = clean(block.data[start:end])
        is_raised = failures.EXCEPTION.search(text) and not failures.CHATTER.search(text[:80])
        kind = "killed" if failures.KILLED.search(text) else "error" if is_raised else None
        if kind and not failures.CONSEQUENCE.search(text):
            return block.part(start, end, kind)
        if kind == "killed" or (kind and not echo):
            echo = start, end, kind
    return block.part(*echo) if echo else None


def _last_lines_with(data: bytes, phrase: str) -> Iterator[tuple[int, int]]:
    """The lines near the last one that holds the phrase: a failure's lines lie together."""
    if (last := data.rfind(phrase.encode())) >= 0:
        offset = data.rfind(b"\n", 0, max(0, last - CONTEXT_BYTES)) + 1
        offset = max(offset, last - 2 * CONTEXT_BYTES)
        near = data[offset : last + CONTEXT_BYTES]
        yield from ((offset + start, offset + end) for start, end in lines_with(near, [phrase]))


def _explain(place: _Excerpt, head: bytes, *, memory: bool) -> Diagnosis:
    before, after = clean(place.before), clean(place.after)
    # What was printed before the last finished step belongs to an earlier, survived error.
    before = re.split(r"(?m)^step:\d+ - ", before)[-1]
    kind, text = place.kind, clean(place.data)
    if kind == "device_oom":
        # vLLM raises its own, more telling error from torch's.
        telling = (each for each in MEMORY_FAILURES if each.kind in ("warmup_oom", "wakeup_oom"))
        kind = next((each.kind for each in telling if each.search(after)), kind)
    stage = "startup" if kind in _AT_STARTUP else failures.stage_of(before, after)
    if kind == "wakeup_oom":
        kind, stage = ("device_oom", stage) if "in load_model" in before else (kind, "wake_up")
    found = failures.match_failure(text, MEMORY_FAILURES + OTHER_FAILURES)
    figures = found[1].groupdict("") if found else {}
    if fitting := re.search(r"estimated maximum model length is (\d+)", text):
        figures["fitting_length"] = fitting[1]
    seen = head + place.before + place.data + place.after
    signed = (tool.name for tool in commands() for sign in tool.log_signs if sign in seen)
    framework = next(signed, None)
    start = max(0, found[1].start() - _EVIDENCE_CHARACTERS // 4) if found else 0
    causes = [CAUSES[kind], *findings.of_gpu(text)]
    if kind == "host_oom" and (largest := findings.largest_process(f"{text}\n{after}")):
        figures["process"] = largest[0]
        causes.append(largest[1])
    return Diagnosis(
        kind=kind,
        memory=memory,
        stage=stage,
        cause=" ".join(causes),
        changes=changes_for(
            kind, stage, framework, figures, findings.switches(clean(head)), before
        ),
        evidence="".join(filter(str.isprintable, text[start : start + _EVIDENCE_CHARACTERS])),
        line=place.line,
        steps=place.steps,
        framework=framework,
    )
