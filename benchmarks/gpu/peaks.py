"""Predicted against measured peaks, from the `vramplan run` command as a user calls it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.gpu.scale import Bench
from benchmarks.harness import Result

TARGET_ERROR_PERCENT = 10


def measure(bench: Bench) -> Iterator[Result]:
    scale = bench.scale
    prompts = _write(
        bench.scratch / "prompts.jsonl",
        ({"prompt": _text(row.token_ids)} for row in bench.prompts(scale.rows)),
    )
    sampling = ["--n", str(scale.samples), "--max-new-tokens", str(scale.new_tokens)]
    for sequences in scale.sequences:
        yield _run(bench, "generate", f"max_num_seqs={sequences}", [prompts, *sampling])
    pairs = _write(
        bench.scratch / "pairs.jsonl",
        (
            {
                "prompt": _text(row.prompt_ids),
                "chosen": _text(row.chosen_ids),
                "rejected": _text(row.rejected_ids),
            }
            for row in bench.pairs(scale.rows)
        ),
    )
    for tokens in scale.token_budgets:
        yield _run(bench, "precompute", f"max_num_batched_tokens={tokens}", [pairs])


def _run(bench: Bench, kind: str, setting: str, arguments: list[str]) -> Result:
    """Each run has a home of its own: no prediction has seen an earlier measurement."""
    home = bench.scratch / "homes" / f"{kind}-{setting}"
    command = [sys.executable, "-m", "vramplan", "run", kind, *arguments, "--no-probe", "--json"]
    command += ["--model", str(bench.model), "--set", setting, "--out", str(home / "out.jsonl")]
    command += ["--devices", bench.device]
    environment = os.environ | {"VRAMPLAN_HOME": str(home)}
    home.mkdir(parents=True)
    run = json.loads(subprocess.check_output(command, env=environment))
    return Result(
        f"peak of {kind}, {setting}",
        (100 * abs(run["predicted_peak_mib"] / run["peak_mib"] - 1),),
        "% error",
        target=TARGET_ERROR_PERCENT,
        higher_is_better=False,
        peak_memory_mib=run["peak_mib"],
    )


def _text(token_ids: list[int]) -> str:
    return "".join(f" t{token}" for token in token_ids)


def _write(path: Path, rows: Iterable[dict[str, str]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
