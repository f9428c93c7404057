"""`vramplan.tune`, on the real configs and trainers."""

import json
import socket
import subprocess
import sys

import pytest

import vramplan
from vramplan import CannotJudgeError, DoesNotFitError, Hardware, InputError, Job, Predictor
from vramplan.frameworks.trl import FRAMEWORK, live
from vramplan.steering.describe import describe

pytestmark = pytest.mark.slow

QWEN, A100 = "Qwen/Qwen2.5-1.5B-Instruct", Hardware("A100-80GB", cpus=16)
SHARED = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 24, "use_cpu": True}


def config(name, **fields):
    import transformers
    import trl

    kind = getattr(trl, name, None) or getattr(transformers, name)
    return kind(**SHARED | {"output_dir": "unused", "bf16": False} | fields)


def lora(**fields):
    from peft import LoraConfig

    return LoraConfig(**fields)


def job_of(args, model, **given):
    return live.read(
        describe({"args": args, "model": model, **given}, FRAMEWORK.packages), {}
    ).job()


def batch(args):
    return args.per_device_train_batch_size * args.gradient_accumulation_steps


@pytest.mark.parametrize("name", ["DPOConfig", "SFTConfig", "RewardConfig", "GRPOConfig"])
def test_it_returns_a_faster_copy_with_the_same_batch_that_fits(name, capsys):
    args = config(name, learning_rate=3e-7)
    before = args.to_dict()
    tuned = vramplan.tune(args, QWEN, lora(r=8), hardware=A100)
    assert (type(tuned), args.to_dict(), batch(tuned)) == (type(args), before, 24)
    assert tuned.per_device_train_batch_size > 1
    assert tuned.dataloader_num_workers == 8
    changed = {key for key, value in tuned.to_dict().items() if value != before[key]}
    assert changed <= {
        *SHARED,
        *("activation_checkpointing", "gradient_checkpointing"),
        *("dataloader_num_workers", "steps_per_generation"),
    }
    assert Predictor.load().predict(job_of(tuned, QWEN, peft_config=lora(r=8)), A100).approved
    [line] = [each for each in capsys.readouterr().err.splitlines() if "vramplan" in each]
    assert f"per_device_train_batch_size={tuned.per_device_train_batch_size}" in line


def test_grpo_generates_as_many_together_as_before():
    args = config("GRPOConfig", generation_batch_size=96, max_completion_length=64)
    tuned = vramplan.tune(args, QWEN, lora(), hardware=A100)
    assert tuned.per_device_train_batch_size > 1
    assert tuned.steps_per_generation * tuned.per_device_train_batch_size == 96
    assert tuned.generation_batch_size == 96


def test_a_small_card_gets_a_smaller_batch_and_the_reference_its_own():
    args = config("DPOConfig", per_device_train_batch_size=32, precompute_ref_log_probs=True)
    tuned = vramplan.tune(args, QWEN, lora(), hardware=Hardware("L4"))
    assert batch(tuned) == 32 * 24
    assert tuned.per_device_train_batch_size < 32
    assert tuned.precompute_ref_batch_size >= tuned.per_device_train_batch_size


def test_where_nothing_fits_it_raises_with_the_ways_out():
    with pytest.raises(DoesNotFitError, match=r"(?s)Ways out.*(?<!--set )lora_rank"):
        vramplan.tune(config("SFTConfig"), "Qwen/Qwen2.5-7B-Instruct", hardware=Hardware("L40S"))


def test_a_loaded_models_precision_adapter_and_checkpointing_are_read(tiny_model):
    import torch
    from peft import get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        tiny_model, dtype=torch.bfloat16, attn_implementation="eager"
    )
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    model = get_peft_model(model, lora(r=6, target_modules=["up_proj"]))
    args = config("SFTConfig")
    args.activation_checkpointing = args.gradient_checkpointing = False
    expected = {"dtype": "bfloat16", "attn_implementation": "eager", "lora_rank": 6}
    expected |= {"lora_target_modules": ("up_proj",), "gradient_checkpointing": True}
    assert job_of(args, model).given.items() >= expected.items()
    assert job_of(args, str(tiny_model)).settings.dtype == "float32"


def test_quantisation_is_read_from_the_model_or_from_how_it_will_be_loaded(tiny_model):
    from transformers import AutoModelForCausalLM

    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    stored["bnb_4bit_use_double_quant"] = True
    loading = config(
        "SFTConfig", model_init_kwargs={"quantization_config": stored, "dtype": "auto"}
    )
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.config.quantization_config = stored
    for job in (job_of(loading, QWEN), job_of(config("SFTConfig"), model)):
        assert (job.settings.quantization, job.settings.double_quant) == ("nf4", True)


def test_how_a_model_is_to_be_loaded_is_left_as_it_was():
    import torch

    args = config("SFTConfig", model_init_kwargs={"dtype": torch.bfloat16})
    assert job_of(args, QWEN).settings.dtype == "bfloat16"
    assert args.model_init_kwargs == {"dtype": torch.bfloat16}


def test_a_model_built_in_code_has_its_own_shape():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=99))
    assert job_of(config("SFTConfig"), model).shape.parameters == model.num_parameters()


@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"text": text},
        lambda text: {"prompt": "Why?", "completion": text},
        lambda text: {"messages": [{"role": "user", "content": text}]},
        lambda text: {"input_ids": [5] * len(text)},
    ],
)
def test_the_longest_row_is_found_as_the_trainer_tokenises_it(tiny_model, row, tmp_path):
    from datasets import Dataset
    from trl import SFTTrainer

    data = Dataset.from_list([row("x" * (300 if n == 1234 else 9)) for n in range(2000)])
    args = config("SFTConfig", output_dir=str(tmp_path))
    measured = job_of(args, str(tiny_model), train_dataset=data).settings.longest_length
    real = SFTTrainer(str(tiny_model), args, train_dataset=data.select([1234])).train_dataset
    assert measured == len(real[0]["input_ids"])


def test_plain_arguments_take_their_length_from_the_data_and_train(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, Trainer

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    args = config("TrainingArguments", output_dir=str(tmp_path), save_strategy="no", max_steps=1)
    with pytest.raises(InputError, match="no max_length, and no dataset"):
        vramplan.tune(args, model)
    rows = [{"input_ids": [5] * 40, "labels": [5] * 40}] * 48
    job = job_of(args, model, train_dataset=rows)
    assert (job.settings.max_length, job.settings.loss_head) == (40, "full_logits")
    trainer = Trainer(model, vramplan.tune(args, model, dataset=rows), train_dataset=rows)
    trainer.train()
    assert trainer.args.per_device_train_batch_size > 1
    assert trainer.state.epoch == 0.5


def test_a_stream_keeps_its_workers(tiny_model):
    from datasets import Dataset

    stream = Dataset.from_list([{"text": "a"}] * 9).to_iterable_dataset()
    args = config("SFTConfig", max_steps=9)
    for dataset in (stream, None):
        tuned = vramplan.tune(args, str(tiny_model), dataset=dataset, hardware=A100)
        assert tuned.dataloader_num_workers == 0


def test_what_is_not_modelled_raises_no_setting(capsys):
    args = config("SFTConfig")
    tuned = vramplan.tune(args, QWEN, lora(modules_to_save=["lm_head"]), hardware=A100)
    assert tuned.per_device_train_batch_size == 1
    assert "Not modelled: lora_modules_to_save" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("SFTConfig", {"dataloader_drop_last": True}),
        ("DPOConfig", {"loss_type": ["sigmoid", "sft"]}),
        ("GRPOConfig", {"loss_type": "bnpo"}),
        ("GRPOConfig", {"top_entropy_quantile": 0.2}),
    ],
)
def test_a_micro_batch_that_the_result_depends_on_stays(name, field, capsys):
    tuned = vramplan.tune(config(name, **field), QWEN, lora(), hardware="A100-80GB")
    assert (tuned.per_device_train_batch_size, batch(tuned)) == (1, 24)
    assert f"may depend on it: {next(iter(field))}" in capsys.readouterr().err


def test_so_does_that_of_a_trainer_with_its_own_loader_or_loss():
    from trl import SFTTrainer

    class Logs(SFTTrainer):
        def compute_loss(self, *given, **options):
            return super().compute_loss(*given, **options)

    class Contrasts(SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.std()

    class Buckets(Logs):
        def get_train_dataloader(self):
            return self.buckets

    given = {"args": config("SFTConfig"), "model": QWEN}
    scripts = [describe(given, FRAMEWORK.packages, each) for each in (Logs, Contrasts, Buckets)]
    assert ["actor_micro_batch" in live.read(each, {}).kept for each in scripts] == [0, 1, 1]


def test_short_rows_count_as_long_as_they_are_padded():
    rows = [{"input_ids": [5] * 100}] * 48
    padded = config("SFTConfig", max_length=4096, pad_to_multiple_of=4096)
    full = vramplan.tune(config("SFTConfig", max_length=4096), QWEN, lora(), hardware="L4")
    tuned = vramplan.tune(padded, QWEN, lora(), dataset=rows, hardware="L4")
    peaks = [
        Predictor.load().predict(job_of(args, QWEN, **data), Hardware("L4")).peak_mib
        for args, data in ((padded, {"train_dataset": rows}), (padded, {}))
    ]
    assert peaks[0] == peaks[1]
    assert tuned.per_device_train_batch_size <= full.per_device_train_batch_size


def test_the_sharding_of_accelerates_launch_is_read(monkeypatch):
    args = config("SFTConfig")
    for name, value in {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("FSDP_OFFLOAD_PARAMS", "true")
    settings = job_of(args, QWEN).settings
    assert (settings.strategy, settings.parameter_offload) == ("fsdp2", True)


def test_bad_input():
    with pytest.raises(InputError, match="TrainingArguments first"):
        vramplan.tune(Job("sft", QWEN), QWEN)
    with pytest.raises(InputError, match="training split"):
        vramplan.tune(config("SFTConfig"), QWEN, dataset={"train": []})
    with pytest.raises(CannotJudgeError, match="KTOConfig is not modelled"):
        vramplan.tune(config("KTOConfig"), QWEN)


def test_every_rank_gets_the_first_ones_answer(tmp_path):
    """Alone, the second rank would find that nothing fits."""
    (script := tmp_path / "train.py").write_text(
        "import json, pathlib, trl, vramplan\n"
        f"args = trl.SFTConfig('unused', bf16=False, **{SHARED})\n"
        "card = vramplan.Hardware('2GiB' if args.process_index else 'A100-80GB', 2)\n"
        f"args = vramplan.tune(args, {QWEN!r}, hardware=card)\n"
        "pathlib.Path(str(args.process_index)).write_text(str(args.per_device_train_batch_size))\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master_addr", "127.0.0.1", "--master_port", str(free.getsockname()[1])]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", *address]
    done = subprocess.run([*launcher, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first == second > 1
    assert done.stderr.count("vramplan: ") == 1
