import json
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.harness import Result
from benchmarks.table import overall_score, row_of

pytestmark = pytest.mark.slow


def test_scores_are_ratios_to_the_target_in_a_geometric_mean():
    rows = [
        row_of(Result("faster", (6.0, 10.0), "x", target=4)),
        row_of(Result("error", (16.0,), "MiB", target=2, higher_is_better=False)),
        row_of(Result("peer", (1000.0,), "tokens/s")),
    ]
    assert [row.score for row in rows] == [2, 0.125, None]
    assert rows[0].sem_percent == pytest.approx(25)
    assert overall_score(rows) == pytest.approx(0.5)


def test_a_failed_benchmark_is_a_row_and_the_others_run(monkeypatch, tmp_path):
    def breaks(options):
        yield Result("before the fault", (1.0,), "x", target=1)
        raise RuntimeError("broken")

    monkeypatch.setitem(sys.modules, "benchmarks.speed", SimpleNamespace(measure=breaks))
    out = tmp_path / "results.json"
    result = CliRunner().invoke(main, ["speed", "startup", "--quick", "--out", str(out)])
    header = [cell.strip() for cell in result.stdout.splitlines()[0].split("|")]
    assert header == [
        "bench",
        "fail",
        "n",
        "perf",
        "sem%",
        "std%",
        "peak_memory",
        "score",
        "weight",
    ]
    assert [row["fail"] for row in json.loads(out.read_text())["rows"]] == [0, 1, 0, 0]
    assert result.exit_code == 1
