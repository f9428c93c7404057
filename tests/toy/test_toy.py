"""With its one line in the registry, every command serves the toy."""

import os
from pathlib import Path

import pytest

from vramplan import Hardware, Job, Measurement, Predictor
from vramplan.core.framework import MODULES

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setitem(MODULES, "toy", "tests.toy")
    monkeypatch.chdir(tmp_path)


def test_it_is_planned_checked_and_reported(cli):
    job = ["sft", "--for", "toy", "--model", MODEL, "--gpu", "A100-80GB"]
    printed = cli("suggest", *job, "--out", "plan.yaml").stdout
    Path("train.sh").write_text(printed.partition("For toy:")[2].partition("Wrote")[0])

    checked = cli("check", "train.sh", "--gpu", "L4", "--json").json

    assert (checked["framework"], checked["fix"]) == ("toy", {"actor_micro_batch": 4})
    assert "+    micro=4" in checked["diff"]
    assert cli("settings", "sft", "--for", "toy", "--json").json["settings"]["max_length"][
        "keys"
    ] == ["length"]
    assert cli("report", "plan.yaml", "--out", "report.html").status == 0
    assert "does not carry lora_rank=8" in cli("suggest", *job, "--lora-rank", "8").stdout


def test_it_is_probed_run_and_explained(cli, tiny_model, monkeypatch):
    program = Path("toy")
    program.write_text('#!/usr/bin/env python3\nimport sys\nprint("step 2", *sys.argv[1:])\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    cli(
        "suggest",
        "sft",
        "--for",
        "toy",
        "--model",
        tiny_model,
        "--devices",
        "cpu",
        "--out",
        "p.yaml",
    )
    command = ["--", "toy", "sft", f"model={tiny_model}", "batch=4"]
    Path("log").write_text("/toy/loop.py\nRuntimeError: CUDA error: out of memory\n")

    assert cli("probe", "p.yaml", "--json", *command).json["confirmed"]
    assert cli("run", "p.yaml", *command).stdout.endswith("batch=4 micro=4\n")
    assert cli("explain", "log", "--json").json["changes"][0]["key"] == "micro"


def test_it_gets_a_fit_of_its_own(tmp_path):
    gpu, plain = Hardware("A100-80GB"), Predictor.load()
    jobs = [Job("sft", MODEL, "toy", micro=size) for size in (1, 2, 4, 8, 16)]

    def real_mib(job):
        terms = plain.predict(job, gpu).terms["update"]
        return terms["weights"] + 1.3 * terms["activations"]

    runs = [Measurement.of(job, gpu, "within_margin", peak_mib=real_mib(job)) for job in jobs[:4]]
    Predictor.fit(runs).save(tmp_path / "fit.json")
    fitted = Predictor.load(tmp_path / "fit.json").predict(jobs[4], gpu)

    assert fitted.peak_mib == pytest.approx(real_mib(jobs[4]), rel=0.03)
    # One model cannot size the error, so the formula's own stays.
    assert fitted.peak_high_mib > 1.1 * fitted.peak_mib
