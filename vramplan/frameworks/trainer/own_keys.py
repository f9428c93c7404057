"""Keys that are no field of a trainer, and so a fork's or a program's own, weighed by name."""

import re
from collections.abc import Sequence

from vramplan.core import CannotJudgeError
from vramplan.frameworks.trainer.fields import Fields
from vramplan.frameworks.trainer.unmodelled import UNBOUNDED, Unmodelled

MOST_NAMED = 10
# Those that decide which weights are trained and how they are stored,
_OF_WEIGHTS = re.compile(
    r"lora|peft|quant|(?:^|_)(?:bits?|[48]_?bits?|nf4|int[48]|freeze|tune|unsloth)(?:_|$)"
)
# those that give the batch,
_OF_BATCH = re.compile(r"^(?:(?:micro|mini|train|global|total|per_device)_)*(?:batch_size|bs)$")
# and those that size a pass, or add a model to it.
_OF_SIZES = re.compile(
    r"(?:^|_)(?:max|cutoff|seq|sequence|block|context)_(?:\w+_)?(?:len|length|size|tokens|pixels)$"
    rf"|{_OF_BATCH.pattern}"
    r"|parallel_size$|^(?:ref|reference|reward|teacher)_model|checkpointing|offload"
)


def refuse_deciding(fields: Fields, own: Sequence[str], tool: str) -> None:
    if deciding := [key for key in own if _OF_WEIGHTS.search(key) and fields.is_on(key)]:
        raise CannotJudgeError(
            f"{', '.join(deciding)}: no field of {tool}, so the program decides in its own way "
            "which weights it trains or how it stores them. Describe the job to `vramplan suggest`."
        )
    batches = list(filter(_OF_BATCH.search, own))
    if batches and not fields.get("per_device_train_batch_size"):
        raise CannotJudgeError(
            f"{batches[0]}: no field of {tool}, so the program sizes a pass in its own way. "
            "Describe the job to `vramplan suggest`."
        )


def add_sizing(found: Unmodelled, fields: Fields, own: Sequence[str]) -> None:
    found.add_those_on(fields, dict.fromkeys(filter(_OF_SIZES.search, own), UNBOUNDED))


def listing(own: Sequence[str]) -> str:
    return ", ".join(own[:MOST_NAMED]) + "..." * (len(own) > MOST_NAMED)
