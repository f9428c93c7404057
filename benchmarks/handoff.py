"""How closely stored reference log-probs agree with TRL's own, in fp32 and in bf16.

Errors are in nats on an answer's summed log-prob. The loss is DPO's (beta 0.1) before any update,
on all the pairs, where exact agreement gives ln 2. TRL against itself at another batch size is the
peer: it shows how much of the error is the precision's own. So does each side's distance from fp32.
"""

import json
import math
import subprocess
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.harness import MissingInputError, Options, Result

PAIRS = 32
QUICK_PAIRS = 2
BATCH_PAIRS = 4
BETA = 0.1
FP32_TOLERANCE_NATS = 0.01
COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


def measure(options: Options) -> Iterator[Result]:
    if options.workloads is None:
        raise MissingInputError("--workloads")
    with (options.workloads / "pairs.jsonl").open(encoding="utf-8") as file:
        lines = list(islice(file, QUICK_PAIRS if options.quick else PAIRS))
    pairs = options.scratch / "handoff-pairs.jsonl"
    pairs.write_text("".join(lines), encoding="utf-8")
    rows = [json.loads(line) for line in lines]

    for dtype, name in (("float32", "fp32"), ("bfloat16", "bf16")):
        folder = _precompute(options, pairs, dtype)
        stored, loss = _handed_off(options, folder, dtype)
        theirs = _trl_logps(options, rows, dtype, BATCH_PAIRS)
        target = FP32_TOLERANCE_NATS if dtype == "float32" else None
        yield _error(f"handoff-{name}-logp", _largest_difference(stored, theirs), target)
        yield _error(f"handoff-{name}-first-loss", abs(loss - math.log(2)))
        mean_error = float((stored - theirs).abs().mean())
        print(
            f"{name}: {len(rows)} pairs, mean log-prob {float(theirs.mean()):.1f}, "
            f"mean error {mean_error:.2g}, first loss {loss:.5f}",
            file=sys.stderr,
        )
        if dtype == "float32":
            exact = theirs
        else:
            for who, logps in (("", stored), ("-trl", theirs)):
                yield _error(
                    f"handoff-bf16-mean-from-fp32{who}", float((logps - exact).abs().mean())
                )
            alone = _trl_logps(options, rows, dtype, 1)
            yield _error("handoff-bf16-logp-trl-itself", _largest_difference(alone, theirs))
            yield _error("handoff-bf16-first-loss-trl-itself", _loss_error(theirs, alone))


def _error(bench: str, nats: float, target: float | None = None) -> Result:
    return Result(bench, (nats,), "nats", target, higher_is_better=False)


def _largest_difference(one: Any, other: Any) -> float:
    return float((one - other).abs().max())


def _loss_error(policy: Any, reference: Any) -> float:
    from torch.nn.functional import logsigmoid

    chosen, rejected = policy - reference
    return abs(float(-logsigmoid(BETA * (chosen - rejected)).mean()) - math.log(2))


def _precompute(options: Options, pairs: Path, dtype: str) -> Path:
    folder = options.scratch / f"handoff-{dtype}"
    command = [sys.executable, "-m", "vramplan", "run", "precompute", str(pairs), "--no-probe"]
    settings = ["--model", options.model, "--dtype", dtype, "--out", str(folder)]
    subprocess.run([*command, *settings], check=True, stdout=sys.stderr)
    return folder


def _config(options: Options, dtype: str, **settings: Any) -> Any:
    import torch
    from trl import DPOConfig

    return DPOConfig(
        output_dir=str(options.scratch / "handoff-trainer"),
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        beta=BETA,
        per_device_eval_batch_size=BATCH_PAIRS,
        report_to="none",
        disable_tqdm=True,
        **settings,
    )


def _logps(trainer: Any) -> Any:
    """[2, pairs]"""
    import torch

    return torch.tensor([list(trainer.train_dataset[name]) for name in COLUMNS])


def _handed_off(options: Options, folder: Path, dtype: str) -> tuple[Any, float]:
    from datasets import Dataset
    from transformers import PrinterCallback

    from vramplan.handoff import DPOTrainer
    from vramplan.inputs import open_table

    rows = Dataset.from_list([row.fields for row in open_table(folder)])
    args = _config(options, dtype)
    trainer = DPOTrainer(options.model, args=args, eval_dataset=rows, precomputed=folder)
    trainer.remove_callback(PrinterCallback)
    return _logps(trainer), trainer.evaluate()["eval_loss"]


def _trl_logps(options: Options, rows: list[dict], dtype: str, batch_pairs: int) -> Any:
    from datasets import Dataset
    from trl import DPOTrainer

    # TRL caches its values by the dataset, so each batch size gets a dataset of its own.
    dataset = Dataset.from_list([row | {"batch": batch_pairs} for row in rows])
    args = _config(
        options, dtype, precompute_ref_log_probs=True, precompute_ref_batch_size=batch_pairs
    )
    return _logps(DPOTrainer(options.model, args=args, train_dataset=dataset))
