"""What is predicted is what is launched: for every framework, job and setting."""

from pathlib import Path

import pytest

from tests import launching
from tests.contract.cases import (
    EVERY_JOB,
    HARDWARE,
    LAUNCHED_JOBS,
    MODEL,
    PREDICTOR,
    VALUES,
    changes,
    plans,
    predict,
)
from vramplan import Hardware, InputError, Job, planner
from vramplan.core.settings import DECLARATIONS
from vramplan.planner.notes import check_arguments, check_notes

pytestmark = pytest.mark.slow


def test_every_setting_is_tried():
    assert VALUES.keys() == DECLARATIONS.keys()


@pytest.mark.parametrize(("framework", "kind"), LAUNCHED_JOBS)
def test_a_setting_that_moves_the_prediction_is_launched_or_named(framework, kind):
    moving = [
        each
        for each in changes(framework, kind)
        if predict(each[1]).stages != predict(each[2]).stages
    ]
    lost = [
        (name, changed.given[name])
        for name, job, changed in moving
        if launching.overrides(changed, HARDWARE) == launching.overrides(job, HARDWARE)
        and not any(f"{name}=" in note for note in check_notes(changed))
    ]
    assert len(moving) > 5
    assert lost == []


@pytest.mark.parametrize(
    ("framework", "kind", "beside", "name", "value"),
    [
        ("trl", "grpo", {"use_vllm": True}, "enforce_eager", True),
        ("trl", "grpo", {"use_vllm": True}, "kv_cache_dtype", "fp8"),
        ("nemo-rl", "sft", {"lora_rank": 16}, "dtype", "bfloat16"),
    ],
)
def test_a_setting_without_a_key_is_named_and_saves_nothing(
    cli, framework, kind, beside, name, value
):
    settings = [
        word
        for item in (beside | {name: value}).items()
        for word in ("--set", "{}={}".format(*item))
    ]
    arguments = ["suggest", kind, "--for", framework, "--model", MODEL, "--gpu", "H200", "--json"]
    given, plain = cli(*arguments, *settings).json, cli(*arguments, *settings[:-2]).json

    assert any(f"does not carry {name}={value}" in note for note in given["notes"])
    assert given["candidates"][0]["stages"] == plain["candidates"][0]["stages"]


@pytest.mark.parametrize(("framework", "kind"), LAUNCHED_JOBS)
def test_the_printed_command_gets_the_same_stages_from_check(cli, workplace, framework, kind):
    jobs = [plan.tuned_job for plan in plans(framework, kind)]
    differing = []
    for job in [*jobs, *(changed for _, _, changed in changes(framework, kind))]:
        Path("train.sh").write_text(launching.launch_text(job, HARDWARE))
        checked = cli("check", "train.sh", "--gpu", "H200", "--json", *check_arguments(job)).json
        if checked.get("stages") != predict(job).stages or checked["problems"]:
            differing.append((job, checked.get("error") or checked["problems"]))
    assert differing == []


def test_suggest_prints_the_facts_that_its_command_lacks(cli, workplace):
    where = ["--gpu", "H200", "--gpus", "2"]
    job = ["grpo", "--for", "trl", "--model", MODEL, "--set", "use_vllm=true"]
    job += ["--max-prompt-length", "256", "--max-model-len", "8192"]
    printed, fields = (
        cli("suggest", *job, *where).stdout,
        cli("suggest", *job, *where, "--json").json,
    )
    Path("train.sh").write_text(printed.partition("For trl:")[2])

    checked = cli("check", "train.sh", *where, *fields["check_arguments"], "--json").json

    assert "--set max_prompt_length=256" in printed
    assert checked["peak_mib"] == fields["candidates"][0]["peak_mib"]


@pytest.mark.parametrize(("framework", "kind"), EVERY_JOB)
def test_bf16_is_never_approved_on_a_card_without_it(framework, kind):
    job, t4 = Job(kind, "Qwen/Qwen2.5-0.5B-Instruct", framework), Hardware("T4", 2)
    job = job.replace(**{"bf16": True} if job.applies("bf16") else {"dtype": "bfloat16"})

    assert not PREDICTOR.predict(job, t4).approved
    with pytest.raises(InputError, match="T4 has no bf16"):
        planner.suggest(job, t4)


def test_of_several_cards_one_without_bf16_is_left_out(cli):
    compared = cli("suggest", "grpo", "--model", MODEL, "--gpu", "T4,A100-80GB", "--json")
    assert (compared.status, compared.json["gpu"]) == (0, "A100-80GB")
    assert "T4 has no bf16" in compared.stderr
