import json
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import models, plain
from benchmarks.gpu.__main__ import CHECKOUT, run_step
from benchmarks.gpu.scale import Bench
from vramplan.devices import local_hardware
from vramplan.engine.sampling import CANDIDATES

pytestmark = pytest.mark.slow


def test_it_runs_small_on_the_cpu_and_its_measurements_can_be_learned(cli, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--out", tmp_path]
    command += ["--budget", "1h"]  # a busy machine must not fail this test
    finished = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    perf = {row["bench"].partition(",")[0]: row["perf"] for row in rows}
    assert perf["greedy text"] == perf["text after running out of memory"] == 1
    assert perf["float32 log-probs"] < 0.01
    assert {"peak of generate", "peak of precompute", "generate against transformers"} <= set(perf)
    assert cli("learn", tmp_path / "measurements.jsonl", "--json").json["added"] == 2


def test_the_timed_model_seldom_needs_its_vocabulary_sorted(tmp_path):
    bench = Bench(tmp_path, "cpu")
    list(models.measure(bench))
    model = plain.load(bench.model, "cpu", torch.float32)
    chances = model(torch.tensor([bench.prompts(1)[0].token_ids])).logits[0].softmax(-1)
    assert chances.topk(CANDIDATES).values.sum(-1).mean() > 0.98


def test_a_step_past_its_time_is_a_failed_row(tmp_path):
    (row,) = run_step("models", local_hardware("cpu"), tmp_path, seconds=0.05)
    assert (row.bench, row.fail) == ("models", 1)
