import json
import subprocess
import sys

import pytest

from benchmarks.gpu.__main__ import CHECKOUT, run_step
from vramplan.devices import local_hardware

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


def test_a_step_past_its_time_is_a_failed_row(tmp_path):
    (row,) = run_step("models", local_hardware("cpu"), tmp_path, seconds=0.05)
    assert (row.bench, row.fail) == ("models", 1)
