"""`check` on LLaMA-Factory's YAML files and commands."""

import json
import subprocess

import pytest

from tests.frameworks.llama_factory import oracle
from vramplan.frameworks.llama_factory import history

MODEL = "Qwen/Qwen3-1.7B"
NAMED = f"model_name_or_path: {MODEL}\ntemplate: qwen3\ndataset: identity\ndo_train: true\n"
SMALL = f"{NAMED}bf16: true\nper_device_train_batch_size: 1\n"
V1 = f"model: {MODEL}\nmodel_class: llm\ntrain_dataset: data.yaml\n"
FLAGS = f"--model_name_or_path {MODEL} --cutoff_len 300"
TRAIN = "llamafactory-cli train own.yaml"


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(history, "installed", {}.get)
    (tmp_path / "own.yaml").write_text(SMALL)
    (tmp_path / "z3.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))

    def check_text(name, text, *arguments, gpu="H100-80GB"):
        (tmp_path / name).write_text(f"{text}\n")
        return cli("check", name, "--gpu", gpu, "--json", *arguments)

    return check_text


def test_an_8b_qlora_fits_in_24_gib(check):
    text = """
        model_name_or_path: Qwen/Qwen3-8B
        stage: sft
        finetuning_type: lora
        lora_rank: 8
        quantization_bit: 4
        cutoff_len: 2048
        per_device_train_batch_size: 1
        output_dir: saves/sft
    """
    checked = check("config.yaml", text)
    assert (checked.status, checked.json["framework"]) == (0, "llama-factory")
    assert checked.json["peak_mib"] <= 24576


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("", {"lora_rank": 8, "max_length": 2048, "actor_micro_batch": 8, "bf16": False}),
        ("finetuning_type: full\nlora_rank: 64", {"lora_rank": 0}),
        ("finetuning_type: freeze", {"freeze_trainable_layers": 2}),
        ("finetuning_type: freeze\nuse_llama_pro: true", {"freeze_trainable_layers": -2}),
        ("lora_target: q_proj, v_proj", {"lora_target_modules": ["q_proj", "v_proj"]}),
        ("resize_vocab: true", {"lora_modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gradient_checkpointing: false", {"gradient_checkpointing": True}),
        ("disable_gradient_checkpointing: true", {"gradient_checkpointing": False}),
        ("max_length: 99", {"max_length": 2048}),
        ("stage: pt", {"packing": True}),
        ("neat_packing: true\nflash_attn: disabled", {"attn_implementation": "eager"}),
        ("val_size: 0.1\neval_strategy: steps", {"per_device_eval_batch_size": 8}),
        ("quantization_bit: 4", {"quantization": "nf4", "double_quant": True}),
        ("deepspeed: z3.json", {"strategy": "zero3"}),
        ("visual_inputs: false", {"llamafactory_version": "0.8.3", "max_length": 1024}),
        (
            "quantization_bit: 8\nquantization_method: bitsandbytes",
            {"quantization": "int8", "transformers_version": "4.49.0", "optim": "adamw_torch"},
        ),
    ],
)
def test_a_file_is_read_with_llama_factorys_defaults(check, text, settings):
    fields = check("config.yaml", NAMED + text).json
    assert {name: fields["settings"][name] for name in settings} == settings
    assert fields["problems"] == []


@pytest.mark.parametrize(
    ("command", "gpus"),
    [
        (f"{TRAIN} stage=dpo cutoff_len=300 $EXTRA\nllamafactory-cli export merge.yaml", 1),
        ("CUDA_VISIBLE_DEVICES=0,1 lmf train own.yaml stage=dpo cutoff_len=300", 2),
        (f"export NNODES=2\nNPROC_PER_NODE=4 {TRAIN} stage=dpo cutoff_len=300", 8),
        ("torchrun --nproc_per_node 4 src/train.py own.yaml stage=dpo cutoff_len=300", 4),
        (
            f"deepspeed --num_gpus 2 src/train.py --stage dpo {FLAGS}",
            2,
        ),
        (
            f"python -m llamafactory.cli train --stage=dpo {FLAGS}",
            1,
        ),
    ],
)
def test_each_way_to_start_it_is_read(check, command, gpus):
    fields = check("a.sh", command).json
    assert (fields["framework"], fields["job"]) == ("llama-factory", "dpo")
    assert (fields["settings"]["max_length"], fields["settings"]["gpu_count"]) == (300, gpus)


@pytest.mark.parametrize("word", ["cutoff_len=$L", "stage=$S", "finetuning_type=$T", "$(cat more)"])
def test_a_value_that_is_not_known_gets_no_verdict(check, word):
    assert check("a.sh", f"{TRAIN} {word}").status == 2


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("c.yaml", f"model_name_or_path: {MODEL}\ntemplate: qwen3", "chat"),
        ("c.yaml", f"model_name_or_path: {MODEL}\ntemplate: qwen3\nexport_dir: out", "exports"),
        ("c.yaml", NAMED.replace("do_train", "do_predict"), "evaluates"),
        ("c.yaml", f"{NAMED}stage: kto", "kto"),
        ("c.yaml", f"{NAMED}finetuning_type: oft", "OFT"),
        ("c.yaml", f"{NAMED}use_unsloth: true", "Unsloth"),
        ("c.yaml", f"{NAMED}tensor_model_parallel_size: 2", "Megatron"),
        ("c.yaml", f"{SMALL}sequence_parallel_size: 2", "sequence_parallel_size"),
        ("c.yaml", f"{SMALL}lora_r: 256", "lora_r"),
        ("c.yaml", f"{V1}cp_size: 2", "cp_size"),
        ("a.sh", "llamafactory-cli chat own.yaml", "chat"),
        ("a.sh", f"USE_MCA=1 {TRAIN}", "Megatron"),
    ],
)
def test_what_is_not_modelled_is_named(check, name, text, reason):
    checked = check(name, text)
    assert checked.status == 3
    assert reason in checked.json["error"]


REFUSED = {
    "cutof_len=300": "Did you mean cutoff_len",
    "--cutoff_len 300": "key=value",
    "finetuning_type=full quantization_bit=4": "Quantised weights",
    "finetuning_type=full use_dora=true": "use_dora",
    "stage=dpo neat_packing=true": "neat_packing",
    "quantization_bit=4 resize_vocab=true": "resize_vocab",
    "do_eval=true": "val_size or eval_dataset",
    "streaming=true": "max_steps",
    "save_strategy=no": "bare no",
}


@pytest.mark.parametrize(("words", "problem"), REFUSED.items())
def test_what_it_refuses_is_a_problem(check, words, problem):
    checked = check("a.sh", f"{TRAIN} {words}")
    assert checked.status == 1
    assert problem in checked.json["problems"][0]


@pytest.mark.slow
@pytest.mark.skipif(not oracle.IS_HERE, reason="LLaMA-Factory is not installed")
def test_its_own_parser_refuses_just_those(check):
    commands = [["train", "own.yaml", *words.split()] for words in ("output_dir=o", *REFUSED)]
    assert list(map(bool, oracle.refusals(commands))) == [False] + [True] * len(REFUSED)


def test_of_a_scripts_stages_the_last_is_judged(check):
    fields = check("a.sh", f"{TRAIN}\n{TRAIN} stage=dpo").json
    assert fields["job"] == "dpo"
    assert any("also starts sft" in note for note in fields["notes"])


def test_deepspeed_on_one_gpu_needs_torchrun(check):
    command = f"CUDA_VISIBLE_DEVICES=0 {TRAIN} deepspeed=z3.json"
    assert "FORCE_TORCHRUN" in check("a.sh", command).json["problems"][0]
    assert check("a.sh", f"FORCE_TORCHRUN=1 {command}").status == 0


def test_a_resumed_adapter_keeps_its_own_rank(check, tmp_path):
    saved = {"r": 64, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(saved))
    settings = check("c.yaml", f"{SMALL}adapter_name_or_path: .\nlora_rank: 8").json["settings"]
    assert (settings["lora_rank"], settings["lora_target_modules"]) == (64, ["q_proj"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", f"{NAMED}per_device_train_batch_size: 8"),
        ("c.yaml", f"{SMALL}finetuning_type: full"),
        ("c.yaml", f"{V1}micro_batch_size: 8\npeft_config:\n  name: lora"),
        ("a.sh", f"{TRAIN} \\\n  per_device_train_batch_size=8"),
        ("a.sh", f"lmf train --model_name_or_path {MODEL} --finetuning_type full --bf16"),
    ],
)
def test_a_patched_file_fits(check, cli, name, text):
    checked = check(name, text, "--gpus", "4", gpu="L4")
    assert checked.status == 1

    subprocess.run(["patch", name], input=checked.json["diff"].encode(), check=True)

    assert cli("check", name, "--gpu", "L4", "--gpus", "4").status == 0


def test_the_v1_trainers_keys_are_read(check):
    text = f"{V1}peft_config: {{name: lora, r: 32}}\ndist_config: {{name: fsdp2}}"
    settings = check("c.yaml", f"{text}\nglobal_batch_size: 6", "--gpus", "2").json["settings"]
    expected = {"lora_rank": 32, "strategy": "fsdp2", "actor_micro_batch": 1, "train_batch_size": 6}
    assert {name: settings[name] for name in expected} == expected


def test_the_v1_trainer_loads_a_whole_fp32_model_on_each_gpu_unless_told_not_to(check):
    text = f"{V1}dist_config: {{name: fsdp2}}"
    where = ("--model", "Qwen/Qwen2.5-32B-Instruct", "--gpus", "32")
    checked = check("c.yaml", text, *where)
    assert (checked.status, checked.json["limiting_stage"]) == (1, "loading")
    assert check("c.yaml", f"{text}\ninit_config: {{name: init_on_meta}}", *where).status == 0
