"""How large the checks are: full size on a GPU, and small on the CPU."""

import random
from dataclasses import dataclass
from pathlib import Path

from vramplan.core.work import PairRequest, PromptRequest

FIRST_ORDINARY_TOKEN = 3
ORDINARY_TOKENS = 30_000  # within every vocabulary here


@dataclass(frozen=True)
class Scale:
    model: str
    """A catalog name, for peaks, recovery and speed."""
    layers: int | None
    """None is the model's own depth."""
    parity_models: tuple[str, ...]
    """Each is cut to `parity_layers`, so that it fits a small card in fp32."""
    parity_layers: int
    rows: int
    context_tokens: int
    new_tokens: int
    samples: int
    plain_batches: tuple[int, ...]
    """Rows at a time for plain transformers; the fastest counts."""
    sequences: tuple[int, ...]
    token_budgets: tuple[int, ...]
    """With `sequences`, the settings whose peaks are measured. The last are the ones timed."""
    oversized_pool_mib: int


GPU = Scale(
    model="meta-llama/Llama-3.2-1B-Instruct",
    layers=None,
    parity_models=("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen3-0.6B", "google/gemma-2-9b-it"),
    parity_layers=2,
    rows=256,
    context_tokens=640,
    new_tokens=120,
    samples=4,
    plain_batches=(8, 32),
    sequences=(256, 1024),
    token_budgets=(2048, 16384),
    oversized_pool_mib=4096,
)
CPU = Scale(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    layers=2,
    parity_models=("HuggingFaceTB/SmolLM2-135M-Instruct",),
    parity_layers=2,
    rows=8,
    context_tokens=96,
    new_tokens=8,
    samples=2,
    plain_batches=(4,),
    sequences=(16,),
    token_budgets=(1024,),
    oversized_pool_mib=512,
)


@dataclass(frozen=True)
class Bench:
    """One invocation: where its files are, and the device as its own processes name it."""

    scratch: Path
    device: str

    @property
    def scale(self) -> Scale:
        return CPU if self.device == "cpu" else GPU

    @property
    def model(self) -> Path:
        return self.scratch / "models" / self.scale.model.rpartition("/")[2]

    @property
    def parity_models(self) -> dict[str, Path]:
        names = self.scale.parity_models
        return {name: self.scratch / "parity" / name.rpartition("/")[2] for name in names}

    def prompts(self, rows: int) -> list[PromptRequest]:
        """A shared context, and then 20 to 100 tokens of each row's own."""
        draws = random.Random(0)
        context = _tokens(draws, self.scale.context_tokens)
        own = (_tokens(draws, draws.randint(20, 100)) for _ in range(rows))
        return [PromptRequest(row, context + tokens) for row, tokens in enumerate(own)]

    def pairs(self, rows: int) -> list[PairRequest]:
        """Nothing shared between rows; answers of up to twice `new_tokens`."""
        draws, most = random.Random(1), 2 * self.scale.new_tokens
        return [
            PairRequest(
                row,
                prompt_ids=_tokens(draws, draws.randint(20, 100)),
                chosen_ids=_tokens(draws, draws.randint(most // 4, most)),
                rejected_ids=_tokens(draws, draws.randint(most // 4, most)),
            )
            for row in range(rows)
        ]


def _tokens(draws: random.Random, count: int) -> list[int]:
    return [FIRST_ORDINARY_TOKEN + draws.randrange(ORDINARY_TOKENS) for _ in range(count)]
