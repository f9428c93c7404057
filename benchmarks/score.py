"""`run score` against a plain batched transformers loop, with the shared context, in fp32.

The reward model is --model with a random head. Ours is the whole command. The loop is timed on its
passes alone, at its best batch size, with the rows sorted by length; it takes every eighth row.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import MissingInputError, Options, Result

ROWS, QUICK_ROWS, PEER_STRIDE = 64, 2, 8
BATCH_SIZES = (1, 4, 16)
TOLERANCE = 0.001


def measure(options: Options) -> Iterator[Result]:
    if options.workloads is None:
        raise MissingInputError("score needs --workloads")
    rows = _rows(options.workloads, QUICK_ROWS if options.quick else ROWS)
    folder = options.scratch / "reward"
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=1, dtype=torch.float32
    ).eval()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    by_row = [[_ids(tokenizer, row, answer) for answer in row["completions"]] for row in rows]
    sampled = [ids for answers in by_row[::PEER_STRIDE] for ids in answers]
    scale = sum(len(ids) for answers in by_row for ids in answers) / sum(map(len, sampled))
    ratios = []
    for _ in range(options.repeats):
        seconds, scores = _ours(rows, folder, options.scratch)
        ours = [score for each in scores[::PEER_STRIDE] for score in each]
        fastest, theirs = min(_plain(model, tokenizer, sampled, size) for size in BATCH_SIZES)
        if (gap := max(abs(a - b) for a, b in zip(ours, theirs, strict=True))) > TOLERANCE:
            raise ValueError(f"our scores differ from transformers' by {gap}")
        print(f"Ours {seconds:.1f} s, the loop {scale * fastest:.1f} s", file=sys.stderr)
        ratios.append(scale * fastest / seconds)
    yield Result("score-vs-plain", tuple(ratios), "x", 2)


def _rows(workloads: Path, count: int) -> list[dict]:
    """Each question with its own two answers, and the two of the next."""
    lines = (workloads / "pairs.jsonl").read_text(encoding="utf-8").splitlines()
    pairs = [json.loads(line) for line in lines[: count + 1]]
    context = (workloads / "context.txt").read_text(encoding="utf-8")
    return [
        {
            "system": context,
            "prompt": own["prompt"][-1]["content"],
            "completions": [
                p[key][0]["content"] for p in (own, other) for key in ("chosen", "rejected")
            ],
        }
        for own, other in pairwise(pairs)
    ]


def _ids(tokenizer, row: dict, answer: str) -> list[int]:
    said = {"system": row["system"], "user": row["prompt"], "assistant": answer}
    chat = [{"role": role, "content": text} for role, text in said.items()]
    return tokenizer.apply_chat_template(chat, return_dict=False)


def _ours(rows: list[dict], model: Path, scratch: Path) -> tuple[float, list[list[float]]]:
    data, out = scratch / "generated.jsonl", scratch / "scored.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    command = [sys.executable, "-m", "vramplan", "run", "score", data, "--model", model]
    command += ["--out", out, "--overwrite", "--devices", "cpu", "--no-probe", "--json"]
    start = time.perf_counter()
    subprocess.check_output(command)
    seconds = time.perf_counter() - start
    return seconds, [json.loads(line)["scores"] for line in out.read_bytes().splitlines()]


@torch.inference_mode()
def _plain(model, tokenizer, sequences: list[list[int]], size: int) -> tuple[float, list[float]]:
    order = sorted(range(len(sequences)), key=lambda place: len(sequences[place]))
    scores = torch.zeros(len(sequences))
    start = time.perf_counter()
    for first in range(0, len(order), size):
        places = order[first : first + size]
        batch = tokenizer.pad({"input_ids": [sequences[at] for at in places]}, return_tensors="pt")
        scores[places] = model(**batch, use_cache=False).logits[:, 0]
    return time.perf_counter() - start, scores.tolist()
