"""What a benchmark module receives and returns.

A module has `measure(options) -> Iterator[Result]`. It prints its details to stderr.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    scratch: Path
    """An empty folder that is removed afterwards."""
    workloads: Path | None = None
    """A folder with questions.txt, context.txt and pairs.jsonl."""
    vllm_startups: Path | None = None
    """A table of vLLM start-ups."""
    vllm_python: Path | None = None
    """An interpreter that has vLLM for the CPU, where this one does not."""
    recipes: Path | None = None
    checkouts: Path | None = None
    """A table of launch scripts, and the folder of their repositories."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    repeats: int = 1
    quick: bool = False
    """Small inputs, to see that a benchmark runs. Its figures say nothing about the targets."""


@dataclass(frozen=True)
class Result:
    bench: str
    samples: tuple[float, ...]
    """`perf`, once for each repeat: a ratio to the peer where there is one."""
    unit: str
    target: float | None = None
    """None for a row that only informs, such as a peer's own rate. It has no weight."""
    higher_is_better: bool = True
    peak_memory_mib: float | None = None


class MissingInputError(Exception):
    """The benchmark needs an option that was not given, and is left out."""
