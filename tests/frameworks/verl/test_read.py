"""Scripts of other releases, recipes and forks: what is read, and what is written back."""

import shutil
import subprocess
from pathlib import Path

import pytest

from vramplan import CannotJudgeError, Hardware, Job, Predictor, suggest
from vramplan.frameworks.verl.settings import ACTOR, MODEL, REF, ROLLOUT
from vramplan.launch.scripts import read_script
from vramplan.prober.adoption import adopt

QWEN = "Qwen/Qwen2.5-3B-Instruct"
H100 = ("--gpu", "H100-80GB", "--json")
JOB = f"""algorithm.adv_estimator=grpo {MODEL}.path={QWEN} {ROLLOUT}.name=vllm \\
  {ACTOR}.use_dynamic_bsz=True {ROLLOUT}.max_model_len=1024"""
# Written for verl 0.1, and reported to run out of memory on two H100s.
OVER_ALL_GPUS = f"""python3 -m verl.trainer.main_ppo \\
  {MODEL}.path={QWEN} critic.model.path={QWEN} {ROLLOUT}.name=vllm \\
  data.train_batch_size=256 {ACTOR}.ppo_mini_batch_size=128 \\
  data.max_prompt_length=256 data.max_response_length=1024 \\
  {ROLLOUT}.gpu_memory_utilization=0.4 {ROLLOUT}.tensor_model_parallel_size=2 \\
  {ACTOR}.ppo_micro_batch_size=8 \\
  {ROLLOUT}.log_prob_micro_batch_size=8 {REF}.log_prob_micro_batch_size=4 \\
  critic.ppo_micro_batch_size=8 data.val_batch_size=1312 trainer.default_hdfs_dir=null \\
  trainer.n_gpus_per_node=2 trainer.nnodes=1
"""
OWN_PROGRAM = '@hydra.main(config_path="config", config_name="own", version_base=None)\n'
OWN_CONFIG = """hydra: {searchpath: ["file://verl/trainer/config"]}
defaults: [ppo_trainer, _self_]
data: {max_response_length: 3000, gen_batch_size: "${data.train_batch_size}"}
own: {strength: 1}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def script(*overrides, program="-m verl.trainer.main_ppo"):
    return write("train.sh", " ".join(["python3", program, JOB, *overrides]) + "\n")


def read(*overrides, **how):
    return read_script(script(*overrides, **how), {})[0]


def test_micro_batches_over_all_gpus_are_divided_and_show_the_release(cli):
    done = cli("check", write("train.sh", OVER_ALL_GPUS), *H100)
    assert (done.status, done.json["problems"]) == (1, [])
    assert done.json["versions"]["verl"] == {"version": "0.1.0", "source": "file"}
    assert any("ppo_micro_batch_size" in n and "0.1.0" in n for n in done.json["notes"])
    assert done.json["settings"]["critic_micro_batch"] == 4
    on_eight = cli("check", "train.sh", *H100, "--gpus", 8).json
    sizes = [each["settings"]["actor_micro_batch"] for each in (done.json, on_eight)]
    assert sizes == [4, 1]
    (problem,) = on_eight["problems"]
    assert problem.startswith(f"{REF}.log_prob_micro_batch_size=4 counts over all GPUs")


@pytest.mark.parametrize(
    "change",
    [("", ""), ("ppo_micro_batch_size=8 \\", "ppo_micro_batch_size=128 \\")],
    ids=["offloads", "micro-batch"],
)
def test_the_diff_has_only_keys_that_the_scripts_release_takes(cli, change):
    text = OVER_ALL_GPUS.replace(*change).replace("n_gpus_per_node=2", "n_gpus_per_node=8")
    text = text.replace("ref.log_prob_micro_batch_size=4", "ref.log_prob_micro_batch_size=8")
    text = text.replace("utilization=0.4", "utilization=0.7")
    failed = cli("check", write("train.sh", text), *H100).json
    subprocess.run(["patch", "train.sh"], input=failed["diff"], text=True, check=True)

    fixed = cli(
        "check", "train.sh", *H100, "--set", f"verl_version={failed['versions']['verl']['version']}"
    )

    assert "_per_gpu" not in failed["diff"]
    assert (fixed.status, fixed.json["problems"]) == (0, [])
    assert fixed.json["settings"].items() >= failed["fix"].items()


def test_a_version_that_the_user_names_refuses_older_keys(cli):
    done = cli("check", write("train.sh", OVER_ALL_GPUS), *H100, "--set", "verl_version=0.9.1")
    assert any(f"{ACTOR}.ppo_micro_batch_size_per_gpu" in each for each in done.json["problems"])


@pytest.mark.parametrize(
    ("override", "version", "expected"),
    [
        (f"{ROLLOUT}.mode=sync", "0.6.1", {"use_remove_padding": False, "max_num_seqs": 1024}),
        (f"+{ACTOR}.fsdp_config.model_dtype=bf16", "0.5.0", {"enforce_eager": True}),
        (
            f"{ACTOR}.fsdp_config.grad_offload=True",
            "0.2.0",
            {"use_kl_reference": True, "entropy_coeff": 0.001},
        ),
        (
            f"{ROLLOUT}.update_weights_bucket_megabytes=64",
            "0.7.0",
            {"update_weights_bucket_mib": 64},
        ),
    ],
)
def test_a_key_shows_its_release_whose_defaults_then_hold(override, version, expected):
    text = script(override).read_text().replace(f"{ROLLOUT}.max_model_len=1024", "")
    reading = read_script(write("train.sh", text), {})[0]
    assert reading.settings.items() >= (expected | {"verl_version": version}).items()
    assert reading.problems == []


def test_the_critics_older_keys_are_read_and_appended():
    old = "critic.model.fsdp_config.param_offload"
    script("algorithm.adv_estimator=gae", f"{old}=True", '"$@"')
    assert read_script(Path("train.sh"), {})[0].settings["critic_parameter_offload"] is True
    gpus = Hardware("H200", 8)
    plan = suggest(Job("ppo", QWEN), gpus)

    adoption = adopt(plan, ["bash", "train.sh"], gpus, Predictor.load())
    appended = {each.partition("=")[0] for each in adoption.arguments(plan.tuned_job, gpus)}

    assert old in appended
    assert not [key for key in appended if key.startswith(("critic.fsdp.", "++critic."))]


def test_a_forks_key_is_named_and_does_not_stop_the_verdict(cli):
    done = cli("check", script(f"{ROLLOUT}.val_temperature=0.6"), *H100)
    assert done.status == 0
    assert any(f"{ROLLOUT}.val_temperature" in note for note in done.json["notes"])


def test_a_forks_key_that_sizes_something_withholds_a_pass(cli):
    done = cli("check", script("data.max_tool_length=9000"), *H100)
    assert (done.status, done.json["unmodelled"]) == (3, ["data.max_tool_length=9000"])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (f"{ROLLOUT}.gpu_memory_utilisation", f"{ROLLOUT}.gpu_memory_utilization"),
        (f"+{MODEL}.lora_rnak", f"{MODEL}.lora_rank"),
        ("actor_rollout_ref.rolout.n", f"{ROLLOUT}.n"),
        (f"{ACTOR}.param_offload", f"{ACTOR}.fsdp_config.param_offload"),
    ],
)
def test_a_misspelt_memory_key_is_a_problem(typed, meant):
    (problem,) = read(f"{typed}=1").problems
    assert problem.endswith(f"misspelling of {meant}.")


def test_megatrons_keys_without_megatron_are_a_problem():
    (problem,) = read(f"{ACTOR}.megatron.tensor_model_parallel_size=2").problems
    assert "another training engine" in problem


def test_a_script_that_asks_for_an_npu_is_judged_for_the_gpu(cli):
    asks = (
        "DEVICE=${DEVICE:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}\n"
    )
    asks += 'if [ "$DEVICE" = gpu ]; then U=0.6; else U=0.3; fi\n'
    write("train.sh", asks + script(f"{ROLLOUT}.gpu_memory_utilization=$U").read_text())
    done = cli("check", "train.sh", *H100)
    assert (done.status, done.json["settings"]["vllm_gpu_memory_utilization"]) == (0, 0.6)


@pytest.mark.parametrize("program", ["-m recipe.own.main_own", "own/main_own.py"])
def test_a_program_of_its_own_starts_from_its_own_config(program):
    write("own/main_own.py", OWN_PROGRAM)
    write("own/config/own.yaml", OWN_CONFIG)
    reading = read("own.strength=2", program=program)
    assert (reading.settings["max_response_length"], reading.problems) == (3000, [])
    assert any("own.strength" in note for note in reading.notes)


def test_a_config_is_found_where_the_start_of_its_path_is_not_known():
    write("own/config/own.yaml", OWN_CONFIG.replace("[ppo_trainer", "[ppo_megatron_trainer"))
    reading = read("--config-path=$ROOT/recipe/own/config", "--config-name", "own.yaml")
    assert reading.settings.items() >= {"max_response_length": 3000, "strategy": "megatron"}.items()


@pytest.mark.parametrize(
    ("files", "overrides", "reason"),
    [
        ({}, ["--config-name=absent"], "config absent, which is not here"),
        ({"main.py": "pool = config.trainer.nnodes // 2"}, [], "shares out the GPUs"),
        ({}, [f"actor@{ACTOR}=own_actor"], "with a config that is not here"),
        ({}, ["+pools.critic.n_gpus_per_node=2"], "pools.critic.n_gpus_per_node"),
        ({"main.py": OWN_PROGRAM, "config/own.yaml": "steps: 1"}, [], "not one of verl's trainer"),
    ],
)
def test_a_program_that_is_not_verls_loop_gets_no_verdict(files, overrides, reason):
    for name, text in files.items():
        write(name, text)
    with pytest.raises(CannotJudgeError, match=reason):
        read(*overrides, program="main.py")


def test_dapo_is_read_through_ray_without_its_files():
    submits = "ray job submit --no-wait --runtime-env=env.yaml -- "
    own = ["algorithm.filter_groups.enable=True", "reward_model.overlong_buffer.len=512"]
    text = script(*own, program="-m recipe.dapo.main_dapo").read_text()
    reading = read_script(write("train.sh", submits + text), {})[0]
    assert (reading.kind, reading.problems, reading.unmodelled) == ("grpo", [], [])
    assert not any("fork" in note for note in reading.notes)


def test_the_asynchronous_trainer_has_its_own_batch_and_gpus():
    own = [
        "data.train_batch_size=0",
        f"{ACTOR}.ppo_mini_batch_size=32",
        "rollout.n_gpus_per_node=2",
    ]
    own += ["async_training.require_batches=4", "trainer.n_gpus_per_node=4"]
    reading = read(*own, program="-m verl.experimental.fully_async_policy.fully_async_main")
    assert reading.settings.items() >= {"train_batch_size": 128, "rollout_gpus": 2}.items()
    assert (reading.gpu_count, reading.unmodelled) == (6, [])


def test_turns_are_one_response_under_the_rollouts_own_cap():
    reading = read(f"{ROLLOUT}.multi_turn.enable=True", f"{ROLLOUT}.response_length=700")
    assert reading.settings["max_response_length"] == 700
    assert any("multi-turn" in note for note in reading.notes)


def test_search_r1_caps_its_turns_by_the_prompts_key():
    reading = read("data.max_prompt_length=4096", "data.max_start_length=2048", "max_turns=2")
    caps = {"max_prompt_length": 2048, "max_response_length": 4096}
    assert (reading.settings.items() >= caps.items(), reading.unmodelled) == (True, [])


def test_an_overridden_context_holds_longer_requests(cli):
    longer = f"{ROLLOUT}.max_model_len=40000"
    wider = f"+{MODEL}.override_config={{max_position_embeddings:65536}}"
    assert "above the model's context" in cli("check", script(longer), *H100).json["problems"][0]
    assert cli("check", script(longer, wider), *H100).json["problems"] == []


@pytest.mark.parametrize(("card", "status"), [("H200", 0), ("A100-40GB", 3)])
def test_a_bound_withholds_the_pass_only_where_the_room_is_short(cli, card, status):
    job = [f"{ROLLOUT}.gpu_memory_utilization=0.65", f"{ACTOR}.ppo_max_token_len_per_gpu=4096"]
    assert cli("check", script(*job), "--gpu", card).status == 0
    larger = [f"{ACTOR}.fsdp_config.reshard_after_forward=False", f"{ACTOR}.calculate_entropy=True"]
    assert cli("check", script(*job, *larger), "--gpu", card).status == status


def test_older_workers_pad_every_sequence_to_the_caps(cli):
    def update_mib(*options):
        found = cli("check", "train.sh", *H100, "--set", "verl_version=0.6.1", *options).json
        return found["stages"]["update"]

    write("train.sh", OVER_ALL_GPUS)
    short = ("--set", "mean_response_length=50")
    assert update_mib(*short) == update_mib() > update_mib(*short, "--set", "use_remove_padding=1")


@pytest.mark.network
def test_a_checkouts_own_config_decides_keys_and_defaults(verl_config_folder):
    shutil.copytree(verl_config_folder, "verl/trainer/config")
    rollout = Path("verl/trainer/config/rollout/rollout.yaml")
    rollout.write_text(rollout.read_text().replace("\nn: 1", "\nn: 3\nn_agent: 1"))

    reading = read(f"{ROLLOUT}.n_agent=2", f"{ROLLOUT}.val_temperature=1")

    assert reading.settings.items() >= {"rollout_n": 3, "verl_version": "0.9.1"}.items()
    (problem,) = reading.problems
    assert problem.startswith(f"Hydra refuses {ROLLOUT}.val_temperature")
