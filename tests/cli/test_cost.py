import csv
import re
import shlex
from pathlib import Path

import pytest

from vramplan import Plan

SFT = shlex.split("suggest sft --model Qwen/Qwen3-1.7B --train-batch-size 64")
ON_H200 = [*SFT, "--gpu", "H200", "--gpus", "4"]
STEPS = ["--set", "total_training_steps=300"]
SAMPLES = Path(__file__).parents[1] / "samples"


def test_the_run_is_its_steps_and_the_cost_its_gpu_hours(cli):
    result = cli(*ON_H200, *STEPS, "--price", "2.5", "--json").json
    best = result["candidates"][0]
    assert result["run_seconds"] == best["run_seconds"] == pytest.approx(300 * best["step_seconds"])
    assert result["run_seconds_low"] < result["run_seconds"] < result["run_seconds_high"]
    assert result["gpu_hours"] == pytest.approx(4 * result["run_seconds"] / 3600)
    assert result["cost"] == pytest.approx(2.5 * result["gpu_hours"])
    assert "cost" not in cli(*ON_H200, *STEPS, "--json").json
    shown = re.search(r"cost ([\d.]+),", cli(*ON_H200, *STEPS, "--price", "2.5").stdout)[1]
    assert float(shown) == pytest.approx(result["cost"], rel=0.01)


@pytest.mark.parametrize("steps", [[], ["--set", "total_training_steps=1000000"]])
def test_a_run_of_unknown_length_is_priced_by_the_step(cli, steps):
    result = cli(*ON_H200, *steps, "--price", "3600", "--json").json
    assert result.keys().isdisjoint({"run_seconds", "gpu_hours", "cost"})
    assert result["step_cost"] == pytest.approx(4 * result["candidates"][0]["step_seconds"])
    shown = cli(*ON_H200, *steps).stdout
    assert "Every 1,000 steps" in shown
    assert "--set total_training_steps=N" in shown


def test_a_built_in_jobs_rows_are_counted_in_its_input(cli, tiny_model, tmp_path):
    (questions := tmp_path / "questions.txt").write_text("Why is that so?\n" * 40)
    job = ["--model", tiny_model, "--n", "3", "--max-new-tokens", "10", "--data", questions]
    result = cli("suggest", "generate", *job, "--gpu", "L4", "--json").json
    generated = result["run_seconds"] * result["candidates"][0]["tokens_per_second"]
    assert generated == pytest.approx(40 * 3 * 10, rel=2e-3)


@pytest.mark.parametrize(("prices", "cheaper"), [(("1", "9"), "H100-80GB"), (("9", "1"), "H200")])
def test_each_card_has_its_own_count_and_price_and_the_cheaper_run_wins(cli, prices, cheaper):
    offers = "--gpu H100-80GB --gpus 8 --price {} --gpu H200 --gpus 4 --price {}".format(*prices)
    result = cli(*SFT, *STEPS, *offers.split(), "--json").json
    found = [
        (c["gpu"], c["gpu_count"], f"{c['cost'] / c['gpu_hours']:.3g}") for c in result["cards"]
    ]
    assert found == [("H100-80GB", 8, prices[0]), ("H200", 4, prices[1])]
    assert result["gpu"] == cheaper
    assert cli(*SFT, *STEPS, *offers.split()).stdout.split("\n")[0].split()[-5:] == [
        *("300", "steps", "GPU", "hours", "cost")
    ]


def test_one_card_may_be_weighed_at_two_sizes_and_prices_follow_auto(cli):
    sizes = "--gpu H200 --gpus 2 --price 4 --gpu H200 --gpus 8 --price 3"
    auto = "--gpu H200 --gpu L40S --gpus auto --price 4 --price 3"
    for offers in (sizes, auto):
        cards = cli(*SFT, *STEPS, *offers.split(), "--json").json["cards"]
        assert [round(each["cost"] / each["gpu_hours"]) for each in cards] == [4, 3]


@pytest.mark.parametrize("typed", ["2.50", "$2.50", "2,50", " 2.5 €", "$2.50/h"])
def test_a_price_may_be_typed_as_it_is_listed(cli, typed):
    result = cli(*ON_H200, *STEPS, "--price", typed, "--json").json
    assert result["cost"] == pytest.approx(2.5 * result["gpu_hours"])


@pytest.mark.parametrize("typed", ["-1", "nan", "inf", "", "cheap", "1,000", "1e999", "2/day"])
def test_what_is_no_price_is_refused(cli, typed):
    result = cli(*ON_H200, f"--price={typed}", "--json")
    assert result.status == 2
    assert "is not a price" in result.json["error"]


def test_prices_that_do_not_pair_with_the_cards_are_refused(cli):
    result = cli(*ON_H200, "--price", "1", "--price", "2")
    assert result.status == 2
    assert "--price once, or once for each --gpu" in result.stderr


def test_check_counts_the_files_own_steps(cli, tmp_path):
    config = tmp_path / "sft.yaml"
    config.write_text("model_name_or_path: Qwen/Qwen3-1.7B\npacking: true\nmax_steps: 40\n")
    result = cli("check", config, "--gpu", "H200", "--gpus", "2", "--price", "3", "--json").json
    assert result["run_seconds"] == pytest.approx(40 * result["step_seconds"])
    assert result["cost"] == pytest.approx(3 * 2 * result["run_seconds"] / 3600)


def test_a_plan_keeps_its_price_for_check_on_its_own_card_and_for_the_report(cli, tmp_path):
    plan, page = tmp_path / "plan.yaml", tmp_path / "report.html"
    cost = cli(*ON_H200, *STEPS, "--price", "2.5", "--out", plan, "--json").json["cost"]
    assert Plan.load(plan).price == 2.5
    assert cli("check", plan, "--json").json["cost"] == cost
    assert "cost" not in cli("check", plan, "--gpu", "B200", "--json").json
    for more, expected in (([], cost), (["--price", "5"], 2 * cost)):
        cli("report", plan, "--out", page, "--overwrite", *more)
        shown = re.search(r"<dt>Cost</dt><dd>(.*?)<", page.read_text())[1]
        assert float(shown) == pytest.approx(expected, rel=0.01)
    plan.write_text(plan.read_text().replace("price: 2.5", "price: -2.5"))
    assert cli("check", plan).status == 2


def test_the_report_of_a_plan_from_before_times_has_none(cli, tmp_path):
    page = tmp_path / "report.html"
    assert cli("report", SAMPLES / "plan-v2.yaml", "--out", page, "--price", "2").status == 0
    assert "Time and cost" not in page.read_text()


def test_predict_adds_the_times_to_a_table(cli, tmp_path):
    (table := tmp_path / "jobs.csv").write_text("train_batch_size\n64\n640\n")
    shared = ["--gpu", "H200", "--set", "model=Qwen/Qwen3-1.7B", "--set", "algorithm=sft"]
    cli("predict", table, *shared, "--out", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    small, large = (float(row["predicted_step_seconds"]) for row in rows)
    assert large == pytest.approx(10 * small, rel=0.05)
    assert rows[0]["predicted_stage_seconds"] == f'{{"training":{small}}}'


def test_cards_are_compared_on_one_batch(cli):
    cards = ["--gpu", "H200", "--gpus", 8, "--gpu", "H200", "--gpus", 2]
    found = cli("suggest", "sft", "--model", "Qwen/Qwen2.5-7B-Instruct", *cards, "--json").json
    many, few = (each["candidates"][0] for each in found["cards"])
    assert many["settings"]["train_batch_size"] == few["settings"]["train_batch_size"] == 64
    assert few["step_seconds"] > 2 * many["step_seconds"]


def test_a_card_of_guessed_speed_does_not_win_on_cost(cli):
    cards = ["--gpu", "H100-80GB", "--price", 2.5, "--gpu", "24GiB", "--price", 0.01]
    found = cli("suggest", "serve", "--model", "Qwen/Qwen2.5-7B-Instruct", *cards, "--json").json
    assert [each["fits"] for each in found["cards"]] == [True, True]
    assert found["gpu"] == "H100-80GB"


@pytest.mark.parametrize(
    ("command", "key", "stage", "ratio"),
    [
        (
            "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct",
            "actor_rollout_ref.actor.ppo_epochs=4",
            "update",
            4,
        ),
        (
            "trl grpo --model_name_or_path Qwen/Qwen2.5-3B-Instruct",
            "--num_iterations 4",
            "generation",
            1 / 4,
        ),
    ],
)
def test_a_batch_that_is_used_again_is_timed_so(cli, tmp_path, command, key, stage, ratio):
    def seconds(text):
        (script := tmp_path / "train.sh").write_text(f"{text}\n")
        return cli("check", script, "--gpu", "H200", "--json").json["stage_seconds"][stage]

    assert seconds(f"{command} {key}") == pytest.approx(ratio * seconds(command), rel=0.02)


def test_a_server_on_the_cpu_takes_its_share_of_the_whole_machine(cli):
    job = ["serve", "--model", "Qwen/Qwen2.5-0.5B-Instruct", "--devices", "cpu", "--json"]
    share = ["--set", "vllm_gpu_memory_utilization=0.9", "--set", "vllm_version=0.32"]
    peaks = [
        cli("suggest", *job, *share, *cap).json["candidates"][0]["peak_mib"]
        for cap in ([], ["--memory", "2GiB"])
    ]
    assert peaks[0] == peaks[1]
