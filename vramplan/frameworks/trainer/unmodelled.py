"""Fields of a trainer that move memory and are not modelled, each with the most that it adds.

The bounds are shares of the peak. They are reasoned from the source, and none was measured.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from vramplan.core.settings.trainer import OPTIMIZERS
from vramplan.frameworks.trainer.fields import Fields

UNBOUNDED = math.inf
# Workspaces of the compiler's autotuning; its fused kernels save.
_COMPILED = 0.1
# A second log-softmax of the logits, beside the three tensors of their size that the loss holds.
_SMOOTHED_LABELS = 0.35
# Optimizers that hold no more than AdamW's two moments, by a word in their name.
_NO_LARGER_THAN_ADAMW = ("adamw", "lion", "rmsprop", "sgd", "lomo", "adafactor")


@dataclass
class Unmodelled:
    """A reading's `unmodelled` and `most_growth`."""

    entries: list[str] = field(default_factory=list)
    most_growth: dict[str, float] = field(default_factory=dict)

    def add(self, key: str, value: Any, growth: float = UNBOUNDED) -> None:
        self.entries.append(f"{key}={value}")
        if growth < UNBOUNDED:
            self.most_growth[key] = growth

    def add_those_on(self, fields: Fields, growth_by_key: dict[str, float]) -> None:
        for key in filter(fields.is_on, growth_by_key):
            self.add(key, fields.get(key), growth_by_key[key])

    def add_shared(self, fields: Fields, checkpointing: bool) -> None:
        """The fields of transformers and PEFT."""
        bounds = {
            "torch_compile": _COMPILED,
            "label_smoothing_factor": _SMOOTHED_LABELS,
            "auto_find_batch_size": 0,
            # Each adapted module also holds its merged weight and two more tensors like its output.
            "use_dora": 0.5 if checkpointing else 2,
        }
        self.add_those_on(fields, bounds)
        if (optim := str(fields.get("optim", "sgd"))) not in OPTIMIZERS:
            # GaLore's SVD, and the like, take scratch for one matrix at a time.
            is_bounded = (
                any(word in optim for word in _NO_LARGER_THAN_ADAMW) and "grok" not in optim
            )
            self.add("optim", optim, 0.2 if is_bounded else UNBOUNDED)
