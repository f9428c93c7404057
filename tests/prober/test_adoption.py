"""An assumed value never overrides the user's own."""

import json
import shlex
from pathlib import Path

import pytest

import vramplan
from tests.frameworks.nemo_rl.examples import example_text
from vramplan import Hardware, InputError, Job, Predictor
from vramplan.launch.hydra import split_override
from vramplan.prober.adoption import adopt

QWEN, GPUS = "Qwen/Qwen2.5-1.5B-Instruct", Hardware("A100-80GB", 2)
JOB = f"algorithm.adv_estimator=grpo actor_rollout_ref.model.path={QWEN}"
VERL = f"python -m verl.trainer.main_ppo {JOB}"
MINI_BATCH = "actor_rollout_ref.actor.ppo_mini_batch_size"
ROLLOUT = "actor_rollout_ref.rollout"
TRL = f"trl dpo --model_name_or_path {QWEN}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bound(job, script):
    """The plan after it met the script, and what is appended to the script."""
    Path("train.sh").write_text(f'{script} "$@"\n')
    plan = vramplan.suggest(job, GPUS)
    adoption = adopt(plan, ["bash", "train.sh"], GPUS, Predictor.load())
    return plan, adoption.arguments(plan.tuned_job, GPUS)[2:]


def overrides(arguments):
    return {key: value for _, key, value in map(split_override, arguments)}


def flags(arguments):
    groups = (each.split(" ", 1) for each in f" {shlex.join(arguments)}".split(" --")[1:])
    return {name: "".join(value) for name, *value in groups}


def test_verl_keeps_what_the_script_says_and_what_it_leaves_to_verl():
    script = f"{VERL} data.train_batch_size=64 {MINI_BATCH}=32 actor_rollout_ref.rollout.n=4"
    plan, appended = bound(
        Job("grpo", QWEN), f"{script} actor_rollout_ref.rollout.enforce_eager=True"
    )
    keys = {key.rpartition(".")[2] for key in overrides(appended)}

    assert keys.isdisjoint(
        {"train_batch_size", "use_kl_loss", "n", "model_dtype", "lora_rank", "path"}
    )
    assert keys >= {"ppo_micro_batch_size_per_gpu", "gpu_memory_utilization", "enforce_eager"}
    assert (plan.settings["train_batch_size"], plan.settings["use_kl_reference"]) == (64, False)
    assert plan.best.prediction == Predictor.load().predict(plan.tuned_job, GPUS)
    assert not vramplan.planner.problems(plan.tuned_job, GPUS)


def test_a_pick_that_the_scripts_lengths_outgrow_is_replaced():
    before = vramplan.suggest(Job("grpo", QWEN), GPUS)
    plan, _ = bound(Job("grpo", QWEN), f"{VERL} data.max_response_length=16384")
    assert plan.fits
    assert plan.best.tuned != before.best.tuned


def test_a_pinned_value_fills_a_silent_script():
    _, appended = bound(Job("grpo", QWEN, lora_rank=8), "python -m verl.trainer.main_ppo")
    expected = {"actor_rollout_ref.model.lora_rank": "8", "algorithm.adv_estimator": "grpo"}
    assert (
        overrides(appended).items() >= (expected | {"actor_rollout_ref.model.path": QWEN}).items()
    )


def test_meeting_a_command_twice_changes_nothing_and_another_replaces_it():
    plan, _ = bound(Job("grpo", QWEN), f"{VERL} actor_rollout_ref.model.lora_rank=8")
    settings = plan.settings
    adopt(plan, ["bash", "train.sh"], GPUS, Predictor.load())
    assert plan.settings == settings
    adopt(plan, shlex.split(VERL), GPUS, Predictor.load())
    assert plan.settings["lora_rank"] == 0


@pytest.mark.parametrize(
    ("job", "script", "said"),
    [
        (
            Job("grpo", QWEN, train_batch_size=512),
            f"{VERL} data.train_batch_size=256",
            "512 in the plan and 256",
        ),
        (Job("grpo", QWEN), f"{VERL} algorithm.adv_estimator=gae", "starts ppo in verl"),
        (Job("grpo", "Qwen/Qwen2.5-3B-Instruct"), VERL, f"loads {QWEN}"),
        (
            Job("grpo", QWEN, n=8),
            f"python fork.py {JOB} actor_rollout_ref.rollout.n=2 new.key=1",
            "8 in the plan and 2",
        ),
        (Job("dpo", QWEN), "my-trainer", "Pin it in the plan"),
        (Job("grpo", QWEN, train_batch_size=64), VERL, "own values, the plan cannot run.*256"),
        (Job("grpo", QWEN), "python -m verl.trainer.main_ppo critic.optim.lr=1e-5", "starts ppo"),
        (
            Job("grpo", QWEN, n=8),
            f"{VERL} {ROLLOUT}.name=sglang {ROLLOUT}.n=2",
            "8 in the plan and 2",
        ),
        (Job("dpo", QWEN), "python train.py --config_file dpo.yaml", "Pin it in the plan"),
        (Job("dpo", QWEN), f"echo 'max_steps: 9' > new.yaml; {TRL} --config new.yaml", "Pin it"),
        (Job("grpo", QWEN, "trl"), "trl grpo --generation_batch_size $(cat size)", "Pin it"),
        (Job("grpo", QWEN, "trl", train_batch_size=16), "trl grpo --config $(ls)", "rollout_n=N"),
        (Job("dpo", QWEN), f'trl sft "$@"; {TRL}', "trl sft and trl dpo"),
        (Job("dpo", QWEN), "deepspeed --num_gpus 8 train.py", "is for 8 GPUs"),
        (Job("dpo", QWEN), VERL, "starts grpo in verl"),
        (
            Job("dpo", QWEN, train_batch_size=64),
            f"{TRL} --gradient_accumulation_steps 2",
            "64 in the plan and 32",
        ),
        (Job("dpo", QWEN, lora_rank=8), f"{TRL} --use_peft false", "8 in the plan and 0"),
        (Job("dpo", QWEN, use_peft=True), f"{TRL} --use_peft false", "16 in the plan and 0"),
        (
            Job("dpo", QWEN, strategy="ddp"),
            f"{TRL} --accelerate_config zero2 --num_processes 2",
            "ddp in the plan",
        ),
        (
            Job("grpo", QWEN, "trl", use_kl_reference=True),
            "trl grpo --beta 0",
            "True in the plan and False",
        ),
        (Job("dpo", QWEN), f"{TRL} --nproc_per_node 4", "is for 4 GPUs"),
        (
            Job("dpo", QWEN),
            f"{TRL} --per_device_train_batch_size $(cat size)",
            "Pin it in the plan",
        ),
    ],
)
def test_a_conflict_stops_it(job, script, said):
    with pytest.raises(InputError, match=said):
        bound(job, script)


@pytest.mark.parametrize("program", [TRL, "python train.py", "./train.py"])
def test_trl_keeps_the_commands_effective_batch(program):
    own = "--per_device_train_batch_size 2 --gradient_accumulation_steps 24 --use_peft --lora_r 64"
    plan, appended = bound(Job("dpo", QWEN, use_peft=True), f"{program} {own} --max_length 512")
    ours = flags(appended)

    assert int(ours["per_device_train_batch_size"]) * int(ours["gradient_accumulation_steps"]) == 48
    assert ours.keys().isdisjoint({"max_length", "lora_r", "dtype"})
    assert (plan.settings["lora_rank"], plan.settings["max_length"]) == (64, 512)


def test_trl_keeps_the_commands_generation_batch_and_its_sharding():
    own = "--per_device_train_batch_size 4 --steps_per_generation 8 --accelerate_config zero3"
    plan, appended = bound(Job("grpo", QWEN, "trl"), f"trl grpo {own} --num_processes 2")
    ours = flags(appended)

    assert (ours["generation_batch_size"], ours["steps_per_generation"]) == ("64", "null")
    assert int(ours["per_device_train_batch_size"]) * int(ours["gradient_accumulation_steps"]) == 4
    assert plan.settings["strategy"] == "zero3"
    assert "fsdp" not in ours


def test_nemo_rl_keeps_its_configs_batch_length_and_tokenizer():
    Path("dpo.yaml").write_text(example_text("dpo"))
    plan, appended = bound(
        Job("dpo", QWEN, "nemo-rl"), "python examples/run_dpo.py --config dpo.yaml"
    )

    assert (plan.settings["train_batch_size"], plan.settings["max_length"]) == (512, 512)
    assert not {
        key for key in overrides(appended) if key.endswith(("global_batch_size", "length", "name"))
    }


def test_a_server_keeps_its_context():
    plan, appended = bound(Job("serve", QWEN), f"vllm serve {QWEN} --max-model-len 4k --dtype half")
    assert (plan.settings["max_model_len"], plan.settings["dtype"]) == (4000, "float16")
    assert "--max-model-len" not in appended


def test_another_back_end_gets_only_what_is_pinned_or_tunable(caplog):
    _, appended = bound(
        Job("grpo", QWEN, rollout_n=4), f"{VERL} actor_rollout_ref.rollout.name=trtllm"
    )
    keys = {key.rpartition(".")[2] for key in overrides(appended)}

    assert keys >= {"n", "gpu_memory_utilization"}
    assert keys.isdisjoint(
        {"train_batch_size", "adv_estimator", "max_model_len", "use_kl_loss", "name"}
    )
    assert "not modelled" in caplog.text


def test_a_command_keeps_its_training_engine():
    plan, appended = bound(Job("grpo", QWEN), f"{VERL} model_engine=megatron")
    assert plan.tuned_job.settings.strategy == "megatron"
    assert not any("fsdp" in word for word in appended)


def test_suggest_lists_what_it_assumed():
    (note,) = vramplan.suggest(Job("grpo", QWEN, rollout_n=4), GPUS).notes[:1]
    for assumed in (
        "train_batch_size=1024",
        "use_kl_reference=True",
        "dtype=float32",
        "lora_rank=0",
    ):
        assert assumed in note
    assert "rollout_n" not in note


@pytest.mark.parametrize(
    "script",
    [
        f"{VERL} data.max_response_length=$(cat length)",
        f'for n in 1024 8192; do {VERL} data.max_response_length=$n "$@"; done; :',
        "python -m verl.trainer.main_ppo --config-name mine",
        "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=$(ls -d checkpoint-*)",
    ],
)
def test_nothing_is_filled_in_beside_what_is_not_known(script, caplog):
    _, appended = bound(Job("grpo", QWEN), script)
    keys = {key.rpartition(".")[2] for key in overrides(appended)}

    assert keys.isdisjoint({"max_model_len", "max_response_length", "adv_estimator", "path"})
    assert "Not known from the command" in caplog.text


def test_an_unknown_value_is_no_conflict():
    script = f"{TRL} --gradient_accumulation_steps $(cat steps) --use_peft --lora_r $(cat rank)"
    ours = flags(bound(Job("dpo", QWEN, train_batch_size=128, lora_rank=8), script)[1])

    assert int(ours["per_device_train_batch_size"]) * int(ours["gradient_accumulation_steps"]) == 64
    assert "lora_r" not in ours


def test_an_unread_command_gets_no_value_that_nobody_gave():
    job = Job("grpo", QWEN, "trl", train_batch_size=16, rollout_n=4, use_kl_reference=True)
    assert (
        flags(bound(job, "trl grpo --config $(ls)")[1])
        .keys()
        .isdisjoint({"beta", "model_name_or_path"})
    )


def test_a_deepspeed_config_keeps_its_offload_and_its_micro_batch():
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    Path("ds.json").write_text(
        json.dumps({"zero_optimization": zero, "gradient_accumulation_steps": 16})
    )
    own = "--deepspeed ds.json --per_device_train_batch_size 2 --gradient_accumulation_steps 16"
    plan, appended = bound(Job("dpo", QWEN), f"{TRL} {own}")

    assert "deepspeed" not in flags(appended)
    assert (plan.settings["optimizer_offload"], plan.settings["actor_micro_batch"]) == (True, 2)


def test_a_launchers_own_sharding_gets_none_on_top():
    script = "accelerate launch --use_deepspeed --zero_stage 3 -m trl.scripts.sft"
    assert "fsdp" not in flags(bound(Job("sft", QWEN, strategy="fsdp2"), script)[1])


def test_a_servers_replicas_are_the_plans():
    _, appended = bound(Job("serve", QWEN, rollout_tp_size=2), f"vllm serve {QWEN} -dp 2")
    assert flags(appended)["data-parallel-size"] == "1"


def test_a_command_that_names_no_model_gets_the_plans():
    _, appended = bound(Job("dpo", QWEN), "trl dpo --max_length $(cat length)")
    assert flags(appended)["model_name_or_path"] == QWEN
