"""Settings of the two built-in engines."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import BUILTIN, TRAINING, number, setting, text, texts, whole

_builtin = partial(setting, jobs=BUILTIN)
_generate = partial(setting, jobs={"generate"})


@dataclass(frozen=True, init=False, repr=False, eq=False)
class BuiltinSettings:
    adapter: str | None = _builtin(None, text, "A PEFT adapter to apply: a hub id or a folder.")
    column: str | None = setting(
        None,
        text,
        "The input column that holds the prompt. Default: the usual names.",
        jobs=BUILTIN | TRAINING | {"serve"},
        describes=True,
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
    input_rows: int | None = _builtin(
        None,
        whole(0),
        "Rows of a small input, whose batch need be no larger. `--data` counts them.",
    )

    system: str | None = _generate(None, text, "The system message, verbatim.")
    temperature: float = _generate(1.0, number(0), "Sampling temperature; 0 is greedy.")
    top_p: float = _generate(0.95, number(0, 1, open_low=True), "Nucleus sampling's mass.")
    seed: int = _generate(0, whole(0), "With the row and the sample, it fixes the random stream.")
    stop: tuple[str, ...] = _generate((), texts, "Strings that end a completion.")
