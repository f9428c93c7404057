import shlex
import subprocess
import sys

import pytest

from vramplan import Plan
from vramplan.cli.main import COMMANDS

pytestmark = pytest.mark.slow

GRPO = shlex.split("suggest grpo --model Qwen/Qwen2.5-7B-Instruct --gpu A100-40GB --gpus 4")
LORA = [*GRPO, "--set", "lora_rank=64"]
PREDICTION_FIELDS = {
    *("label", "approved", "p_fit", "peak_mib", "peak_low_mib", "peak_high_mib"),
    *("limiting_stage", "stages", "basis", "kv_cache_mib", "settings"),
}


def test_the_text_shows_stages_alternatives_and_overrides(cli):
    shown, best = cli(*LORA), cli(*LORA, "--json").json["candidates"][0]
    assert shown.status == 0
    for stage in best["stages"]:
        assert f"  {stage} " in shown.stdout
    limiting = next(line for line in shown.stdout.splitlines() if "<- limits" in line)
    assert limiting.split()[0] == best["limiting_stage"]
    assert "option 3" in shown.stdout
    assert f"ppo_micro_batch_size_per_gpu={best['settings']['actor_micro_batch']} " in shown.stdout


def test_the_json_has_the_documented_fields(cli):
    result = cli(*LORA, "--for", "verl", "--json").json
    assert all(each.keys() >= PREDICTION_FIELDS for each in result["candidates"])
    assert "actor_rollout_ref.model.lora_rank=64" in result["overrides"]


def test_a_flag_our_key_and_the_frameworks_key_agree(cli):
    spellings = [["--lora-rank", "64"], ["--set", "actor_rollout_ref.model.lora_rank=64"]]
    for spelling in spellings:
        assert cli(*GRPO, *spelling, "--json").json == cli(*LORA, "--json").json


def test_nothing_fits_is_status_1_with_ways_out(cli):
    result = cli(*GRPO, "--gpus", "1", "--json")
    assert result.status == 1
    assert not result.json["candidates"][0]["approved"]
    assert "--gpus" in result.json["ways_out"][0]
    assert "short" in cli(*GRPO, "--gpus", "1").stdout


def test_cards_are_compared_at_their_fewest_gpus(cli):
    result = cli(*GRPO, "--gpu", "H200", "--gpus", "auto", "--json").json
    counts = {card["gpu"]: card["gpu_count"] for card in result["cards"]}
    assert counts["H200"] < counts["A100-40GB"]
    assert result["gpu"] == "H200"


@pytest.mark.parametrize(("margin", "mib"), [("1GiB", 1024), ("512", 512), ("10%", 4096), ("0", 0)])
def test_margins(cli, margin, mib):
    assert cli(*LORA, "--margin", margin, "--json").json["margin_mib"] == mib


def test_a_named_card_does_not_take_this_machines_cores(cli):
    assert "dataloader_num_workers" not in cli(*LORA, "--json").json["candidates"][0]["settings"]


def test_data_is_measured_and_recorded(cli, tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.txt").write_text("a" * 100 + "\n" + "b" * 300 + "\n")
    arguments = ["--model", tiny_model, "--data", "rows.txt", "--devices", "cpu", "--out", "p.yaml"]
    assert cli("suggest", "generate", *arguments).status == 0
    monkeypatch.chdir("/")
    plan = Plan.load(tmp_path / "p.yaml")
    assert plan.data == tmp_path / "rows.txt"
    assert plan.settings["longest_prompt_length"] - plan.settings["mean_prompt_length"] == 100


def test_a_plan_is_not_overwritten_unasked(cli, tmp_path):
    out = tmp_path / "plan.yaml"
    out.write_text("mine")
    assert cli(*LORA, "--out", out).status == 2
    assert out.read_text() == "mine"
    assert cli(*LORA, "--out", out, "--overwrite").status == 0
    assert Plan.load(out).job.given == {"lora_rank": 64}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "lora_rnak=8"], "Did you mean lora_rank"),
        (["--set", "lora_rank"], "KEY=VALUE"),
        (["--set", "lora_rank=8", "--lora-rank", "16"], "Keep one"),
        (["--gpu", "Z9000"], "Unknown card"),
        (["--gpus", "many"], "whole number"),
        (["--gpus", "0"], "GPU count"),
        (["--memory", "lots"], "not a size"),
        (["--model", "./nowhere"], "not a folder"),
        (["--data", "nowhere.jsonl"], "nowhere.jsonl"),
        (["--for", "vllm"], "does not plan grpo for vllm"),
        (["--devices", "cpu"], "Give one"),
        (["--set", "rollout_tp_size=3"], "must divide"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(cli, arguments, message):
    result = cli(*GRPO, *arguments, "--json")
    assert result.status == 2
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
    assert message in result.json["error"]


def test_a_training_job_needs_a_target(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = cli("suggest", "dpo", "--model", "Qwen/Qwen3-8B")
    assert result.status == 2
    assert "--gpu" in result.stderr


def test_settings_lists_what_set_takes(cli):
    listed = cli("settings", "dpo", "--for", "nemo-rl", "--json").json["settings"]
    assert listed["actor_micro_batch"]["keys"] == ["policy.train_micro_batch_size"]
    assert "policy.train_micro_batch_size" in cli("settings", "dpo", "--for", "nemo-rl").stdout


@pytest.mark.parametrize(
    "command", [[], *([name] for name in COMMANDS), ["run", "generate"], ["run", "precompute"]]
)
def test_every_help_has_an_example(cli, command):
    result = cli(*command, "--help")
    assert result.status == 0
    assert f"vramplan {' '.join(command)}" in result.stdout.partition("Example")[2]


def test_planning_imports_nothing_heavy():
    script = f"""
import sys, vramplan
from vramplan.cli.main import main
main({LORA!r}, standalone_mode=False)
print({{"pandas", "sklearn", "scipy", "optuna", "pyarrow"}} & sys.modules.keys())
[getattr(vramplan, name) for name in vramplan.__all__]
print({{"torch", "transformers"}} & sys.modules.keys())
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.stdout.splitlines()[-2:] == ["set()", "set()"], finished.stderr


def test_offload_that_the_host_cannot_hold_is_not_recommended(cli):
    job = ["suggest", "sft", "--model", "Qwen/Qwen2.5-7B-Instruct", "--gpu", "4090", "--gpus", "2"]
    assert cli(*job, "--host-memory", "512GB").status == 0
    result = cli(*job, "--host-memory", "64GB")
    assert result.status == 1
    assert "at best, host RAM is" in result.stdout
    assert "of host RAM would fit" in result.stdout
