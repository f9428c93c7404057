"""Settings of the built-in jobs, and of reading any job's input."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import (
    ALL_JOBS,
    BUILTIN,
    TRAINING,
    choice,
    flag,
    json_object,
    number,
    setting,
    text,
    texts,
    unless_auto,
    whole,
)

OF_READING = frozenset(
    {"column", "template", "chosen_column", "rejected_column", "split", "subset", "limit"}
)
"""The settings that say how an input is read."""

_of_input = partial(setting, jobs=ALL_JOBS, describes=True)
_of_pairs = partial(_of_input, jobs={"precompute", "dpo", "rm"})
_builtin = partial(setting, jobs=BUILTIN)
_generate = partial(setting, jobs={"generate"})


@dataclass(frozen=True, init=False, repr=False, eq=False)
class BuiltinSettings:
    adapter: str | None = _builtin(None, text, "A PEFT adapter to apply: a hub id or a folder.")
    column: str | None = _of_input(
        None, text, "The input column that holds the prompt. Default: the usual names."
    )
    template: str | None = _of_input(
        None, text, "The prompt, with columns in braces: `{question}`."
    )
    chosen_column: str | None = _of_pairs(None, text, "The column of the preferred answer.")
    rejected_column: str | None = _of_pairs(None, text, "The column of the other answer.")
    split: str | None = _of_input(None, text, "The split of a data set. Default: its training one.")
    subset: str | None = _of_input(None, text, "The subset of a data set that has several.")
    limit: int | None = _of_input(None, whole(), "Read only so many rows, from the start.")
    eval_split: str | None = setting(
        None,
        text,
        "The split for `eval.parquet`, of the input or of `--eval`.",
        jobs={"precompute"},
    )
    eval_data: str | None = setting(
        None, text, "A second input, for `eval.parquet`.", jobs={"precompute"}
    )
    num_workers: int | None = _builtin(
        None, whole(0), "Processes that tokenise ahead. Default: by input size.", tunable=True
    )
    devices_per_replica: int = _builtin(
        1, whole(), "GPUs over which one copy of the model is split.", tunable=True
    )
    shared_prefix_length: int = _builtin(
        0, whole(0), "Tokens that every row starts with. `--data` measures it."
    )
    input_rows: int | None = setting(
        None,
        whole(0),
        "Rows of the input, for the run's time and a small input's batch. `--data` counts them.",
        jobs=BUILTIN | TRAINING,
        describes=True,
    )

    engine: str | None = _generate(
        None,
        unless_auto(choice("builtin", "vllm")),
        "builtin, vllm or auto: vLLM on a GPU, where it is installed and supports the model.",
    )
    json_schema: str | None = _generate(
        None, json_object, "A JSON schema that each completion follows. It needs vLLM."
    )
    system: str | None = _generate(None, text, "The system message, verbatim.")
    temperature: float = _generate(1.0, number(0), "Sampling temperature; 0 is greedy.")
    top_p: float = _generate(0.95, number(0, 1, open_low=True), "Nucleus sampling's mass.")
    seed: int = _generate(0, whole(0), "With the row and the sample, it fixes the random stream.")
    stop: tuple[str, ...] = _generate((), texts, "Strings that end a completion.")
    top_k: int | None = _generate(None, whole(0), "Sample among so many tokens; 0 is all.")
    min_p: float | None = _generate(
        None, number(0, 1), "Leave out tokens under this share of the likeliest's probability."
    )
    repetition_penalty: float | None = _generate(
        None, number(0, open_low=True), "Above 1, tokens that the text has already are less likely."
    )
    logprobs: bool | None = _generate(None, flag, "Write each completion's tokens and log-probs.")
    raw: bool | None = _generate(None, flag, "Send the prompts as they are, with no chat template.")
    chat_template_kwargs: str | None = _generate(
        None, json_object, "Arguments of the chat template, as a JSON object."
    )
    longest_response_length: int | None = _generate(
        None, whole(), "The highest of the rows' own `max_tokens`. `--data` measures it."
    )

    rubric: str | None = setting(
        None,
        text,
        "What a judge rates by. Without it, the model is a reward model.",
        jobs={"score"},
    )
    mean_answers: float = setting(
        4, number(1), "Completions in a row, on average. `--data` measures it.", jobs={"score"}
    )
