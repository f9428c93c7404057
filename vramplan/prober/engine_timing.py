"""Timing a built-in engine on real rows, in a trial's process."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from vramplan.core import Job
from vramplan.core.work import Request, parts_of
from vramplan.prober import speed
from vramplan.prober.speed import Sample

_LEAST_DECODE_STEPS = 8


class _EngineStep(NamedTuple):
    seconds: float
    read_tokens: int
    """Passed through the model, and not generated."""
    generated_tokens: int
    finished_tokens: int
    """The input tokens of the rows that it finished."""


class RowSpeed(NamedTuple):
    """Of one worker."""

    tokens_per_second: float
    """Generated tokens, or else all input tokens."""
    row_seconds: float
    error: float


def time_rows(
    engine: Any, job: Job, sample: Sequence[Request], seconds: float, deadline: float
) -> RowSpeed | None:
    """Work on the sample for about `seconds`, and never past the monotonic `deadline`."""
    sizes = {each.row: _input_tokens(each) for each in sample}
    waiting, steps = list(sample)[::-1], list[_EngineStep]()
    enough = time.monotonic() + seconds
    while waiting or not engine.idle:
        now = time.monotonic()
        longest_step_seconds = max((each.seconds for each in steps), default=0)
        if now + 2 * longest_step_seconds > deadline or (now > enough and _tells(job, steps)):
            break
        for _ in range(min(engine.wants(), len(waiting))):
            engine.submit(waiting.pop())
        before = engine.model_tokens, engine.generated_tokens
        finished = sum(sizes[result.row] for result in engine.step())
        generated = engine.generated_tokens - before[1]
        read = engine.model_tokens - before[0] - generated
        steps.append(_EngineStep(time.monotonic() - now, read, generated, finished))
    if job.kind == "generate":
        prompt_tokens = fmean([len(parts_of(each)[0]) for each in sample] or [0])
        return _of_generation(job, steps, prompt_tokens - job.settings.shared_prefix_length)
    return _of_samples(_finishing(steps, "finished_tokens"), fmean(sizes.values() or [0]))


def _input_tokens(request: Request) -> int:
    prompt, answers = parts_of(request)
    return sum(len(prompt) + len(answer) for answer in answers)


def _tells(job: Job, steps: list[_EngineStep]) -> bool:
    if job.kind != "generate":
        return len(_finishing(steps, "finished_tokens")) >= speed.LEAST_SAMPLES
    finished = len(_finishing(steps, "generated_tokens"))
    return len(_decoding(steps)) >= _LEAST_DECODE_STEPS or finished > job.settings.max_num_seqs


def _decoding(steps: list[_EngineStep]) -> list[Sample]:
    """The steps that only decoded, with most of the batch at work."""
    pure = [each for each in steps if each.generated_tokens > 0 and not each.read_tokens]
    fullest = max((each.generated_tokens for each in pure), default=0)
    return [(s.seconds, s.generated_tokens) for s in pure if s.generated_tokens > fullest / 2]


def _finishing(steps: list[_EngineStep], field: str) -> list[Sample]:
    """Each step that counted some tokens, with the time of those before it that counted none."""
    samples, seconds = [], 0.0
    for step in steps:
        seconds += step.seconds
        if (tokens := getattr(step, field)) > 0:
            samples.append((seconds, tokens))
            seconds = 0.0
    return samples


def _of_generation(job: Job, steps: list[_EngineStep], prompt_tokens: float) -> RowSpeed | None:
    """A short window is mostly prefill, so the two rates are put together as a whole row has them.

    vLLM counts a sequence's tokens only as it ends, so it is timed over all that it finished.
    """
    settings, decoding = job.settings, _decoding(steps)
    row_tokens = settings.rollout_n * (
        settings.mean_response_length or settings.max_response_length
    )
    reading = [each for each in steps if each.read_tokens > 0]
    if len(decoding) < speed.LEAST_SAMPLES or not reading:
        return _of_samples(_finishing(steps, "generated_tokens"), row_tokens)
    decode_rate = speed.rate(decoding)
    read_seconds = sum(each.seconds - each.generated_tokens / decode_rate for each in reading)
    token_seconds = max(0.0, read_seconds) / sum(each.read_tokens for each in reading)
    row_seconds = max(0, prompt_tokens) * token_seconds + row_tokens / decode_rate
    return RowSpeed(row_tokens / row_seconds, row_seconds, speed.rate_error(decoding))


def _of_samples(samples: list[Sample], row_tokens: float) -> RowSpeed | None:
    if not samples:
        return None
    rate = speed.rate(samples)
    return RowSpeed(rate, row_tokens / rate, speed.rate_error(samples))
