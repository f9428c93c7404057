"""A real failure to allocate, and the engine's way back from it."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from benchmarks.gpu import ours
from benchmarks.gpu.scale import Bench
from benchmarks.harness import Result
from vramplan.core.units import MIB
from vramplan.engine import load_engine
from vramplan.frameworks.builtin.layout import cache_layout

ROWS = 8
FP32_BYTES = 4
SPARE_SHARE_OF_POOL = 0.6


def measure(bench: Bench) -> Iterator[Result]:
    """In greedy fp32, so that the text must equal that of a run with room to spare."""
    prompts, pool_bytes = bench.prompts(ROWS), bench.scale.oversized_pool_mib * MIB
    job = ours.generation_job(bench, bench.model, dtype="float32", temperature=0, rollout_n=1)
    job = job.replace(max_response_length=8, max_num_seqs=ROWS)
    expected = ours.finish(load_engine(job, [bench.device]), prompts)

    token_bytes = job.shape.kv_elements_per_token() * FP32_BYTES
    while cache_layout(job.settings).tokens * token_bytes < pool_bytes:
        job = job.replace(max_num_seqs=round(job.settings.max_num_seqs * 1.1) + 1)
    ours.release_memory()
    engine = load_engine(job, [bench.device])
    with _only_spare(bench.device, int(SPARE_SHARE_OF_POOL * pool_bytes)):
        recovered = ours.finish(engine, prompts)
    if engine.job.settings.max_num_seqs == job.settings.max_num_seqs:
        raise RuntimeError("memory never ran out, so nothing was recovered from")
    same_rows = sum(row == other for row, other in zip(recovered, expected, strict=True))
    yield Result("text after running out of memory", (same_rows / ROWS,), "share of rows equal", 1)


@contextmanager
def _only_spare(device: str, spare_bytes: int) -> Iterator[None]:
    """Fill the GPU up to that much; on the CPU, have the kernel refuse anything past it."""
    ours.release_memory()
    if device != "cpu":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        _ballast = torch.empty(max(free_bytes - spare_bytes, 0), dtype=torch.uint8, device=device)
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped_bytes = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
