import subprocess
import sys

import pytest

from tests import launching
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.frameworks.verl import trial
from vramplan.frameworks.verl.keys import ACTOR, ROLLOUT

A100S = Hardware("A100-80GB", 4)
JOB = Job(
    "grpo", "Qwen/Qwen2.5-3B-Instruct", train_batch_size=256, ppo_mini_batch_size=16, rollout_n=4
)

# verl's entry point with its real config and real Hydra; only the training is left out.
TRAINER = """
import hydra

@hydra.main(config_path={folder!r}, config_name="ppo_trainer", version_base=None)
def main(config):
    for step in range(1, config.trainer.total_training_steps + 1):
        print(f"\\x1b[36m(TaskRunnerV1 pid=7)\\x1b[0m step:{{step}} - timing_s/step:9 - a:1")

main()
"""


def test_a_trial_is_one_mini_batch_at_full_length_and_leaves_nothing_behind(verl_config, tmp_path):
    script = ["trainer.save_freq=1", "trainer.critic_warmup=5", "trainer.rollout_data_dir=/dump"]
    config = verl_config([*script, *launching.trial_overrides(JOB, A100S, tmp_path)])
    assert config["data.train_batch_size"] == 16
    assert config[f"{ROLLOUT}.ignore_eos"] is True
    assert config["trainer.total_training_steps"] == trial.STEPS
    assert config["trainer.logger"] == ["console"]
    assert config["trainer.resume_mode"] == "disable"
    assert (config["trainer.save_freq"], config["trainer.critic_warmup"]) == (-1, 0)
    assert config["trainer.rollout_data_dir"] is None


def test_a_log_prob_batch_larger_than_a_mini_batch_gets_enough_of_them(tmp_path):
    job = JOB.replace(rollout_logprob_micro_batch=32)
    assert "data.train_batch_size=32" in launching.trial_overrides(job, A100S, tmp_path)


def test_known_lengths_are_forced_to_those_of_the_fullest_micro_batch(tmp_path):
    job = JOB.replace(mean_prompt_length=100, mean_response_length=200, max_response_length=4096)
    overrides = dict(each.split("=") for each in launching.trial_overrides(job, A100S, tmp_path))
    assert 300 < int(overrides["data.max_response_length"]) < 1000
    assert overrides[f"{ROLLOUT}.max_model_len"] == "4608"


@pytest.mark.parametrize(
    ("later_arguments", "doubt"),
    [([], None), ([f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"], "later argument overrules")],
)
def test_hydras_own_record_shows_whether_the_overrides_held(
    verl_config_folder, tmp_path, later_arguments, doubt
):
    trainer, log, scratch = tmp_path / "main_ppo.py", tmp_path / "log", tmp_path / "scratch"
    trainer.write_text(TRAINER.format(folder=str(verl_config_folder)))
    arguments = [*launching.trial_overrides(JOB, A100S, scratch), *later_arguments]
    log.write_bytes(subprocess.check_output([sys.executable, trainer, *arguments], cwd=tmp_path))
    found = launching.trial_doubt(JOB, log, scratch)
    assert found is None if doubt is None else doubt in found
    assert {path.name for path in tmp_path.iterdir()} == {"main_ppo.py", "log", "scratch"}


@pytest.mark.parametrize(
    ("steps", "doubt"), [(0, "no training step"), (1, "1 of 2"), (9, "did not reach")]
)
def test_another_number_of_steps_proves_nothing(tmp_path, steps, doubt):
    log = tmp_path / "log"
    log.write_text("".join(f"step:{n + 1} - training/global_step:2 - a:1\n" for n in range(steps)))
    assert doubt in launching.trial_doubt(JOB, log, tmp_path)


def test_the_last_step_is_timed_with_the_batch_that_it_had(tmp_path):
    metrics = (
        "perf/total_num_tokens:{} - perf/time_per_step:np.float64({}) - prompt_length/mean:80.5"
    )
    log = tmp_path / "log"
    log.write_text(f"step:1 - {metrics.format(9, 99.0)}\nstep:2 - {metrics.format(3000, 12.5)}\n")
    step = trial.timed(JOB, A100S, log)
    assert (step.seconds, step.tokens) == (12.5, 3000)
    assert (step.job.settings.train_batch_size, step.job.settings.mean_prompt_length) == (16, 80.5)
    log.write_text("step:2 - a:1\n")
    assert trial.timed(JOB, A100S, log) is None
