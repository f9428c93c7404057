"""Both engines against transformers on the same device."""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks.gpu import ours, plain
from benchmarks.gpu.scale import Bench
from benchmarks.harness import Result
from vramplan.core.job import Job
from vramplan.engine import load_engine
from vramplan.engine.backend import default_dtype
from vramplan.engine.page_attention import checked_triton, in_torch

ROWS = 8
NEW_TOKENS = 32
FP32_TOLERANCE = 0.01


def measure(bench: Bench) -> Iterator[Result]:
    usual_dtype = str(default_dtype(torch.device(bench.device))).removeprefix("torch.")
    for folder in bench.parity_models.values():
        same_text = _share_of_same_text(bench, folder)
        yield Result(f"greedy text, {folder.name}", (same_text,), "share of rows equal", target=1)
        for dtype in dict.fromkeys(["float32", usual_dtype]):
            if bench.device != "cpu":
                passed = float(_triton_is_used(bench, folder, dtype))
                yield Result(f"{dtype} Triton kernel, {folder.name}", (passed,), "in use", target=1)
            yield Result(
                f"{dtype} log-probs, {folder.name}",
                (_largest_logp_gap(bench, folder, dtype),),
                "largest difference",
                target=FP32_TOLERANCE if dtype == "float32" else None,
                higher_is_better=False,
            )


def _triton_is_used(bench: Bench, folder: Path, dtype: str) -> bool:
    """The engine falls back in silence where the kernel does not match torch."""
    config = AutoConfig.from_pretrained(folder)
    dim, softcap = (
        Job("generate", folder).shape.head_dim,
        getattr(config, "attn_logit_softcapping", None),
    )
    return (
        checked_triton(torch.device(bench.device), getattr(torch, dtype), dim, softcap)
        is not in_torch
    )


def _share_of_same_text(bench: Bench, folder: Path) -> float:
    """With fewer places than rows, so that sequences end and start during the run."""
    prompts, new_tokens = bench.prompts(ROWS), min(NEW_TOKENS, bench.scale.new_tokens)
    job = ours.generation_job(bench, folder, dtype="float32", temperature=0, rollout_n=1)
    job = job.replace(max_num_seqs=ROWS - 3, max_response_length=new_tokens)
    texts = [row.texts[0] for row in ours.finish(load_engine(job, [bench.device]), prompts)]
    ours.release_memory()
    model = plain.load(folder, bench.device, torch.float32)
    expected = AutoTokenizer.from_pretrained(folder).batch_decode(
        [plain.generate(model, [each], max_new_tokens=new_tokens)[0] for each in prompts],
        skip_special_tokens=True,
    )
    return sum(text == other for text, other in zip(texts, expected, strict=True)) / ROWS


def _largest_logp_gap(bench: Bench, folder: Path, dtype: str) -> float:
    pairs = bench.pairs(ROWS)
    ours.release_memory()
    scored = ours.finish(load_engine(Job("precompute", folder, dtype=dtype), [bench.device]), pairs)
    ours.release_memory()
    model = plain.load(folder, bench.device, getattr(torch, dtype))
    return max(
        abs(logp - expected)
        for row, pair in zip(scored, pairs, strict=True)
        for logp, expected in zip(
            (row.chosen, row.rejected), plain.pair_logps(model, [pair]), strict=True
        )
    )
