"""No command destroys its own input, even with --overwrite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import vramplan

QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
FILES = {
    "t.sh": "trl dpo --config dpo.yaml",
    "outer.sh": "source common.sh\ntrl dpo --config dpo.yaml",
    "common.sh": "X=1",
    "verl.sh": f"python -m verl.trainer.main_ppo actor_rollout_ref.model.path={QWEN} "
    "data.train_files=p.jsonl",
    "dpo.yaml": f"model_name_or_path: {QWEN}",
    "p.jsonl": '{"prompt": "a", "completions": ["b", "c"], "scores": [1, 2]}',
    "context.txt": "Be brief.",
    "data/pairs.jsonl": '{"prompt": "a", "chosen": "b", "rejected": "c"}',
    "data/eval.parquet": "the user's own",
    "splits/train.jsonl": '{"prompt": "a"}',
    "splits/test_prefs.jsonl": '{"prompt": "b"}',
    "subsets/a/train.jsonl": '{"prompt": "a"}',
    "subsets/b/train.jsonl": '{"prompt": "b"}',
    "model/model.safetensors": "weights",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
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
        "check outer.sh --gpu H100 --out common.sh",
        "check verl.sh --gpu H100 --out p.jsonl",
        "check t.sh --gpu H100 --out absent/../t.sh",
        f"run precompute data/pairs.jsonl --model {QWEN} --out absent/../data",
        f"suggest precompute --model {QWEN} --gpu H100 --eval p.jsonl --out p.jsonl",
        "predict p.jsonl --out p.jsonl",
        f"run generate subsets --subset a --model {QWEN} --out subsets/b/train.jsonl",
        "run generate p.jsonl --model model --out model/model.safetensors",
        f"run generate p.jsonl --model {QWEN} --adapter model --out model/model.safetensors",
        "suggest sft --model model --gpu H100 --out model/model.safetensors",
        f"suggest generate --model {QWEN} --data splits --out splits/test_prefs.jsonl",
        f"run generate splits --split test_prefs --model {QWEN} --out splits/train.jsonl",
    ],
)
def test_an_input_is_never_replaced(cli, command):
    finished = cli(*command.split(), "--overwrite")
    assert (finished.status, "never replaced" in finished.stderr) == (2, True)
    assert {name: Path(name).read_text() for name in FILES} == FILES


@pytest.mark.parametrize(("data", "out"), [("p.jsonl", "p.jsonl"), ("data", "data/pairs.jsonl")])
def test_nor_is_a_plans_data(cli, data, out):
    plan = vramplan.suggest(vramplan.Job("generate", QWEN), vramplan.Hardware("H100"))
    plan.data = Path(data)
    plan.save("plan.yaml")
    assert cli("report", "plan.yaml", "--out", out, "--overwrite").status == 2
    assert Path(out).read_text() == FILES[out]


def test_nor_is_a_file_on_standard_input():
    command = [sys.executable, "-m", "vramplan", "pairs", "-", "--out", "p.jsonl", "--overwrite"]
    with Path("p.jsonl").open() as rows:
        assert subprocess.run(command, stdin=rows).returncode == 2
    assert Path("p.jsonl").read_text() == FILES["p.jsonl"]


def test_a_killed_writers_temporary_file_is_cleared(cli):
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    killed, living = (Path(f".out.jsonl.{pid}.tmp") for pid in (gone.pid, os.getppid()))
    for path in (killed, living):
        path.touch()
    assert cli("pairs", "p.jsonl", "--out", "out.jsonl").status == 0
    assert (killed.exists(), living.exists()) == (False, True)
