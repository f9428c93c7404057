"""A probe's trial, and what keeps one from starting."""

import json
import os
import sys

import pytest
from omegaconf import OmegaConf

from tests import launching
from tests.frameworks.llama_factory import oracle
from vramplan import Hardware, Job, Plan
from vramplan.frameworks.llama_factory import export, history, trial
from vramplan.launch import forwarding

JOB = Job("dpo", "Qwen/Qwen3-1.7B", "llama-factory", actor_micro_batch=2, max_length=100)


def test_arguments_survive_the_launchers_split_and_omegaconf():
    values = {"a": "no", "b": "my models/1e3", "c": {"d": ["x y", 1]}, "e": None, "f": "1e3"}
    words = " ".join(export.arguments(values)).split()
    assert OmegaConf.to_container(OmegaConf.from_cli(words)) == values


def test_every_release_that_takes_overrides_has_the_trials_keys(tmp_path):
    keys = trial.config(JOB, Hardware("L4"), tmp_path)
    for at in (history.TAKES_OVERRIDES_SINCE, (0, 9, 6)):
        assert [key for key in keys if not history.has_field(key, at)] == []


@pytest.mark.parametrize(
    ("state", "doubt"),
    [
        (None, "never reached"),
        ({"global_step": 9, "num_input_tokens_seen": 800}, "9 steps"),
        ({"global_step": 2, "num_input_tokens_seen": 400}, "400 tokens"),
        ({"global_step": 2, "num_input_tokens_seen": 800}, None),
    ],
)
def test_a_trial_counts_only_with_its_steps_at_full_length(tmp_path, state, doubt):
    output = tmp_path / trial.config(JOB, Hardware("L4"), tmp_path)["output_dir"]
    output.mkdir()
    if state:
        (output / "trainer_state.json").write_text(json.dumps(state))
    found = launching.trial_doubt(JOB, tmp_path / "log", tmp_path)
    assert doubt in found if doubt else found is None


def test_the_second_step_is_timed(tmp_path):
    output = tmp_path / trial.config(JOB, Hardware("L4"), tmp_path)["output_dir"]
    output.mkdir()
    logged = [
        {"loss": 2.0, "train_runtime": 9.0, "num_input_tokens_seen": 400},
        {"loss": 1.0, "train_runtime": 11.0, "num_input_tokens_seen": 800},
        {"train_loss": 1.5, "train_runtime": 11.5, "num_input_tokens_seen": 800},
    ]
    (output / "trainer_state.json").write_text(json.dumps({"log_history": logged}))
    assert trial.timed(JOB, Hardware("L4"), tmp_path / "log", tmp_path)[1:] == (2.0, 400)


def test_overrides_are_not_appended_to_flags():
    assert forwarding.refusal(["llamafactory-cli", "train", "own.yaml"]) is None
    assert "only after a YAML" in forwarding.refusal(["lmf", "train", "--stage", "sft"])


@pytest.mark.slow
@pytest.mark.skipif(not oracle.IS_HERE, reason="LLaMA-Factory is not installed")
@pytest.mark.parametrize("stage", ["pt", "dpo"])
def test_the_real_trainer_is_probed(cli, tiny_model, tmp_path, monkeypatch, stage):
    monkeypatch.chdir(tmp_path)
    program = tmp_path / "llamafactory-cli"
    program.write_text(
        f"#!{sys.executable}\nimport sys\nsys.modules['kernels'] = None\n"
        f"sys.path[:0] = {(oracle.PATH or '.').split(os.pathsep)}\n"
        "from llamafactory.cli import main\nmain()\n"
    )
    program.chmod(0o755)
    (tmp_path / "own.yaml").write_text(
        f"model_name_or_path: {tiny_model}\nstage: {stage}\ndo_train: true\ntemplate: empty\n"
        "dataset: absent\nval_size: 0.1\neval_strategy: steps\ncutoff_len: 32\n"
        "per_device_train_batch_size: 2\noutput_dir: out\n"
    )
    assert cli("check", "own.yaml", "--devices", "cpu", "--out", "plan.yaml").status == 0

    probed = cli("probe", "plan.yaml", "--json", "--", program, "train", "own.yaml")

    assert probed.status == 0, probed.stdout + probed.stderr
    assert Plan.load(tmp_path / "plan.yaml").confirmed
    assert not (tmp_path / "out").exists()
