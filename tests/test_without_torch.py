"""Planning on a login node, where neither torch nor transformers is installed."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import importlib.metadata
import sys

ABSENT = ("torch", "transformers", "accelerate", "trl", "peft", "optuna")
sys.modules.update(dict.fromkeys(ABSENT))
find = importlib.metadata.distribution
importlib.metadata.distribution = lambda name: find("absent" if name in ABSENT else name)

from vramplan.cli.main import main

for command in sys.argv[1:]:
    print(main(command.split(), standalone_mode=False) or 0, file=sys.stderr)
"""
TARGET = "--model Qwen/Qwen2.5-1.5B-Instruct --gpu H100 --gpus 2"


def stderr_of(*commands):
    command, root = [sys.executable, "-c", SCRIPT, *commands], Path(__file__).parents[1]
    return subprocess.run(command, capture_output=True, text=True, cwd=root).stderr


@pytest.mark.slow
def test_suggest_check_and_explain_work():
    kinds = ("grpo", "dpo", "sft --for llama-factory", "rm --for nemo-rl", "serve", "generate")
    commands = [f"suggest {kind} {TARGET}" for kind in kinds]
    commands += ["check examples/train_grpo.sh --gpu H200", "explain tests/samples/logs/L01.log"]
    assert stderr_of(*commands).split() == ["0"] * len(commands)


@pytest.mark.slow
def test_what_needs_more_names_it():
    said = stderr_of(f"suggest dpo {TARGET} --data examples/pairs.jsonl", "probe absent.yaml")
    assert "needs transformers" in said
    assert "This needs optuna" in said
