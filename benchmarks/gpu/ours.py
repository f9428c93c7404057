"""Driving our engines in this process."""

import gc
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.scale import Bench
from vramplan.core.job import Job
from vramplan.core.work import Request, RowError
from vramplan.engine import TorchEngine


def generation_job(bench: Bench, model: Path, **settings: Any) -> Job:
    """With the lengths that `--data` would measure."""
    scale = bench.scale
    lengths = [len(prompt.token_ids) for prompt in bench.prompts(scale.rows)]
    return Job(
        "generate",
        model,
        max_response_length=scale.new_tokens,
        shared_prefix_length=scale.context_tokens,
        mean_prompt_length=sum(lengths) / len(lengths),
        longest_prompt_length=max(lengths),
        **settings,
    )


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def finish(engine: TorchEngine, requests: Sequence[Request]) -> list[Any]:
    """Every row's result, in order."""
    waiting, results = deque(requests), []
    while waiting or not engine.idle:
        for _ in range(min(engine.wants(), len(waiting))):
            engine.submit(waiting.popleft())
        results += engine.step()
    for result in results:
        if isinstance(result, RowError):
            raise RuntimeError(f"row {result.row} failed: {result.message}")
    return sorted(results, key=lambda result: result.row)
