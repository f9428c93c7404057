"""Up to which length a job fits, since a verdict at the caps fails many that run."""

from bisect import bisect_left

from vramplan.core import Hardware, Job
from vramplan.predictor import Predictor

_STEPS = 128
# Each fact of the data, with the setting that caps it.
_MEANS = {"mean_prompt_length": "max_prompt_length", "mean_response_length": "max_response_length"}
_LONGEST_ROW = {"longest_length": "max_length"}
_LONGEST_COMPLETION = {"max_response_length": "max_response_length"}
_WORDS = {
    "mean_prompt_length": "prompts average {:,} tokens",
    "mean_response_length": "responses average {:,} tokens",
    "longest_length": "the longest row has {:,} tokens",
    "max_response_length": "the longest completion has {:,} tokens",
}


def longest_fitting(job: Job, hardware: Hardware, predictor: Predictor) -> dict[str, int]:
    """The longest lengths at which the job is approved, all at one share of their caps.

    They are those that its memory follows: means where padding is removed, else the longest row.
    Empty where no length fits. A mean prompt that the job gives stays.
    """
    for facts in (_MEANS, _LONGEST_ROW, _LONGEST_COMPLETION):
        if not all(map(job.applies, [*facts, *facts.values()])):
            continue
        kept = {"mean_prompt_length"} & job.given.keys()
        caps = {name: getattr(job.settings, cap) for name, cap in facts.items() if name not in kept}
        ladder = [
            {name: max(1, cap * step // _STEPS) for name, cap in caps.items()}
            for step in range(1, _STEPS + 1)
        ]
        least, most = (
            predictor.predict_memory(job.replace(**ladder[at]), hardware) for at in (0, -1)
        )
        if least.stages != most.stages:
            end = bisect_left(
                ladder,
                True,
                key=lambda rung: (
                    not predictor.predict_memory(job.replace(**rung), hardware).approved
                ),
            )
            return ladder[end - 1] if end else {}
    return {}


def describe(job: Job, lengths: dict[str, int]) -> str:
    caps = _MEANS | _LONGEST_ROW | _LONGEST_COMPLETION
    if all(tokens == getattr(job.settings, caps[name]) for name, tokens in lengths.items()):
        return "It fits even with every sequence at its cap."
    words = " and ".join(_WORDS[name].format(tokens) for name, tokens in lengths.items())
    return f"It fits up to where {words}."
