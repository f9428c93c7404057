"""What vramplan writes for TRL goes through TRL's own parser and scripts."""

import dataclasses
import importlib
import json
import shlex

import pytest
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st

import vramplan
from tests import launching
from vramplan import Hardware, Job
from vramplan.core.errors import InputError
from vramplan.devices import local_hardware
from vramplan.frameworks.trainer.batch import pin_batch
from vramplan.frameworks.trl.fields import fields_by_kind
from vramplan.frameworks.trl.settings import COMMANDS

pytestmark = pytest.mark.slow

QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
A100S = Hardware("A100-80GB", 4)
PAIRS = [{"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": " no"} for n in range(16)]
ROWS = {
    "dpo": PAIRS,
    "rm": PAIRS,
    "sft": [{"text": row["prompt"] + row["chosen"]} for row in PAIRS],
    "grpo": [{"prompt": row["prompt"]} for row in PAIRS],
}
SMALL = {
    "dpo": {"max_length": 32, "train_batch_size": 4},
    "rm": {"max_length": 32, "train_batch_size": 4, "lora_rank": 4},
    "sft": {"max_length": 32, "train_batch_size": 4},
    "grpo": {
        "max_prompt_length": 8,
        "max_response_length": 8,
        "rollout_n": 2,
        "train_batch_size": 2,
    },
}


def script(kind):
    return importlib.import_module(f"trl.scripts.{COMMANDS[kind]}")


def own_config(kind, folder):
    """What a user keeps in a YAML of their own."""
    data = folder / "data"
    data.mkdir()
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, ROWS[kind])))
    rewards = {"reward_funcs": [f"{__name__}.reward_length"]} if kind == "grpo" else {}
    return {"dataset_name": str(data), "output_dir": str(folder / "real-output"), **rewards}


def reward_length(completions, **_):
    return [float(len(set(text))) for text in completions]


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the script that `trl dpo` runs; gives the log."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)

    def run(kind, config, flags=()):
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump(config))
        module = script(kind)
        module.main(*module.make_parser().parse_args_and_config(["--config", str(path), *flags]))
        log = tmp_path / "log"
        log.write_text(capsys.readouterr().out)
        return log

    return run


def parsed(kind, flags):
    """Without building the dataclasses, which would want GPUs and DeepSpeed."""
    namespace, unknown = script(kind).make_parser().parse_known_args(flags)
    assert unknown == []
    return namespace


@pytest.mark.parametrize("kind", COMMANDS)
def test_the_suggested_yaml_trains_for_two_steps(kind, tiny_model, tmp_path, train):
    cpu = local_hardware("cpu", memory_mib=4096)
    job = Job(kind, tiny_model, "trl", total_training_steps=2, bf16=False, **SMALL[kind])
    written = launching.config(vramplan.suggest(job, cpu).tuned_job, cpu)

    train(kind, own_config(kind, tmp_path) | written)

    state = tmp_path / "real-output" / "checkpoint-2" / "trainer_state.json"
    assert json.loads(state.read_text())["global_step"] == 2
    assert written["per_device_train_batch_size"] * written["gradient_accumulation_steps"] == 4


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_trial_wins_over_the_users_config_and_leaves_nothing(kind, tiny_model, tmp_path, train):
    cpu, scratch = local_hardware("cpu"), tmp_path / "scratch"
    job = Job(kind, tiny_model, "trl", actor_micro_batch=2, bf16=False, **SMALL[kind])
    users = own_config(kind, tmp_path) | {
        "per_device_train_batch_size": 1,
        "num_train_epochs": 50,
        "save_steps": 1,
        "eval_strategy": "steps",
        "report_to": "wandb",
    }

    log = train(kind, users, launching.trial_overrides(job, cpu, scratch))

    assert launching.trial_doubt(job, log, scratch) is None
    assert not parsed(
        kind, ["--push_to_hub", *launching.trial_overrides(job, cpu, scratch)]
    ).push_to_hub
    assert not (tmp_path / "real-output").exists()
    assert not list(scratch.glob("*/checkpoint-*"))
    if kind == "grpo":
        assert "'completions/min_length': '8'" in log.read_text()
    else:
        rows = 4 if kind == "sft" else 8
        assert f"'num_input_tokens_seen': {rows * 32}," in log.read_text()


def test_a_run_that_ignored_the_trial_is_doubted(tiny_model, tmp_path, train):
    cpu, scratch = local_hardware("cpu"), tmp_path / "scratch"
    job = Job("dpo", tiny_model, actor_micro_batch=4, bf16=False, **SMALL["dpo"])
    flags = launching.trial_overrides(job, cpu, scratch)

    log = train("dpo", own_config("dpo", tmp_path), [*flags, "--per_device_train_batch_size", "1"])

    assert "fewer than one pass of 8 rows" in launching.trial_doubt(job, log, scratch)
    assert "never reached it" in launching.trial_doubt(job, log, tmp_path / "unused")
    log.write_text(log.read_text().splitlines()[0])
    assert "training steps, where the trial asked for 2" in launching.trial_doubt(job, log, scratch)


@pytest.mark.skipif(
    not transformers.__version__.startswith("5.27."), reason="the table has 5.27's fields"
)
@pytest.mark.parametrize("kind", COMMANDS)
def test_the_table_of_fields_is_trls_own(kind):
    classes = script(kind).make_parser().dataclass_types
    fields = {field.name for each in classes for field in dataclasses.fields(each) if field.init}
    assert fields_by_kind()[kind] == fields


def test_fsdp_flags_reach_accelerate_as_meant(tmp_path):
    job = Job("sft", QWEN, strategy="fsdp2", parameter_offload=True, bf16=False)
    flags = [*launching.overrides(job, A100S), "--use_cpu", "--output_dir", str(tmp_path)]

    _, arguments, *_ = script("sft").make_parser().parse_args_and_config(flags)

    assert arguments.fsdp_plugin_args["fsdp_version"] == 2
    assert arguments.fsdp_plugin_args["cpu_offload"] is True
    assert arguments.accelerator_config.gradient_accumulation_kwargs == {"sync_each_batch": True}


def test_zero_and_qlora_flags_parse():
    job = Job("rm", QWEN, strategy="zero3", optimizer_offload=True, quantization="nf4", lora_r=8)
    flags = parsed("rm", launching.overrides(job, A100S))
    zero = json.loads(flags.deepspeed)["zero_optimization"]
    assert (zero["stage"], zero["offload_optimizer"]) == (3, {"device": "cpu"})
    assert (flags.load_in_4bit, flags.lora_r, flags.lora_task_type) == (True, 8, "SEQ_CLS")


def test_adapters_on_experts_get_no_dropout():
    job = Job("sft", "Qwen/Qwen3-30B-A3B", lora_rank=8, lora_target_modules="all-linear")
    assert parsed("sft", launching.overrides(job, A100S)).lora_dropout == 0


def test_a_colocated_engine_gets_a_length_and_keeps_its_generation_batch():
    job = Job("grpo", QWEN, "trl", use_vllm=True, actor_micro_batch=4, steps_per_generation=6)
    smaller = pin_batch(job, A100S).replace(actor_micro_batch=2)
    flags = parsed("grpo", launching.overrides(smaller, A100S))
    assert (flags.generation_batch_size, flags.steps_per_generation) == (4 * 4 * 6, None)
    assert (flags.gradient_accumulation_steps, flags.vllm_max_model_length) == (2, 1024)


def test_what_changes_the_result_is_written_only_where_given():
    assert not {"dtype", "max_length", "max_steps", "bf16", "use_peft"} & set(
        launching.config(vramplan.suggest(Job("dpo", QWEN), A100S).tuned_job, A100S)
    )
    assert launching.config(Job("dpo", QWEN), Hardware("T4"))["fp16"] is True


@given(batch=st.integers(1, 96), gpus=st.integers(1, 8), kind=st.sampled_from(["dpo", "sft"]))
def test_accumulation_keeps_the_effective_batch(batch, gpus, kind):
    hardware = Hardware("A10G", gpus)
    plan = vramplan.suggest(Job(kind, QWEN, train_batch_size=batch * gpus), hardware)
    written = launching.config(plan.tuned_job, hardware)
    assert written["per_device_train_batch_size"] * written["gradient_accumulation_steps"] == batch


def test_the_launch_text_survives_the_shell():
    shape = Job("dpo", QWEN).shape
    job = Job("dpo", "my models/it's $HOME", shape=shape, strategy="zero2")
    words = shlex.split(launching.launch_text(job, A100S).replace("\\\n", ""), comments=True)
    assert words[:6] == ["trl", "dpo", "--config", "dpo.yaml", "--nproc_per_node", "4"]
    assert words[6:] == launching.overrides(job, A100S)
    with pytest.raises(InputError, match="as a flag"):
        launching.overrides(Job("dpo", "--push_to_hub", shape=shape), A100S)
