"""`check` takes the run's length from the file's epochs and the data's rows."""

import json
import re
from pathlib import Path

import pytest

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
VERL = (
    f"python -m verl.trainer.main_ppo actor_rollout_ref.model.path={MODEL} "
    "algorithm.adv_estimator=grpo data.train_batch_size=256 "
)
VERL_SFT = f"torchrun --nproc_per_node=8 -m verl.trainer.sft_trainer model.path={MODEL} "
TRL = f"trl sft --model_name_or_path {MODEL} --per_device_train_batch_size 4 "
FACTORY = (
    f"llamafactory-cli train --stage sft --do_train --model_name_or_path {MODEL} --template qwen "
    "--dataset d --output_dir o --per_device_train_batch_size 4 "
)
NEMO = "python examples/run_sft.py --config sft.yaml "
NEMO_YAML = f"""
sft: {{max_num_epochs: 2, max_num_steps: 1000000}}
policy: {{model_name: {MODEL}, train_global_batch_size: 32, train_micro_batch_size: 1}}
data: {{train: {{split_validation_size: 0.05}}}}
"""


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sft.yaml").write_text(NEMO_YAML)

    def run(command, *options):
        Path("train.sh").write_text(command)
        done = cli("check", "train.sh", "--gpu", "H200", *options)
        assert done.status in (0, 1), done.stderr
        return done

    return run


def steps_of(result):
    return (
        round(result["run_seconds"] / result["step_seconds"]) if "run_seconds" in result else None
    )


@pytest.mark.parametrize(
    ("command", "steps"),
    [
        (VERL, 30 * 3),
        (VERL + "trainer.total_epochs=15", 15 * 3),
        (VERL + "trainer.total_epochs=15 trainer.total_training_steps=40", 40),
        (VERL + "trainer.total_epochs=15 trainer.total_training_steps=400", 15 * 3),
        (VERL + "trainer.total_epochs=15 data.train_max_samples=600", 15 * 2),
        (VERL + "trainer.total_epochs=$(cat epochs)", None),
        (VERL + "+algorithm.filter_groups.enable=True", None),
        (VERL_SFT, 4 * 3),
        (TRL, 3 * 32),
        (TRL + "--num_train_epochs 0.5 --gradient_accumulation_steps 3", 6),
        (TRL + "--num_train_epochs 1 --max_steps 500", 500),
        (TRL + "--num_train_epochs $(cat epochs)", None),
        (TRL + "--num_train_epochs many", None),
        (TRL + "--packing", None),
        (FACTORY + "--num_train_epochs 2.0 --max_samples 640 --val_size 0.1", 2 * 18),
        (FACTORY + "--num_train_epochs 1 --max_samples 5000 --val_size 40", 30),
        (FACTORY + "--max_samples 100 --dataset one,other", None),
        (NEMO, 2 * 29),
        (NEMO + "sft.max_num_steps=20", 20),
        (NEMO + "sft.max_num_epochs=$(cat epochs)", None),
    ],
)
def test_the_steps_of_a_thousand_rows_on_eight_gpus(check, command, steps):
    result = check(command, "--gpus", 8, "--set", "input_rows=1000", "--json").json
    assert steps_of(result) == steps


def test_the_text_says_where_the_steps_come_from_and_what_is_lacking(check, cli):
    command, rows = VERL + "trainer.total_epochs=15", ("--set", "input_rows=7473")
    assert "The run of 435 steps (15 epochs of 7,473 rows):" in check(command, *rows).stdout
    assert "--data FILE or --set input_rows=N gives the whole run's" in check(command).stdout
    suggested = cli("suggest", "grpo", "--model", MODEL, "--gpu", "H200", *rows).stdout
    assert re.search(
        r"Every 7 steps \(1 epoch of 7,473 rows\).*\n.*total_training_steps", suggested
    )


def test_too_few_rows_and_a_mere_cap_are_pointed_out(check):
    assert "50 rows fill no batch" in check(VERL, "--set", "input_rows=50").stdout
    assert "40 steps (at most;" in check(VERL + "trainer.total_training_steps=40").stdout


def test_a_plan_and_its_report_keep_the_epochs(check, cli):
    check(NEMO + "sft.max_num_steps=150", "--set", "input_rows=1000", "--out", "plan.yaml")
    assert steps_of(cli("check", "plan.yaml", "--json").json) == 58
    cli("report", "plan.yaml", "--out", "page.html")
    assert "The run of 58 steps (2 epochs of 950 rows)" in Path("page.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("sft", {"num_train_epochs": 1.5, "gradient_accumulation_steps": 2}),
        ("grpo", {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "num_iterations": 2}),
        ("grpo", {"num_train_epochs": 1, "steps_per_generation": 3}),
    ],
)
def test_trl_makes_as_many_steps(check, tiny_model, kind, fields):
    import trl
    from datasets import Dataset

    rows = [{"prompt": f"Row {number}", "completion": " ends."} for number in range(11)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    fields |= {"per_device_train_batch_size": 2}
    fields |= {"num_generations": 2, "max_completion_length": 2} if kind == "grpo" else {}
    flags = " ".join(f"--{name} {value}" for name, value in fields.items())
    command = f"trl {kind} --model_name_or_path {tiny_model} {flags}"
    result = check(command, "--gpus", 1, "--data", "rows.jsonl", "--json").json

    config, trainer = (getattr(trl, kind.upper() + part) for part in ("Config", "Trainer"))
    args = config("out", use_cpu=True, bf16=False, save_strategy="no", report_to=[], **fields)
    rewards = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)}
    given = {"train_dataset": Dataset.from_list(rows)} | (rewards if kind == "grpo" else {})
    assert trainer(str(tiny_model), args=args, **given).train().global_step == steps_of(result)
