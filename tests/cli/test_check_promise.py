"""Status 0 says that the job will run as written, and fit."""

import subprocess
from pathlib import Path

import pytest

EXAMPLE = (Path(__file__).parents[2] / "examples" / "train_grpo.sh").read_text()
FITTING = EXAMPLE.replace("utilization=0.8", "utilization=0.5")
A100 = ("--gpu", "A100-40GB", "--json")
DPO = """model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16
use_peft: true
max_length: 4096
per_device_train_batch_size: 16
"""
LAST_LINE = '    "$@"'


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *options, name="train.sh"):
        if text is not None:
            Path(name).write_bytes(text.encode())
        return cli("check", name, *options)

    return run


@pytest.mark.parametrize(
    "slip",
    [
        "    # trainer.val_before_train=False \\\n",
        "\n",
        "    data.seed=1 \\ \n",
        "    data.seed=1\n",
    ],
)
def test_a_command_that_ends_early_does_not_pass(check, slip):
    rest = "    actor_rollout_ref.model.enable_gradient_checkpointing=False \\\n"
    done = check(FITTING.replace(LAST_LINE, slip + rest + LAST_LINE), *A100)
    assert done.status in (1, 2)
    assert "ends early" in str(done.json)


def test_a_comment_after_the_last_argument_is_harmless(check):
    script = FITTING.partition(LAST_LINE)[0] + "    # trainer.val_before_train=False\n"
    assert check(script, *A100).status == 0


@pytest.mark.parametrize(("text", "name"), [(EXAMPLE, "train.sh"), (DPO, "dpo.yaml")])
def test_the_diff_of_a_file_saved_on_windows_applies(check, text, name):
    done = check(text.replace("\n", "\r\n"), *A100, name=name)
    assert any("CRLF" in each for each in done.json["problems"]) == (name == "train.sh")
    subprocess.run(["patch", "-p0"], input=done.json["diff"].encode(), check=True)
    assert check(None, *A100, name=name).status == 0


def test_a_blank_before_an_assignments_sign_does_not_pass(check):
    done = check(FITTING.replace("PROMPT_TOKENS=512", "PROMPT_TOKENS=512\nSEED = 1", 1), *A100)
    assert done.status == 1
    assert "takes `SEED` for a command" in done.json["problems"][0]


def test_crlf_alone_does_not_pass(check):
    assert check(FITTING.replace("\n", "\r\n"), *A100).status == 1


def test_a_script_that_looks_for_an_npu_finds_none(check):
    asks = "DEVICE=$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)\n"
    asks += 'if [ "$DEVICE" = gpu ]; then U=0.5; else U=0.3; fi\n'
    done = check(asks + EXAMPLE.replace("utilization=0.8", "utilization=$U"), *A100)
    assert done.json["settings"]["vllm_gpu_memory_utilization"] == 0.5


@pytest.mark.parametrize(
    ("tool", "name", "text"),
    [
        ("axolotl", "a.yaml", "base_model: Qwen/Qwen3-8B\nsequence_len: 2048\nbf16: auto\n"),
        ("axolotl", "a.sh", "accelerate launch -m axolotl.cli.train a.yaml"),
        ("ms-swift", "a.sh", "swift sft --model Qwen/Qwen3-8B --per_device_train_batch_size 1"),
        ("ms-swift", "a.yaml", "model: Qwen/Qwen3-8B\ntuner_type: lora\nmax_length: 2048\n"),
        ("OpenRLHF", "a.sh", "deepspeed --module openrlhf.cli.train_sft --max_len 2048"),
        ("EasyR1", "a.sh", "python3 -m verl.trainer.main config=examples/config.yaml"),
        ("EasyR1", "a.yaml", "algorithm: {adv_estimator: grpo}\nworker: {actor: {}}\n"),
    ],
)
def test_another_tools_file_is_named_and_not_judged(check, tool, name, text):
    done = check(text, *A100, name=name)
    assert done.status == 3
    assert tool in done.json["error"]


def test_a_setting_that_is_not_modelled_and_may_not_fit_gives_status_3(check):
    done = check("vllm serve Qwen/Qwen3-8B --kv-cache-memory-bytes 90G", "--gpu", "H100", "--json")
    assert (done.status, done.json["fits"]) == (3, False)
    assert "kv-cache-memory-bytes" in done.json["error"]


@pytest.mark.parametrize(
    ("text", "name", "options"),
    [(DPO, "dpo.yaml", ()), (FITTING, "train.sh", ("--set", "actor_micro_batch=32"))],
)
def test_a_failure_at_the_cap_says_up_to_which_length_it_fits(check, text, name, options):
    done = check(text, *A100, *options, name=name)
    assert done.status == 1
    assert "at their cap" in " ".join(done.json["notes"])

    def status(factor):
        lengths = done.json["fits_up_to"].items()
        flags = [f"--set={key}={round(factor * tokens)}" for key, tokens in lengths]
        return check(None, *A100, *options, *flags, name=name).status

    assert (status(1), status(1.15)) == (0, 1)


def test_where_nothing_fits_the_stage_that_blocks_is_named(cli):
    done = cli("suggest", "grpo", "--model", "Qwen/Qwen2.5-32B-Instruct", "--gpus", "4", *A100)
    assert done.status == 1
    assert done.json["notes"][0].startswith("What blocks it is ")
    assert "startup" not in done.json["notes"][0]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--enable-lora", 0),
        ("--enable-lora --max-loras 32 --max-lora-rank 256", 3),
        ("--cpu-offload-gb 4 --no-enable-lora", 0),
        ("--speculative-config x", 3),
    ],
)
def test_a_servers_unmodelled_flags_are_held_against_its_pool(check, flags, status):
    assert check(f"vllm serve Qwen/Qwen2.5-7B-Instruct {flags}", *A100).status == status
