import shlex

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests import launching
from vramplan import planner
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.frameworks.verl.keys import DEFAULTS
from vramplan.frameworks.verl.settings import ACTOR, MODEL, REF, ROLLOUT
from vramplan.launch.hydra import parse_value, split_override
from vramplan.launch.scripts import read_script

pytestmark = pytest.mark.slow

QWEN = "Qwen/Qwen2.5-3B-Instruct"
A100S = Hardware("A100-80GB", 4)
JOBS = {
    "lora": Job("grpo", QWEN, lora_rank=64, lora_target_modules="q_proj,v_proj"),
    "dynamic": Job("grpo", QWEN, max_response_length=4096, dtype="bf16", strategy="fsdp2"),
    "ppo": Job("ppo", QWEN, train_batch_size=96, ppo_mini_batch_size=24, use_kl_in_reward=True),
    "rloo": Job("grpo", QWEN, adv_estimator="rloo", use_kl_reference=False, total_training_steps=7),
}


def assert_verls_rules(config):
    """From verl's `validate_config`, `engine_workers.py` and `prepare_micro_batches`."""
    gpus = config["trainer.n_gpus_per_node"] * config["trainer.nnodes"]
    ranks = gpus // config[f"{ACTOR}.ulysses_sequence_parallel_size"]
    step = config["data.train_batch_size"] * config[f"{ROLLOUT}.n"]
    update = config[f"{ACTOR}.ppo_mini_batch_size"] * config[f"{ROLLOUT}.n"]
    longest = config["data.max_prompt_length"] + config["data.max_response_length"]
    assert step % update == 0
    assert update % ranks == 0
    assert gpus % config[f"{ROLLOUT}.tensor_model_parallel_size"] == 0
    assert config[f"{ROLLOUT}.max_model_len"] >= longest
    if config["algorithm.adv_estimator"] == "gae":
        assert config["critic.ppo_infer_max_token_len_per_gpu"] * gpus // ranks >= longest
    if config[f"{ACTOR}.use_dynamic_bsz"]:
        assert config[f"{ROLLOUT}.log_prob_use_dynamic_bsz"]
        assert config[f"{ACTOR}.ppo_max_token_len_per_gpu"] * gpus // ranks >= longest
        assert config[f"{ROLLOUT}.log_prob_max_token_len_per_gpu"] * gpus // ranks >= longest
        return
    assert update // ranks % config[f"{ACTOR}.ppo_micro_batch_size_per_gpu"] == 0
    assert step // ranks % config[f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu"] == 0
    if config[f"{ACTOR}.use_kl_loss"] or config["algorithm.use_kl_in_reward"]:
        assert step // ranks % config[f"{REF}.log_prob_micro_batch_size_per_gpu"] == 0
    if config["algorithm.adv_estimator"] == "gae":
        assert update // ranks % config["critic.ppo_micro_batch_size_per_gpu"] == 0


def parsed(overrides):
    return DEFAULTS | {key: parse_value(text) for _, key, text in map(split_override, overrides)}


@pytest.mark.parametrize("name", JOBS)
def test_overrides_compose_with_the_real_yaml(verl_config, name):
    job = planner.suggest(JOBS[name], A100S).tuned_job
    config = verl_config(launching.overrides(job, A100S))
    assert_verls_rules(config)
    for key, value in launching.config(job, A100S).items():
        assert config[key.lstrip("+")] == (list(value) if isinstance(value, tuple) else value)
    assert config["trainer.total_training_steps"] == JOBS[name].given.get("total_training_steps")
    assert config[f"{ROLLOUT}.load_format"] == ("safetensors" if name == "lora" else "dummy")


def test_the_text_to_paste_composes_the_same_config(verl_config):
    job = planner.suggest(JOBS["lora"], A100S).tuned_job
    words = shlex.split(launching.launch_text(job, A100S).replace("\\\n", " "))
    assert words[:3] == ["python", "-m", "verl.trainer.main_ppo"]
    assert verl_config(words[3:]) == verl_config(launching.overrides(job, A100S))


@pytest.mark.parametrize("name", JOBS)
def test_the_text_to_paste_reads_back_as_the_same_job(tmp_path, name):
    job = planner.suggest(JOBS[name], A100S).tuned_job
    script = tmp_path / "run.sh"
    script.write_text(launching.launch_text(job, A100S))
    reading, _ = read_script(script, {})
    assert not (reading.problems or reading.missing or reading.unresolved or reading.unmodelled)
    again = planner.prepare(Job(reading.kind, reading.model, **reading.settings), A100S)
    assert launching.config(again, A100S).items() >= launching.config(job, A100S).items()


def test_an_awkward_path_survives_hydra(verl_config, tmp_path):
    folder = tmp_path / "lr=1e-6, it's [v2] ${x}"
    folder.mkdir()
    job = Job("grpo", folder, shape=Job("grpo", QWEN).shape)
    config = verl_config(launching.trial_overrides(job, A100S, folder))
    assert config[f"{MODEL}.path"] == str(folder)
    assert config["trainer.default_local_dir"].startswith(str(folder))


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["grpo", "ppo"]),
    gpus=st.sampled_from([1, 2, 3, 5, 6, 7, 8, 12, 24]),
    mini_batch=st.integers(1, 45),
    updates=st.integers(1, 7),
    samples=st.integers(1, 9),
    lora_rank=st.sampled_from([0, 32]),
    response=st.sampled_from([300, 1000, 3000, 9000]),
)
def test_suggestions_and_their_trials_keep_verls_divisibility(
    tmp_path_factory, kind, gpus, mini_batch, updates, samples, lora_rank, response
):
    mini_batch *= 1 if mini_batch * samples % gpus == 0 else gpus
    assume(mini_batch < 400)
    hardware = Hardware("A100-80GB", gpus)
    job = Job(
        kind,
        QWEN,
        train_batch_size=mini_batch * updates,
        ppo_mini_batch_size=mini_batch,
        rollout_n=samples,
        lora_rank=lora_rank,
        max_response_length=response,
    )
    plan = planner.suggest(job, hardware)
    for candidate in plan.candidates:
        tuned = plan.job_with(candidate.tuned)
        config = parsed(launching.overrides(tuned, hardware))
        assert_verls_rules(config)
        assert config["data.train_batch_size"] == mini_batch * updates
        assert config[f"{ACTOR}.ppo_mini_batch_size"] == mini_batch
        assert_verls_rules(
            parsed(launching.trial_overrides(tuned, hardware, tmp_path_factory.getbasetemp()))
        )
