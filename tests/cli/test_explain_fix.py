"""`explain` with the job at hand: from the config that verl prints, or from its script."""

import json
import pprint
from pathlib import Path

import pytest

from vramplan.workflow.explain import job_in_log

ROOT = Path(__file__).parents[2]
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
OVERRIDES = [
    "algorithm.adv_estimator=grpo",
    "actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct",
    "actor_rollout_ref.model.lora_rank=32",
    "data.train_batch_size=256",
    "data.max_response_length=2048",
    "trainer.n_gpus_per_node=4",
    *(f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.n=4", f"{ROLLOUT}.max_model_len=2560"),
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=4",
]
FAILURE = """Traceback (most recent call last):
  File "/opt/verl/workers/engine_workers.py", line 1, in update_actor
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.00 GiB. GPU 0 has a total capacity \
of 39.49 GiB of which 1.00 GiB is free.
"""


def overrides(micro_batch):
    return [*OVERRIDES, f"{ACTOR}.ppo_micro_batch_size_per_gpu={micro_batch}"]


@pytest.fixture
def printed(verl_config_folder):
    """The config as verl's task runner prints it through Ray, with another process's lines."""
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    def log(words):
        with initialize_config_dir(config_dir=str(verl_config_folder), version_base=None):
            config = OmegaConf.to_container(compose("ppo_trainer", words), resolve=True)
        lines = pprint.pformat(config).splitlines()
        lines = [f"\x1b[36m(TaskRunner pid=7)\x1b[0m {line}\n" for line in lines]
        return "".join([*lines[:9], "(raylet) a warning}\n", *lines[9:]])

    return log


@pytest.mark.parametrize("more", [[], [f"{ACTOR}.use_dynamic_bsz=true"], ["model_engine=megatron"]])
def test_the_printed_config_is_the_job_that_its_command_is(cli, printed, tmp_path, more):
    script = tmp_path / "train.sh"
    script.write_text(f"python -m verl.trainer.main_ppo {' '.join(overrides(16) + more)}\n")
    checked = cli("check", script, "--gpu", "A100-40GB", "--json").json
    reading = job_in_log(tmp_path, printed(overrides(16) + more)).reading
    logged = json.loads(json.dumps(reading.job().replace(assume_lengths="cap").to_dict()))
    assert {n: v for n, v in logged.items() if checked["settings"].get(n, v) != v} == {}
    assert (reading.problems, reading.unmodelled) == (checked["problems"], checked["unmodelled"])


def test_the_fix_from_a_log_is_one_that_check_passes(cli, printed, tmp_path):
    found = cli("explain", "-", "--json", stdin=printed(overrides(64)) + FAILURE).json
    assert found["fix"]["actor_micro_batch"] < 64
    assert "4 x A100-40GB" in found["notes"][0]
    # Checkpointing is on, vLLM sleeps, and no token budget is in use.
    assert [each["setting"] for each in found["changes"]] == ["actor_micro_batch"]
    script = tmp_path / "train.sh"
    script.write_text(f"python -m verl.trainer.main_ppo {' '.join(overrides(64))}\n")
    sets = [f"--set={name}={value}" for name, value in found["fix"].items()]
    assert cli("check", script, "--gpu", "A100-40GB", *sets).status == 0


def test_a_job_that_should_have_fitted_is_called_that(cli):
    log = f"Error executing job with overrides: {overrides(2)}\n{FAILURE}"
    found = cli("explain", "-", "--json", stdin=log).json
    assert "should have fitted" in found["notes"][1]
    assert "fix" not in found
    assert found["changes"][0]["setting"] == "actor_micro_batch"


def test_a_log_of_other_settings_than_the_scripts_gets_no_fix(cli, tmp_path):
    script = tmp_path / "train.sh"
    script.write_text(f"python -m verl.trainer.main_ppo {' '.join(overrides(1))}\n")
    log = f"Error executing job with overrides: {overrides(32)}\n{FAILURE}"
    found = cli("explain", "-", "--json", "--script", script, stdin=log).json
    assert "fix" not in found
    assert "actor_micro_batch is 32 in the log and 1 in the script" in found["notes"][0]


def test_an_excerpt_of_a_config_does_not_date_the_release(tmp_path):
    excerpt = {"actor_rollout_ref": {"model": {"path": "Qwen/Qwen2.5-3B-Instruct"}}}
    assert "verl_version" not in job_in_log(tmp_path, pprint.pformat(excerpt)).reading.settings


def test_a_script_gets_a_diff(cli):
    log, script = ROOT / "examples/train_grpo.log", ROOT / "examples/train_grpo.sh"
    done = cli("explain", log, "--script", script)
    assert "Smallest fix" in done.stdout
    assert f"-    {ROLLOUT}.gpu_memory_utilization=0.8" in done.stdout


def test_the_diagnosis_stands_where_no_fix_can_be_planned(cli):
    words = [*overrides(8), "actor_rollout_ref.model.path=/models/mine"]
    log = f"Error executing job with overrides: {words}\n{FAILURE}"
    found = cli("explain", "-", "--json", stdin=log).json
    assert (found["kind"], "fix" in found) == ("device_oom", False)
    assert "--model" in found["notes"][0]
    stand_in = ["--model", "Qwen/Qwen2.5-7B-Instruct"]
    assert "fix" in cli("explain", "-", "--json", *stand_in, stdin=log).json


OOM = FAILURE.partition("update_actor\n")[2]
RAY = "ray.exceptions.OutOfMemoryError: Task was killed\nPID\tMEM(GB)\tCOMMAND\n7\t310\t{}\n"


def frames(*places):
    return "".join(f'  File "/x/{file}", line 1, in {function}\n' for file, function in places)


@pytest.mark.parametrize(
    ("log", "keys"),
    [
        (
            frames(("sglang/srt/model_runner.py", "init_memory_pool"))
            + "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
            ["--mem-fraction-static", "--tp-size"],
        ),
        (
            frames(("trl/trainer/sft_trainer.py", "train"), ("trainer.py", "evaluation_loop"))
            + OOM,
            ["per_device_eval_batch_size"],
        ),
        (
            "\0" * 5000 + frames(("trl/trainer/dpo_trainer.py", "compute_loss")) + OOM,
            ["per_device_train_batch_size", "activation_checkpointing"],
        ),
        (RAY.format("ray::RewardLoopWorker.compute_score"), []),
        (
            "Out of memory: Killed process 4 (pt_data_worker) anon-rss:9kB",
            ["dataloader_num_workers"],
        ),
    ],
    ids=["sglang", "evaluation", "no engine, after a hole", "reward", "loader"],
)
def test_advice_is_for_what_failed(cli, log, keys):
    found = cli("explain", "-", "--json", stdin=log).json
    assert (found["memory"], [each["key"] for each in found["changes"]]) == (True, keys)


def test_a_share_that_is_the_whole_card_is_not_raised(cli, tmp_path):
    script = tmp_path / "serve.sh"
    script.write_text("vllm serve Qwen/Qwen2.5-7B-Instruct --gpu-memory-utilization 0.98")
    log = "ValueError: No available memory for the cache blocks"
    done = cli("explain", "-", "--json", "--script", script, "--gpu", "RTX-4090", stdin=log)
    assert ([each["setting"] for each in done.json["changes"]], done.stderr) == (
        ["rollout_tp_size"],
        "",
    )
