import json

import pytest
import yaml

from tests import launching
from vramplan import Hardware, Job
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.frameworks.trainer.batch import pin_batch
from vramplan.frameworks.trl import read as trl
from vramplan.frameworks.trl.memory import footprint

QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
MODEL = f"model_name_or_path: {QWEN}\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="config.yaml", **arguments):
        path = tmp_path / name
        path.write_text(MODEL + text)
        return trl.read(path, **arguments)

    return read_text


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dpo", {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 32}),
        ("dpo", {"strategy": "fsdp2", "parameter_offload": True, "train_batch_size": 128}),
        ("rm", {"lora_rank": 8, "lora_target_modules": "all-linear", "quantization": "nf4"}),
        ("sft", {"strategy": "zero3", "optimizer_offload": True, "dtype": "bf16"}),
        ("sft", {"gradient_checkpointing": False, "max_length": 300, "optim": "sgd"}),
        ("grpo", {"use_vllm": True, "train_batch_size": 16, "beta": 0.1, "rollout_tp_size": 2}),
    ],
)
def test_what_is_written_reads_back_as_the_same_memory(kind, settings, tmp_path):
    hardware, path = Hardware("A100-80GB", 4), tmp_path / f"{kind}.yaml"
    job = pin_batch(Job(kind, QWEN, "trl", **settings), hardware)
    path.write_text(yaml.safe_dump(launching.config(job, hardware)))

    reading = trl.read(path, {})

    assert (reading.kind, reading.problems, reading.unresolved) == (kind, [], {})
    again = Job(kind, reading.model, "trl", **reading.settings)
    assert footprint(again, hardware).terms == footprint(job, hardware).terms


@pytest.mark.parametrize(
    ("text", "name", "kind"),
    [
        ("num_generations: 4", "dpo.yaml", "grpo"),
        ("packing: true", "config.yaml", "sft"),
        ("beta: 0.1\nmax_length: 512", "config.yaml", "dpo"),
        ("output_dir: runs/qwen-reward", "config.yaml", "rm"),
        ("max_length: 512", "train_sft.yaml", "sft"),
    ],
)
def test_the_trainer_is_told_by_fields_then_by_names(read, text, name, kind):
    assert read(text, name).kind == kind


def test_an_unnamed_trainer_is_judged_as_dpo_and_says_so(read):
    reading = read("max_length: 512")
    assert reading.kind == "dpo"
    assert "judged as DPO" in reading.notes[0]


def test_flags_and_loading_arguments_win(read):
    text = "dtype: float32\nmodel_init_kwargs: {dtype: bfloat16}\nper_device_train_batch_size: 2"
    settings = read(text, overrides={"per_device_train_batch_size": 4}).settings
    assert (settings["dtype"], settings["actor_micro_batch"]) == ("bfloat16", 4)


def test_a_rank_without_use_peft_trains_every_weight(read):
    assert "lora_rank" not in read("lora_r: 64").settings
    assert read("use_peft: true").settings["lora_rank"] == 16


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("per_device_train_batchsize: 2", "Did you mean per_device_train_batch_size"),
        ("sync_ref_model: true\nprecompute_ref_log_probs: true", "sync_ref_model does not go"),
        ("num_generations: 4\nauto_find_batch_size: true", "refuses auto_find_batch_size"),
        ("use_vllm: true\ntop_p: 0.9", "needs top_k"),
        ("use_peft: true\nlora_target_modules: [q_proj, lm_head]", "take lm_head out"),
        ("save_strategy: no", "bare no"),
    ],
)
def test_rules_that_trl_would_trip_over(read, text, said):
    (problem,) = read(text).problems
    assert said in problem


@pytest.mark.parametrize(
    "text",
    [
        "use_lora: true",
        "desirable_weight: 1.0",
        "fsdp: shard_grad_op",
        "deepspeed: {zero_optimization: {stage: 0}}",
        "max_tool_calling_iterations: 3",
    ],
)
def test_what_is_not_modelled_gets_no_verdict(read, text):
    with pytest.raises(CannotJudgeError):
        read(text)


def test_ignored_memory_settings_are_named(read):
    reading = read("use_dora: true\noptim: galore_adamw\nmodel_init_kwargs: {use_kernels: true}")
    assert reading.unmodelled == [
        "use_dora=True",
        "optim=galore_adamw",
        "model_init_kwargs.use_kernels=True",
    ]


def test_sharding_comes_from_the_files_that_the_config_names(read, tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    (tmp_path / "accelerate.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 4\nfsdp_config: {fsdp_version: 2}"
    )

    assert read("deepspeed: ds.json").settings["optimizer_offload"] is True
    sharded = read("accelerate_config: accelerate.yaml")
    assert (sharded.settings["strategy"], sharded.gpu_count) == ("fsdp2", 4)
    assert sharded.settings["sync_each_batch"] is False
    assert read("accelerate_config: zero2").settings["strategy"] == "zero2"
    assert "gone.json" in read("deepspeed: gone.json").unresolved["strategy"]


def test_the_users_deepspeed_config_is_replaced_only_for_another_layout(read):
    job = Job("dpo", QWEN, **read("accelerate_config: zero2").settings)
    hardware = Hardware("A100-80GB", 8)
    assert "deepspeed" not in launching.config(job, hardware)
    assert "deepspeed" in launching.config(job.replace(optimizer_offload=True), hardware)


def test_checkpointing_is_on_in_one_place_only(read):
    fsdp = "fsdp: true\nfsdp_config: {activation_checkpointing: true}\n"
    assert "in one of them" in read(fsdp).problems[0]
    job = Job("dpo", QWEN, **read(f"{fsdp}gradient_checkpointing: false").settings)
    assert job.settings.gradient_checkpointing
    assert "true" not in launching.overrides(job, Hardware("A100-80GB", 8))


def test_a_null_length_is_asked_for(read):
    assert "max_length" in read("max_length: null").unresolved


@pytest.mark.parametrize(
    "text",
    [
        "per_device_train_batch_size: many",
        "use_peft: maybe",
        "model_init_kwargs: [1]",
        "deepspeed: '{broken'",
        "max_steps: {a: 1}",
    ],
)
def test_a_bad_value_is_named(read, text):
    with pytest.raises(InputError, match=text.partition(":")[0]):
        read(text)


def test_another_kind_of_yaml_is_refused(tmp_path):
    path = tmp_path / "accelerate.yaml"
    path.write_text("debug: false\ndistributed_type: MULTI_GPU\nuse_cpu: false")
    with pytest.raises(InputError, match="no TRL config"):
        trl.read(path, {})


def test_options_that_are_not_modelled_are_listed_in_the_files_order(read):
    names = ["rope_scaling", "device_map", "max_memory", "offload_folder", "tp_plan", "gguf_file"]
    reading = read(yaml.safe_dump({"model_init_kwargs": dict.fromkeys(names, 1)}, sort_keys=False))
    assert reading.unmodelled == [f"model_init_kwargs.{name}=1" for name in names]
