"""The real `trl dpo`, under a cap that the plan's first candidate really exceeds."""

import json
import sys
from pathlib import Path

import pytest
import torch

import vramplan
from vramplan.core import store

pytestmark = pytest.mark.slow

PAIRS = 16


def test_the_probe_steps_down_from_a_real_memory_failure(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pairs").mkdir()
    pair = json.dumps({"prompt": "Why?", "chosen": " Because.", "rejected": " No."})
    Path("pairs/train.jsonl").write_text(f"{pair}\n" * 4 * PAIRS)
    Path("dpo.yaml").write_text("dataset_name: pairs\noutput_dir: trained\nbf16: false\n")
    job = vramplan.Job("dpo", tiny_model, train_batch_size=PAIRS, max_length=1024, bf16=False)
    job = job.replace(gradient_checkpointing=False, precompute_ref_log_probs=False)
    plan = vramplan.suggest(job, vramplan.local_hardware("cpu", 4096))
    assert plan.settings["actor_micro_batch"] == PAIRS

    # Planned with room to spare, and probed with only what a quarter of the batch needs.
    quarter = vramplan.Predictor.load().predict(job.replace(actor_micro_batch=4), plan.hardware)
    # Both of the command's processes load Triton, and a CUDA build's libraries.
    libraries_mib = 2 * (100 + 400 * bool(torch.version.cuda))
    plan.hardware = plan.hardware.replace(memory_mib=round(quarter.peak_high_mib + libraries_mib))
    plan.save("plan.yaml")
    trl = Path(sys.executable).with_name("trl")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    command = ["--", trl, "dpo", "--config", "dpo.yaml"]
    result = cli("probe", "plan.yaml", "--attempts", 2, "--budget", "10m", "--json", *command)

    assert len(result.json["trials"]) == 2, result.stderr
    failed, confirmed = result.json["trials"]
    assert (failed["outcome"], confirmed["outcome"]) == ("memory_failure", "within_margin")
    assert failed["peak_mib"] > plan.hardware.capacity_mib > confirmed["peak_mib"]
    settings = vramplan.Plan.load("plan.yaml").settings
    assert settings["actor_micro_batch"] * settings["gradient_accumulation_steps"] == PAIRS
    assert len(store.load()) == 2
    assert not Path("trained").exists()
