"""No command destroys its own input, even with --overwrite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
FILES = {
    "t.sh": "trl dpo --config dpo.yaml",
    "dpo.yaml": f"model_name_or_path: {QWEN}",
    "p.jsonl": '{"prompt": "a", "completions": ["b", "c"], "scores": [1, 2]}',
    "context.txt": "Be brief.",
    "data/pairs.jsonl": '{"prompt": "a", "chosen": "b", "rejected": "c"}',
    "data/eval.parquet": "the user's own",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("soft.sh").symlink_to("t.sh")
    os.link("p.jsonl", "hard.jsonl")


@pytest.mark.parametrize(
    "command",
    [
        "check t.sh --gpu H100 --out t.sh",
        "check t.sh --gpu H100 --out soft.sh",
        "check t.sh --gpu H100 --out dpo.yaml",
        f"suggest generate --model {QWEN} --data p.jsonl --out hard.jsonl",
        f"suggest generate --model {QWEN} --system-file context.txt --out context.txt",
        f"run generate p.jsonl --model {QWEN} --system-file context.txt --out context.txt",
        f"run score p.jsonl --model {QWEN} --judge context.txt --out ./p.jsonl",
        f"run precompute data/pairs.jsonl --model {QWEN} --out data",
        "pairs p.jsonl --out hard.jsonl",
        "predict p.jsonl --out p.jsonl",
    ],
)
def test_an_input_is_never_replaced(cli, command):
    finished = cli(*command.split(), "--overwrite")
    assert (finished.status, "never replaced" in finished.stderr) == (2, True)
    assert {name: Path(name).read_text() for name in FILES} == FILES


def test_a_killed_writers_temporary_file_is_cleared(cli):
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    killed, living = (Path(f".out.jsonl.{pid}.tmp") for pid in (gone.pid, os.getppid()))
    for path in (killed, living):
        path.touch()
    assert cli("pairs", "p.jsonl", "--out", "out.jsonl").status == 0
    assert (killed.exists(), living.exists()) == (False, True)
