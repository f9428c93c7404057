import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from vramplan.core import store
from vramplan.core.plan import Plan

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = [{"prompt": f"{n}?", "chosen": " yes", "rejected": " no"} for n in ("1", "2" * 99, "3")]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    Path("eval.jsonl").write_text(json.dumps(pairs[2]))
    Path("in.txt").write_text("Why?\n")
    return tmp_path


def test_a_plan_runs_on_two_capped_workers_and_is_recorded(cli, tiny_model):
    target = ("--devices", "cpu:2", "--memory", "2GiB", "--max-length", "32")
    inputs = ("--model", tiny_model, "--data", "pairs.jsonl", "--set", "eval_data=eval.jsonl")
    assert cli("suggest", "precompute", *inputs, *target, "--out", "plan.yaml").status == 0
    finished = cli("run", "plan.yaml", "--json")

    result = finished.json
    assert (finished.status, result["rows"], result["failed"]) == (1, 4, 1)
    assert "generated_tokens" not in result
    assert "vramplan train-dpo pairs.precomputed" in finished.stderr
    train = pq.read_table("pairs.precomputed/train.parquet").to_pylist()
    [evaluated] = pq.read_table("pairs.precomputed/eval.parquet").to_pylist()
    assert (train[1]["ref_chosen_logps"], "too long" in train[1]["error"]) == (None, True)
    assert evaluated["ref_chosen_logps"] == pytest.approx(train[2]["ref_chosen_logps"], abs=1e-3)
    assert evaluated["ref_chosen_logps"] != pytest.approx(train[0]["ref_chosen_logps"], abs=1e-3)

    plan, [measurement] = Plan.load("plan.yaml"), store.load()
    assert plan.last_run.peak_mib == measurement.peak_mib == result["peak_mib"] < 2048
    assert [max(levels) > 100 for levels in plan.timeline.device_mib] == [True, True]
    assert (measurement.source, measurement.settings["dtype"]) == ("run", "float32")


def test_a_command_gets_the_overrides_and_gives_its_exit_status(cli, tiny_model):
    cli("suggest", "dpo", "--model", tiny_model, "--devices", "cpu", "--out", "plan.yaml")
    trainer = (sys.executable, "-c", "import sys; print(*sys.argv); sys.exit(5)")
    finished = cli("run", "plan.yaml", "--json", "--", *trainer)
    assert (finished.status, finished.json["exit_status"]) == (5, 5)
    assert "--per_device_train_batch_size" in finished.stderr
    assert Plan.load("plan.yaml").last_run.exit_status == 5
    assert "bash train.sh" in cli("run", "plan.yaml").stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("generate absent.txt --out o.jsonl", 2, "no such file"),
        ("generate in.txt --out pairs.jsonl", 2, "--overwrite"),
        ("generate in.txt --out in.txt --overwrite", 2, "is an input"),
        ("generate in.txt --out . --overwrite", 2, "not a plain file"),
        ("generate in.txt --out o.parquet", 2, "JSON lines"),
        ("generate in.txt --out -", 2, "standard output"),
        ("generate in.txt --out in.txt/o.jsonl", 2, "Cannot write"),
        ("generate in.txt --out o.jsonl --system-file absent.txt", 2, "absent.txt"),
        ("generate in.txt --out o.jsonl --budget soon", 2, "not a time"),
        ("generate in.txt --out o.jsonl --n 0", 2, "at least 1"),
        ("generate pairs.jsonl --out o.jsonl --column text", 2, "no column"),
        ("generate in.txt --out o.jsonl --ray auto --devices 0", 2, "every GPU"),
        ("precompute pairs.jsonl --out ref --devices cpu --memory 64MiB", 1, "does not fit"),
        ("precompute in.txt --out ref", 2, "chosen"),
        ("precompute pairs.jsonl --out in.txt --overwrite", 2, "writes a folder"),
        ("precompute pairs.jsonl --out ref --eval absent.jsonl", 2, "absent.jsonl"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    cli, tiny_model, folder, arguments, status, message
):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    finished = cli("run", *arguments.split(), "--model", tiny_model)
    assert (finished.status, message in finished.stderr) == (status, True), finished.stderr
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
