import shutil
import subprocess
from pathlib import Path

import pytest

from vramplan import planner
from vramplan.core.plan import Plan

EXAMPLE = (Path(__file__).parents[2] / "examples" / "train_grpo.sh").read_text()
FITTING = EXAMPLE.replace("utilization=0.8", "utilization=0.5")
A100 = ("--gpu", "A100-40GB")
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
QWEN = "Qwen/Qwen2.5-7B-Instruct"
DPO = f"""# A comment that must stay.
model_name_or_path: {QWEN}
dtype: bfloat16
use_peft: true
max_length: 4096
per_device_train_batch_size: 64  # pairs
"""
NEMO = f"""dpo: {{max_num_steps: 100}}
policy:
  model_name: {QWEN}
  train_global_batch_size: 128
  train_micro_batch_size: 16
  max_total_sequence_length: 2048
cluster: {{gpus_per_node: 8, num_nodes: 1}}
"""


def with_overrides(*overrides, script=FITTING):
    return script.replace('"$@"', " ".join([*overrides, '"$@"']))


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *options, name="train.sh"):
        if text is not None:
            Path(name).write_bytes(text.encode())
        return cli("check", name, *options)

    return run


def test_a_script_that_fits_passes_with_its_own_values_and_verls_defaults(check):
    done = check(FITTING, *A100, "--json")
    assert (done.status, done.json["problems"], done.json["fix"]) == (0, [], {})
    expected = {"max_model_len": 1024, "gpu_count": 4, "rollout_n": 4, "use_kl_reference": False}
    assert done.json["settings"].items() >= expected.items()
    assert done.json["stages"][done.json["limiting_stage"]] > 20_000


def test_what_a_script_leaves_out_is_verls_default_not_ours(check):
    script = f"python -m verl.trainer.main_ppo actor_rollout_ref.model.path={QWEN}"
    found = check(script, *A100, "--json").json
    expected = {"rollout_tp_size": 2, "ppo_mini_batch_size": 256, "max_model_len": 32768}
    assert (found["job"], found["gpu_count"]) == ("ppo", 8)
    assert found["settings"].items() >= expected.items()
    assert len(found["problems"]) == 4


def test_a_setting_is_also_read_from_the_engines_own_key(check):
    script = with_overrides(f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2")
    assert check(script, *A100, "--json").json["settings"]["sequence_parallel_size"] == 2


def test_a_script_saved_on_windows_reads_the_same(check):
    clean = check(FITTING, *A100, "--json").json
    assert (
        check("\ufeff" + FITTING.replace("\n", "\r\n"), *A100, "--json").json["settings"]
        == clean["settings"]
    )


@pytest.mark.parametrize(
    "launcher", ["ray job submit --no-wait -- python3", "srun -N1 uv run python", "A=1 exec $PY"]
)
def test_launchers_are_seen_through(check, launcher):
    assert check(FITTING.replace("python3", launcher), *A100).status == 0


@pytest.mark.skipif(shutil.which("patch") is None, reason="needs patch")
@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("train.sh", EXAMPLE, A100),
        ("train.sh", with_overrides(f"{ACTOR}.ppo_micro_batch_size_per_gpu=5"), A100),
        (
            "train.sh",
            with_overrides(f"{ACTOR}.use_kl_loss=True", f"{ROLLOUT}.load_format=dummy"),
            A100,
        ),
        ("train.sh", with_overrides("actor_rollout_ref.model.lora_rank=0"), ("--gpu", "RTX-5090")),
        (
            "train.sh",
            FITTING.replace("Qwen2.5-7B", "Qwen2.5-3B").replace("rollout.name", "rollout.mode"),
            A100,
        ),
        ("serve.sh", f"vllm serve {QWEN} \\\n  --gpu-memory-utilization=0.3 --port 80", A100),
        ("dpo.yaml", DPO, A100),
        (
            "dpo.sh",
            f"trl dpo --model_name_or_path {QWEN} --dtype bfloat16 --use_peft \\\n"
            "  --max_length 4096 --per_device_train_batch_size 64",
            A100,
        ),
        ("nemo.yaml", NEMO, ("--gpu", "A100-80GB")),
    ],
    ids=[
        "memory",
        "divisibility",
        "missing",
        "gpus",
        "repair",
        "vllm",
        "trl",
        "trl-script",
        "nemo",
    ],
)
def test_the_diff_applies_and_then_the_file_passes(check, name, text, options):
    failed = check(text, *options, "--json", name=name)
    assert failed.status == 1
    assert Path(name).read_text() == text
    subprocess.run(["patch", name], input=failed.json["diff"], text=True, check=True)
    fixed = check(None, *options, "--json", name=name)
    assert (fixed.status, fixed.json["problems"]) == (0, [])
    assert fixed.json["settings"].items() >= failed.json["fix"].items()
    assert fixed.json["settings"].get("train_batch_size") == failed.json["settings"].get(
        "train_batch_size"
    )


def test_where_no_tuning_helps_it_says_what_would(check):
    found = check(DPO.replace("bfloat16", "float32"), *A100, "--json", name="dpo.yaml").json
    assert found["fix"] == {}
    assert any("dtype=bfloat16" in way for way in found["ways_out"])


def test_a_failure_that_rests_on_capped_lengths_says_so(check):
    script = with_overrides("data.max_response_length=8192", f"{ROLLOUT}.max_model_len=8704")
    failed = check(script, *A100, "--json")
    assert failed.status == 1
    assert any("at their cap" in note for note in failed.json["notes"])
    lengths = ("--set", "mean_prompt_length=100", "--set", "mean_response_length=200")
    assert check(script, *A100, *lengths).status == 0


def test_the_fix_is_shown_where_the_file_says_it(check):
    shown = check(EXAMPLE, *A100).stdout
    assert (
        f"-    {ROLLOUT}.gpu_memory_utilization=0.8\n+    {ROLLOUT}.gpu_memory_utilization=0."
        in shown
    )


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        (f"{ACTOR}.ppo_micro_batch_size_per_gpu=5", "must divide the 32 sequences"),
        (f"{ROLLOUT}.tensor_model_parallel_size=3", "must divide the GPU count"),
        (f"{ACTOR}.ppo_mini_batch_size=128", "above train_batch_size"),
        (f"{ACTOR}.ppo_micro_batch_size=16", "beside"),
        (f"{ROLLOUT}.expert_parallel_size=8", "experts split over all the GPUs"),
        (f"{ROLLOUT}.max_model_len=99999", "above the model's context"),
        (f"{ROLLOUT}.log_prob_use_dynamic_bsz=True", "must equal"),
        (f"+{ROLLOUT}.enforce_eager=True", "Drop the +"),
        ("\\ ", "stray space"),
    ],
)
def test_a_rule_that_verl_would_trip_over_fails_the_gate(check, override, problem):
    done = check(with_overrides(override), *A100, "--json")
    assert done.status == 1
    assert any(problem in each for each in done.json["problems"])


def test_settings_that_are_not_modelled_are_listed(check):
    extra = ["actor_rollout_ref.model.use_liger=True", f"{ACTOR}.fsdp_config.fsdp_size=-1"]
    done = check(
        with_overrides(*extra, f"+{ROLLOUT}.engine_kwargs.vllm.swap_space=4"), *A100, "--json"
    )
    assert done.json["unmodelled"] == [extra[0], f"{ROLLOUT}.engine_kwargs.vllm.swap_space=4"]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (with_overrides(f"{ROLLOUT}.name=trtllm"), "trtllm"),
        (with_overrides("model_engine=veomni"), "veomni"),
        ("python -m sglang.launch_server --model-path m", "sglang"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_is_not_modelled_gets_a_reason_and_no_verdict(check, script, reason):
    done = check(script, *A100, "--json")
    assert (done.status, list(done.json)) == (3, ["error"])
    assert reason in done.stderr


def test_every_open_value_is_named_with_how_to_give_it(check):
    script = with_overrides(
        f"{ROLLOUT}.n=$SAMPLES",
        "trainer.nnodes=$(cat hosts | wc -l)",
        "actor_rollout_ref.model.path=$1",
    )
    refused = check(script, *A100)
    assert refused.status == 2
    for way in ("--env SAMPLES=", "--set rollout_n=", "--gpus", "--model"):
        assert way in refused.stderr
    done = check(script, *A100, "--env", "SAMPLES=2", "--gpus", "4", "--model", QWEN, "--json")
    assert (done.status, done.json["settings"]["rollout_n"]) == (0, 2)


def test_a_sweep_asks_which_of_its_values_to_judge(check):
    script = FITTING.replace("python3", "for n in 2 4; do python3") + "done"
    script = with_overrides(f"{ROLLOUT}.n=$n", script=script)
    assert "2 or 4" in check(script, *A100).stderr
    assert check(script, *A100, "--set", "rollout_n=2").status == 0


@pytest.mark.parametrize(
    ("name", "text", "options", "cause"),
    [
        ("absent.sh", None, A100, "Cannot read"),
        ("empty.sh", "", A100, "starts nothing"),
        ("list.yaml", "- 1", A100, "holds no settings"),
        ("train.py", "import verl", A100, "is a program"),
        ("train.sh", FITTING, (*A100, "--for", "trl"), "is for verl"),
        ("train.sh", FITTING, (*A100, "--env", "MODEL=/absent/qwen"), "--model"),
        ("train.sh", with_overrides(f"{ROLLOUT}.gpu_memory_utilization=abc"), A100, "'abc'"),
        ("train.sh", FITTING, (*A100, "--out", "train.sh"), "--overwrite"),
    ],
    ids=range(8),
)
def test_bad_input_gets_its_cause(check, name, text, options, cause):
    done = check(text, *options, name=name)
    assert done.status == 2
    assert cause in done.stderr


def test_sbatch_lines_describe_the_target(check):
    script = FITTING.replace("gpu:4", "gpu:h200:4")
    assert check(script, "--out", "plan.yaml").status == 0
    hardware = Plan.load("plan.yaml").hardware
    assert (hardware.card.name[:4], hardware.cpus, hardware.host_memory_mib) == (
        "H200",
        64,
        480 * 1024,
    )


def test_several_cards_and_the_fewest_gpus(check):
    found = check(FITTING, "--gpu", "A10G", "--gpu", "H200", "--gpus", "auto", "--json").json
    assert (found["gpu"][:4], found["gpu_count"], len(found["cards"])) == ("H200", 1, 2)


def test_the_plan_keeps_the_job_and_leaves_the_tunables_to_the_probe(check):
    script = with_overrides(
        "algorithm.adv_estimator=rloo", f"{ROLLOUT}.enforce_eager=True", script=EXAMPLE
    )
    assert (
        check(script, *A100, "--set", "optimizer_offload=false", "--out", "plan.yaml").status == 1
    )
    plan = Plan.load("plan.yaml")
    kept = {"ppo_mini_batch_size": 32, "adv_estimator": "rloo", "enforce_eager": True}
    assert plan.job.given.items() >= (kept | {"optimizer_offload": False}).items()
    tunings = planner.tunings(plan.base_job, plan.hardware)
    for name in ("actor_micro_batch", "vllm_gpu_memory_utilization", "parameter_offload"):
        assert len({tuning[name] for tuning in tunings}) > 1
    assert check(None, name="plan.yaml").status == 0


def test_a_trl_plan_keeps_the_effective_batch(check):
    check(DPO, *A100, "--gpus", "2", "--out", "plan.yaml", name="dpo.yaml")
    settings = Plan.load("plan.yaml").settings
    assert settings["actor_micro_batch"] < 64
    assert settings["actor_micro_batch"] * settings["gradient_accumulation_steps"] == 64


@pytest.mark.skipif(shutil.which("patch") is None, reason="needs patch")
def test_a_plan_is_judged_on_other_hardware_and_fixed_in_place(check):
    check(FITTING, "--gpu", "H200", "--out", "plan.yaml")
    failed = check(None, *A100, "--json", name="plan.yaml")
    assert failed.status == 1
    subprocess.run(["patch", "plan.yaml"], input=failed.json["diff"], text=True, check=True)
    assert check(None, *A100, name="plan.yaml").status == 0


@pytest.mark.parametrize(
    ("devices", "status"), [("", 3), ("CUDA_VISIBLE_DEVICES=3", 3), ("CUDA_VISIBLE_DEVICES=7", 0)]
)
@pytest.mark.parametrize("server", ["vllm serve", "python -m sglang.launch_server --model-path"])
def test_a_server_that_may_share_the_gpus_withholds_approval(check, server, devices, status):
    script = f"{devices} {server} {QWEN} &\nexport CUDA_VISIBLE_DEVICES=0,1,2,3\n{FITTING}"
    assert check(script, *A100).status == status


def test_too_few_visible_gpus_are_named(check):
    notes = check(f"export CUDA_VISIBLE_DEVICES=0\n{FITTING}", *A100, "--json").json["notes"]
    assert "CUDA_VISIBLE_DEVICES shows it 1" in notes[0]


def test_an_override_written_as_a_flag_is_refused(check):
    done = check(with_overrides("--data.train_batch_size=8"), *A100, "--json")
    assert done.status == 1
    assert "Hydra refuses the argument '--data" in done.json["problems"][0]


@pytest.mark.parametrize(("prefix", "count"), [("", 1), ("+", 0)])
def test_nemo_rl_takes_a_new_key_only_with_a_plus(check, prefix, count):
    Path("dpo.yaml").write_text(NEMO)
    script = f"python examples/run_dpo.py --config dpo.yaml {prefix}cluster.gpu_per_node=4"
    problems = check(script, *A100, "--json").json["problems"]
    assert sum("refuses cluster.gpu_per_node" in each for each in problems) == count


def test_megatron_by_its_strategy_alone_is_mended_with_its_engine(check):
    done = check(with_overrides(f"{ACTOR}.strategy=megatron"), "--gpu", "H200", "--json")
    assert done.status == 1
    assert "model_engine=megatron" in done.json["diff"]


def test_an_engine_too_short_for_the_caps_is_named(check):
    notes = check(with_overrides(f"{ROLLOUT}.max_model_len=64"), *A100, "--json").json["notes"]
    assert any("below the two caps" in note for note in notes)
