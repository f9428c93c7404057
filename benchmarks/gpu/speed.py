"""Rates of a loaded, warmed-up model: ours against plain transformers at its best batch size."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from benchmarks.gpu import ours, plain
from benchmarks.gpu.scale import Bench
from benchmarks.harness import Result
from vramplan.core.job import Job
from vramplan.engine import load_engine
from vramplan.engine.backend import default_dtype

TOP_P = 0.95


def measure(bench: Bench) -> Iterator[Result]:
    token_rate, pair_rate = _our_token_rate(bench), _our_pair_rate(bench)
    yield Result("generate, vramplan", (token_rate,), "tokens/s")
    yield Result("precompute, vramplan", (pair_rate,), "pairs/s")
    ours.release_memory()
    model = plain.load(bench.model, bench.device, default_dtype(torch.device(bench.device)))
    ratio = token_rate / _best(_plain_token_rate, bench, model)
    yield Result("generate against transformers", (ratio,), "x tokens/s", target=1)
    ratio = pair_rate / _best(_plain_pair_rate, bench, model)
    yield Result("precompute against transformers", (ratio,), "x pairs/s", target=1)


def _our_token_rate(bench: Bench) -> float:
    scale = bench.scale
    job = ours.generation_job(bench, bench.model, rollout_n=scale.samples, top_p=TOP_P)
    engine = load_engine(job.replace(max_num_seqs=scale.sequences[-1]), [bench.device])
    return _rate(
        lambda rows: sum(sum(row.token_counts) for row in ours.finish(engine, rows)),
        bench.prompts(scale.rows),
    )


def _our_pair_rate(bench: Bench) -> float:
    job = Job("precompute", bench.model, max_num_batched_tokens=bench.scale.token_budgets[-1])
    engine = load_engine(job, [bench.device])
    return _rate(lambda rows: len(ours.finish(engine, rows)), bench.pairs(bench.scale.rows))


def _plain_token_rate(bench: Bench, model: Any, batch: int) -> float:
    options = {
        "do_sample": True,
        "top_p": TOP_P,
        "top_k": 0,
        "num_return_sequences": bench.scale.samples,
        "max_new_tokens": bench.scale.new_tokens,
    }
    return _rate(
        lambda rows: sum(map(len, plain.generate(model, rows, **options))), bench.prompts(batch)
    )


def _plain_pair_rate(bench: Bench, model: Any, batch: int) -> float:
    def score(rows: Sequence[Any]) -> int:
        for first in range(0, len(rows), batch):
            plain.pair_logps(model, rows[first : first + batch])
        return len(rows)

    return _rate(score, bench.pairs(min(4 * batch, bench.scale.rows)))


def _best(rate: Callable[[Bench, Any, int], float], bench: Bench, model: Any) -> float:
    rates = []
    for batch in bench.scale.plain_batches:
        try:
            rates.append(rate(bench, model, batch))
        except torch.OutOfMemoryError:
            if not rates:
                raise
    return max(rates)


def _rate(work: Callable[[Sequence[Any]], int], rows: Sequence[Any]) -> float:
    """`work` returns how much it did. Its results reach the host, so the device has finished."""
    work(rows[:1])
    started = time.perf_counter()
    return work(rows) / (time.perf_counter() - started)
