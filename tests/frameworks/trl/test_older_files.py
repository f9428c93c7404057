"""Files of older releases and of forks, and programs of one's own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import launching
from vramplan import Hardware, Job, planner
from vramplan.frameworks.trl import history

MODEL = "Qwen/Qwen3-1.7B"
NAMED = f"model_name_or_path: {MODEL}\n"
FLAG = f"--model_name_or_path {MODEL}"
H100S = Hardware("H100-80GB", 8)


@pytest.fixture
def check(cli, tmp_path):
    def check_text(name, text, *arguments):
        (tmp_path / name).write_text(text)
        return cli("check", tmp_path / name, "--gpu", "H100-80GB", "--json", *arguments)

    return check_text


def test_the_older_spelling_of_dtype_is_judged_and_dates_the_file(check):
    checked = check("config.yaml", f"{NAMED}torch_dtype: bfloat16\noutput_dir: sft")

    assert (checked.status, checked.json["settings"]["dtype"]) == (0, "bfloat16")
    assert checked.json["versions"]["trl"] == {"version": "0.26.0", "source": "file"}
    assert any("From torch_dtype" in note and "trl 0.26" in note for note in checked.json["notes"])


@pytest.mark.parametrize(
    ("text", "trl", "settings"),
    [
        ("max_seq_length: 300", "0.19.0", {"max_length": 300, "gradient_checkpointing": False}),
        ("use_liger: true", "0.17.0", {"use_liger_kernel": True}),
        ("use_liger_loss: true\nloss_type: ipo", "0.27.0", {"use_liger_kernel": True}),
        ("max_prompt_length: 99\nmax_completion_length: 1", "0.28.0", {"longest_length": 100}),
        ("evaluation_strategy: steps", "0.19.0", {"per_device_eval_batch_size": 8}),
        (
            "max_prompt_length: 77\nuse_vllm: true",
            "0.25.0",
            {"max_prompt_length": 77, "vllm_mode": "server", "max_response_length": 256},
        ),
        ("vllm_device: auto\nuse_vllm: true", "0.17.0", {"use_kl_reference": True}),
    ],
)
def test_a_file_gets_the_defaults_of_the_newest_release_with_its_keys(check, text, trl, settings):
    fields = check("config.yaml", NAMED + text).json
    assert (fields["versions"]["trl"]["version"], fields["problems"]) == (trl, [])
    assert {name: fields["settings"][name] for name in settings} == settings


def test_the_users_version_wins_and_brings_its_own_defaults(check):
    fields = check("sft.yaml", f"{NAMED}torch_dtype: bfloat16", "--set", "trl_version=0.21").json
    assert fields["versions"]["trl"] == {"version": "0.21.0", "source": "user"}
    assert fields["settings"]["gradient_checkpointing"] is False


def test_an_installed_release_that_has_the_keys_is_kept(monkeypatch):
    monkeypatch.setattr(history, "installed", {"trl": "0.21.0"}.get)
    assert history.written_for("sft", ["torch_dtype"]) == {}
    assert history.written_for("sft", ["dtype"]) == {"trl_version": ((1, 20), ["dtype"])}


def test_a_key_that_transformers_dropped_dates_only_transformers(check):
    versions = check("sft.yaml", f"{NAMED}overwrite_output_dir: true").json["versions"]
    assert versions["transformers"] == {"version": "4.57.0", "source": "file"}
    assert versions["trl"]["source"] != "file"


def test_an_older_trl_grpo_ignores_the_dtype_that_a_program_of_ones_own_heeds(check):
    flags = f"{FLAG} --torch_dtype bfloat16 --max_prompt_length 64"
    assert check("a.sh", f"trl grpo {flags}").json["settings"]["dtype"] == "float32"
    assert check("b.sh", f"python grpo.py {flags}").json["settings"]["dtype"] == "bfloat16"


def test_a_qlora_dpo_run_of_an_older_release_that_ran_is_no_failure(check):
    text = """
        model_name_or_path: mistralai/Mistral-7B-Instruct-v0.3
        output_dir: dpo-out
        attn_implementation: flash_attention_2
        use_peft: true
        lora_r: 256
        lora_target_modules: all-linear
        load_in_4bit: true
        use_bnb_nested_quant: true
        bf16: true
        gradient_checkpointing: true
        per_device_train_batch_size: 12
        per_device_eval_batch_size: 4
        max_length: 1718
        torch_dtype: bfloat16
        max_prompt_length: 1292
    """
    assert check("config.yaml", text).json["label"] != "memory_failure"


@pytest.mark.parametrize(
    ("key", "status", "field"),
    [
        ("wandb_project: x", 0, "notes"),
        ("code_eval_test_batch_size: 3", 0, "notes"),
        ("max_lenght: 300", 1, "problems"),
        ("model_max_length: 32768", 3, "unmodelled"),
    ],
)
def test_an_unknown_key_is_weighed_by_its_name(check, key, status, field):
    checked = check("sft.yaml", NAMED + key)
    assert checked.status == status
    assert any(key.partition(":")[0] in line for line in checked.json[field])


def test_the_trl_command_fails_on_any_unknown_key(check):
    (problem,) = check("a.sh", f"trl sft {FLAG} --wandb_project x").json["problems"]
    assert "wandb_project is no field" in problem


@pytest.mark.parametrize(
    ("command", "kind", "gpus"),
    [
        (
            "accelerate launch --num_processes 8 train_grpo.py --use_vllm true --num_generations 8",
            "grpo",
            8,
        ),
        ("torchrun --nproc-per-node 2 --nnodes 2 train.py --num_generations 8", "grpo", 4),
        ("deepspeed --num_gpus 2 --num_nodes 2 run_dpo.py --max_seq_length 512", "dpo", 4),
        ("python -m torch.distributed.run --nproc_per_node=2 -m lab.sft", "sft", 2),
        ("CUDA_VISIBLE_DEVICES=0 python train.py --output_dir out/reward", "rm", 1),
    ],
)
def test_a_program_with_trls_flags_is_read_as_trl(check, command, kind, gpus):
    checked = check("a.sh", f"{command} {FLAG}\npython eval_dpo.py {FLAG}")
    assert checked.status in (0, 1)
    assert (checked.json["job"], checked.json["settings"]["gpu_count"]) == (kind, gpus)


def test_a_program_may_take_its_yaml_first(check, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"{NAMED}max_length: 300\nlearning_rate: 0.1")
    checked = check("a.sh", "accelerate launch run_sft.py recipe.yaml --max_steps=7")
    assert checked.json["settings"]["max_length"] == 300


def test_a_32b_model_at_20000_tokens_under_fsdp_fails_as_it_did(check):
    script = (
        "torchrun --nproc-per-node 8 my_sft.py --model_name_or_path Qwen/Qwen2.5-32B-Instruct "
        "--per_device_train_batch_size 1 --bf16 True --gradient_checkpointing True "
        "--fsdp 'full_shard auto_wrap' --max_length 20000"
    )
    assert check("a.sh", script).json["label"] == "memory_failure"


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("python run_clm.py --do_train --block_size 4096 --learning_rate 1", 2),
        ("python train_kto.py", 3),
        ("python train_sft.py --use_lora", 3),
    ],
)
def test_other_programs_get_no_verdict(check, command, status):
    assert check("a.sh", f"{command} {FLAG}").status == status


def test_a_bounded_setting_passes_only_while_its_room_is_left(check):
    text = f"{NAMED}dtype: bfloat16\nuse_peft: true\n"
    assert check("sft.yaml", f"{text}use_dora: true").status == 0
    assert check("sft.yaml", f"{text}lora_modules_to_save: lm_head").status == 3


FSDP_QLORA = f"{NAMED}use_peft: true\nload_in_4bit: true\nfsdp: full_shard auto_wrap\n"
FSDP1, STORAGE = "fsdp_config: {version: 1}\n", "bnb_4bit_quant_storage"


@pytest.mark.parametrize(
    ("text", "added"),
    [
        ("dtype: bfloat16", [f'{STORAGE}: "bfloat16"']),
        (FSDP1, ['dtype: "bfloat16"', f'{STORAGE}: "bfloat16"']),
        (f"{FSDP1}dtype: bfloat16\n{STORAGE}: float16", [f'{STORAGE}: "bfloat16"']),
        (f"torch_dtype: bfloat16\n{STORAGE}: uint8", [f'{STORAGE}: "bfloat16"']),
        ("max_seq_length: 300\ngradient_checkpointing: true", ['torch_dtype: "bfloat16"']),
    ],
)
def test_4_bit_weights_that_fsdp_cannot_shard_are_a_problem_with_a_fix(
    check, cli, tmp_path, text, added
):
    checked = check("sft.yaml", f"{FSDP_QLORA}{text}\n", "--gpus", "2")
    lines = checked.json["diff"].splitlines()[2:]

    assert (checked.status, len(checked.json["problems"])) == (1, 1)
    assert sorted(line[1:] for line in lines if line.startswith("+")) == sorted(added)
    subprocess.run(
        ["patch", tmp_path / "sft.yaml"], input=checked.json["diff"].encode(), check=True
    )
    assert cli("check", tmp_path / "sft.yaml", "--gpu", "H100-80GB", "--gpus", "2").status == 0


@pytest.mark.parametrize("text", ["torch_dtype: bfloat16", f"{FSDP1}{STORAGE}: float32"])
def test_4_bit_weights_in_the_others_type_are_sharded(check, text):
    assert check("sft.yaml", FSDP_QLORA + text, "--gpus", "2").status == 0


def test_fsdp_fails_on_8_bit_weights(check):
    checked = check("sft.yaml", FSDP_QLORA.replace("4bit", "8bit"), "--gpus", "2")
    assert "8-bit weights" in checked.json["problems"][0]
    assert checked.json["fix"]["strategy"] == "ddp"


def test_an_older_fsdp_that_wraps_no_layer_does_not_pass(check):
    text = f"{NAMED}torch_dtype: bfloat16\nfsdp: full_shard"
    assert check("sft.yaml", text, "--gpus", "2").status == 3
    assert check("sft.yaml", f"{text} auto_wrap", "--gpus", "2").status == 0


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("orpo_full.yaml", NAMED, "ORPO"),
        ("sft.yaml", f"model: {MODEL}\nlearning_rate: 0.1", "by `model`"),
        ("sft.yaml", f"{NAMED}micro_batch_size: 1", "sizes a pass"),
        ("a.sh", f"python tpo.py {FLAG} --use_peft", "starts tpo.py"),
    ],
)
def test_a_file_of_another_trainer_gets_no_verdict(check, name, text, reason):
    checked = check(name, text)
    assert checked.status == 3
    assert reason in checked.json["error"]


def test_a_recipe_whose_launcher_may_shard_it_says_so(check, tmp_path):
    def says_so():
        return any("accelerate_configs" in note for note in check("sft.yaml", NAMED).json["notes"])

    assert not says_so()
    (tmp_path / "accelerate_configs").mkdir()
    assert says_so()


def test_fsdp2_is_not_planned_where_no_field_asks_for_it():
    job = Job("sft", "Qwen/Qwen2.5-14B-Instruct", "trl", transformers_version="4.55")
    assert planner.suggest(job, H100S).best.tuned["strategy"] == "fsdp"


def older_flags(kind, trl):
    job = Job(kind, MODEL, "trl", trl_version=trl, transformers_version="4.48", dtype="bfloat16")
    own = {"use_vllm": True, "max_prompt_length": 64} if kind == "grpo" else {"max_length": 300}
    job = planner.suggest(job.replace(lora_rank=8, **own), H100S).tuned_job
    return launching.trial_overrides(job, H100S, Path("scratch"))


def test_an_older_release_is_given_its_own_keys():
    flags = set(older_flags("sft", "0.13"))
    assert flags >= {"--torch_dtype", "--max_seq_length", "--gradient_checkpointing"}
    assert flags.isdisjoint({"--dtype", "--max_length", "--pad_to_multiple_of"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_an_older_parser_accepts_them(kind, tmp_path):
    """OLDER_TRL is a PYTHONPATH with an older TRL and the packages of its time."""
    if not (path := os.environ.get("OLDER_TRL")):
        pytest.skip("OLDER_TRL is not set")

    def python(code, *arguments):
        code = f"import sys; sys.modules['kernels'] = None; {code}"  # Today's needs today's hub.
        command = [sys.executable, "-c", code, *arguments]
        env = os.environ | {"PYTHONPATH": path}
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    trl = python("from importlib.metadata import version; print(version('trl'))").stdout.strip()
    if kind == "grpo" and trl.startswith("0.13"):
        pytest.skip("this release has no GRPO")
    code = f"from trl.scripts.{kind} import make_parser; make_parser().parse_args_and_config()"
    parsed = python(code, *older_flags(kind, trl), "--dataset_name", "d", "--use_cpu")
    assert parsed.returncode == 0, parsed.stderr[-2000:]
