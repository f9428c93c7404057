"""Which commands get flags."""

import shlex
from pathlib import Path

import pytest

import vramplan
from vramplan.prober.ways import Way, way_of

IN_CODE = "from trl import DPOConfig, DPOTrainer"
OWN_FLAGS = f"import argparse\n{IN_CODE}\nDPOConfig(per_device_train_batch_size=1, max_steps=9)"
TRLS_FLAGS = "from trl import DPOConfig, ModelConfig, TrlParser"
OWN_LOOP = "import argparse, transformers\nflags = '--per_device_train_batch_size', '--max_steps'"


@pytest.mark.parametrize(
    ("command", "source", "way"),
    [
        ("trl dpo --config dpo.yaml", "", Way.FLAGS),
        ("python train.py", OWN_LOOP, Way.FLAGS),
        ("python train.py", TRLS_FLAGS, Way.WATCHED_FLAGS),
        ("python train.py", "import sys, torch", Way.WATCHED_FLAGS),
        ("python train.py", IN_CODE, Way.INSIDE),
        ("python train.py --epochs 2", OWN_FLAGS, Way.INSIDE),
        ("python train.py", "from mine import main", Way.INSIDE),
        ("python -m torch.distributed.run -m train", IN_CODE, Way.INSIDE),
        ("accelerate launch --config_file fsdp.yaml train.py", IN_CODE, Way.INSIDE),
        ("python -m installed.train", "", Way.INSIDE),
        ("make train", "", Way.INSIDE),
    ],
)
def test_only_a_program_that_may_take_flags_gets_them(tmp_path, monkeypatch, command, source, way):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(source)
    job = vramplan.Job("dpo", "Qwen/Qwen2.5-0.5B-Instruct")
    plan = vramplan.suggest(job, vramplan.Hardware("A100-80GB"))
    assert way_of(plan, shlex.split(command)) is way
    plan.from_script = True
    assert way_of(plan, shlex.split(command)) is Way.INSIDE
