"""What a checkpoint's generation config asks for, and a job does not apply."""

from collections.abc import Iterator
from typing import Any

from vramplan.core import Job

# Each field with the value at which it does nothing.
_WITH_A_FLAG = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_WITHOUT_ONE = {"num_beams": 1, "typical_p": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0}
_WITHOUT_ONE |= dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_length", "top_h"), 0)
_WITHOUT_ONE |= dict.fromkeys(("bad_words_ids", "suppress_tokens", "sequence_bias"), 0)


def unapplied(job: Job, generation_config: Any) -> Iterator[str]:
    def asked(idle_values: dict[str, int]) -> dict[str, Any]:
        values = {name: getattr(generation_config, name, None) for name in idle_values}
        return {name: v for name, v in values.items() if v and v != idle_values[name]}

    is_greedy = job.settings.temperature == 0
    flags = [
        f"--{name.replace('_', '-')} {value}"
        for name, value in asked(_WITH_A_FLAG).items()
        if name not in job.given and getattr(job.settings, name) != value
        if name == "repetition_penalty" or not is_greedy
    ]
    if flags:
        yield (
            "The checkpoint's generation config asks for sampling that is not applied. "
            f"To apply it, add {' '.join(flags)}"
        )
    if others := asked(_WITHOUT_ONE):
        yield f"The checkpoint's generation config sets {', '.join(others)}, which no flag applies."
