"""`probe` and `run` on real scripts that build their Trainer in code."""

import json
import shlex
import socket
import sys
from pathlib import Path

import pytest

import vramplan
from vramplan import Job, Plan
from vramplan.core import store

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).with_name("script.py"))
SAVED = Path("adapter/adapter_model.safetensors")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    SAVED.parent.mkdir()
    SAVED.write_text("a week of training")


def save_plan(model, kind="dpo", devices="cpu", **pinned):
    hardware = vramplan.local_hardware(devices, 4096)
    vramplan.suggest(Job(kind, model, "trl", **pinned), hardware).save("plan.yaml")


def probe(cli, *command, options=()):
    return cli("probe", "plan.yaml", "--budget", "10m", "--json", *options, "--", *command)


def trained(rank=0):
    return json.loads(Path(f"trained-{rank}.json").read_text())


def assert_unharmed():
    assert [each.name for each in SAVED.parent.iterdir()] == [SAVED.name]
    assert SAVED.read_text() == "a week of training"
    assert not list(Path().glob("trained-*"))


def test_a_plan_is_written_from_the_script_then_probed_and_run(cli, tiny_model):
    """The shell script passes no arguments on, and has more to do after the training."""
    python = shlex.join([sys.executable, SCRIPT, str(tiny_model), "dpo", "clears", "precomputes"])
    Path("train.sh").write_text(f"{python}\ntouch trained-and-published\n")
    result = probe(cli, "bash", "train.sh", options=["--memory", "3GiB"])
    assert result.status == 0, result.stderr
    assert_unharmed()
    plan, [trial] = Plan.load("plan.yaml"), result.json["trials"]
    expected = {"train_batch_size": 8, "lora_rank": 4, "precompute_ref_log_probs": True}
    assert plan.settings.items() >= expected.items()
    assert plan.settings["longest_length"] == len("Why?" + " So." * 9) + 1
    assert (plan.hardware.capacity_mib, plan.job.given) == (3072, {})
    assert trial["tokens_per_second"] == result.json["tokens_per_second"] > 0
    assert "would not pay" in result.json["stop_reason"] or "likely" in result.json["stop_reason"]
    [measurement] = store.load()
    assert (measurement.peak_mib, measurement.step_seconds > 0) == (trial["peak_mib"], True)

    launches = Path("launches").read_text()
    assert probe(cli, "bash", "train.sh").json["confirmed"]
    assert Path("launches").read_text() == launches

    result = cli("run", "plan.yaml", "--json", "--", "bash", "train.sh")
    assert (result.status, result.json["settings_arrived"]) == (0, True)
    assert "not confirmed" not in result.stderr
    assert trained() == {
        "micro_batch": plan.settings["actor_micro_batch"],
        "accumulation": plan.settings["gradient_accumulation_steps"],
        "checkpoints": plan.settings["gradient_checkpointing"],
        "epoch": 2 * 8 / 64,
    }
    assert trained()["micro_batch"] > 1


def test_two_processes_get_the_same_settings(cli, tiny_model):
    save_plan(tiny_model, devices="cpu:2", actor_micro_batch=4, gradient_checkpointing=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2"]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", str(port)]
    command = [*launcher, SCRIPT, tiny_model, "dpo"]
    result = probe(cli, *command)
    assert result.status == 0, result.stderr
    assert_unharmed()
    assert Plan.load("plan.yaml").settings["train_batch_size"] == 16
    assert Path("launches").read_text().count("dpo") == 2

    result = cli("run", "plan.yaml", "--json", "--", *command)
    assert (result.status, result.json["settings_arrived"]) == (0, True), result.stderr
    both = {"micro_batch": 4, "accumulation": 2, "checkpoints": False, "epoch": 2 * 16 / 64}
    assert trained(0) == trained(1) == both


@pytest.mark.parametrize(("planned", "kind"), [("grpo", "grpo"), ("sft", "plain")])
def test_other_trainers_are_timed_too(cli, tiny_model, planned, kind):
    save_plan(tiny_model, planned)
    result = probe(cli, sys.executable, SCRIPT, tiny_model, kind, options=["--attempts", 1])
    assert result.status == 0, result.stderr
    assert result.json["tokens_per_second"] > 0
    settings = result.json["settings"]
    assert settings["actor_micro_batch"] * settings["gradient_accumulation_steps"] == 8
    assert_unharmed()


def test_a_conflict_stops_a_run_before_it_trains(cli, tiny_model):
    save_plan(tiny_model, train_batch_size=32)
    result = cli("run", "plan.yaml", "--", sys.executable, SCRIPT, tiny_model, "dpo")
    assert result.status == 2
    assert "train_batch_size is 32 in the plan and 8" in result.stderr
    assert_unharmed()


def test_a_run_says_if_the_script_overrules_the_settings(cli, tiny_model):
    save_plan(tiny_model, "sft")
    command = [sys.executable, SCRIPT, tiny_model, "plain", "overrules"]
    result = cli("run", "plan.yaml", "--json", "--", *command)
    assert (result.status, result.json["settings_arrived"]) == (0, False)
    assert "DID NOT ARRIVE" in result.stderr
    assert "gradient_accumulation_steps is 3" in result.stderr
    assert store.load() == []


@pytest.mark.parametrize(
    ("python", "said"),
    [([sys.executable], "a loop of its own"), ([sys.executable, "-E"], "PYTHONPATH")],
)
def test_a_script_that_cannot_be_steered_is_stopped_before_it_trains(cli, tiny_model, python, said):
    save_plan(tiny_model)
    Path("loop.py").write_text(
        "import torch, transformers\n"
        "transformers.Trainer\n"
        "torch.ones(1, requires_grad=True).sum().backward()\n"
        "open('trained-by-hand', 'w')\n"
    )
    result = probe(cli, *python, "loop.py")
    assert (result.status, result.json["confirmed"]) == (1, False)
    assert said in result.stderr
    assert_unharmed()


def test_no_plan_is_written_for_a_command_without_a_trainer(cli):
    result = probe(cli, sys.executable, "-c", "raise KeyError('chosen')")
    assert (result.status, Path("plan.yaml").exists()) == (2, False)
    assert "KeyError: 'chosen'" in result.stderr
