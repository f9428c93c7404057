import json
import math
import shlex
import shutil
from pathlib import Path

import datasets
import pytest
import trl
import yaml
from peft import LoraConfig
from transformers import AutoModelForCausalLM, Trainer

from tests.tiny import tiny_tokenizer
from vramplan import InputError, Job
from vramplan.handoff import PROVENANCE_FILE, DPOTrainer, training_hint
from vramplan.inputs import read_provenance

pytestmark = pytest.mark.slow

LN_2 = pytest.approx(math.log(2), abs=1e-4)
SAMPLE = Path(__file__).parents[1] / "samples" / "precompute-v1"


def pair(prompt, chosen, rejected):
    return {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }


TRAIN = [pair(f"{n} + {n}?", f"It is {2 * n}.", "No idea" + "!" * 12 * n) for n in range(8)]
TRAIN.insert(3, pair("Dropped " * 20, "a", "b"))
EVAL = [pair(f"{n} * {n}?", str(n * n), "Many") for n in range(3)]


@pytest.fixture(scope="module")
def folder(precompute):
    return precompute([*TRAIN, {"chosen": 5}], EVAL)


@pytest.fixture(scope="module")
def build(folder, tiny_model, config):
    def build(model=None, *, settings=None, precomputed=folder, **options):
        args = config(**settings or {})
        return DPOTrainer(model or str(tiny_model), args=args, precomputed=precomputed, **options)

    return build


def losses(history):
    return [entry[name] for entry in history for name in ("loss", "eval_loss") if name in entry]


def trained(trainer):
    trainer.train()
    trainer.evaluate()
    return losses(trainer.state.log_history)


def own_datasets():
    return {
        "train_dataset": datasets.Dataset.from_list(TRAIN),
        "eval_dataset": datasets.Dataset.from_list(EVAL),
    }


def trl_losses(model, config, **options):
    args = config(precompute_ref_log_probs=True)
    return trained(trl.DPOTrainer(str(model), args=args, **own_datasets(), **options))


@pytest.fixture(scope="module")
def expected(tiny_model, config):
    expected = trl_losses(tiny_model, config)
    assert len(expected) == 4 and expected[1] != LN_2
    return pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("given", [dict, own_datasets], ids=["the folder's rows", "own datasets"])
def test_losses_equal_trls_own_precompute_with_no_reference(build, tiny_model, expected, given):
    model, passes = AutoModelForCausalLM.from_pretrained(tiny_model), []
    model.model.register_forward_hook(lambda *_: passes.append(1))
    trainer = build(model, **given())
    assert (trainer.ref_model, passes) == (None, [])
    result = trained(trainer)
    assert (result[0], result, len(passes)) == (LN_2, expected, 4)


def test_with_lora(build, tiny_model, config):
    theirs = trl_losses(tiny_model, config, peft_config=LoraConfig(task_type="CAUSAL_LM"))
    ours = trained(build(peft_config=LoraConfig(task_type="CAUSAL_LM")))
    assert (ours[0], ours) == (LN_2, pytest.approx(theirs, abs=1e-4))


def test_the_printed_command_takes_trls_yaml(cli, folder, tiny_model, expected, tmp_path):
    settings = {
        "model_name_or_path": str(tiny_model),
        "dataset_name": "replaced/by-the-folder",
        "output_dir": str(tmp_path / "out"),
        "use_cpu": True,
        "bf16": False,
        "max_length": 96,
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "report_to": "none",
    }
    (tmp_path / "dpo.yaml").write_text(yaml.safe_dump(settings))
    hint = training_hint(folder, Job("precompute", tiny_model))
    _, *command = shlex.split(hint.splitlines()[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        finished = cli(*command, "--learning_rate", "1e-3", "--json")
        refused = cli(*command, "--max_length", "64")
    state = Path(finished.json["output_dir"]) / "checkpoint-3" / "trainer_state.json"
    assert losses(json.loads(state.read_text())["log_history"]) == expected
    assert refused.status == 2 and "computed with max_length 96" in refused.stderr


def test_no_second_model_is_loaded_under_fsdp(build, tiny_model, monkeypatch):
    """FSDP needs an accelerator, so only the switch that TRL reads is set."""
    initialise = Trainer.__init__

    def with_fsdp(trainer, *arguments, **options):
        initialise(trainer, *arguments, **options)
        trainer.is_fsdp_enabled = True

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    monkeypatch.setattr(Trainer, "__init__", with_fsdp)
    monkeypatch.delattr("transformers.PreTrainedModel.from_pretrained")
    assert build(model).ref_model is None


def test_any_subset_is_found_and_an_edited_row_is_refused(build, caplog):
    whole = build().train_dataset
    assert "2 of the 10 train rows are left out" in caplog.text
    subset = build(train_dataset=datasets.Dataset.from_list([TRAIN[2], TRAIN[0]])).train_dataset
    assert list(subset) == [whole[2], whole[0]]
    edited = datasets.Dataset.from_list([TRAIN[0], pair("1 + 1?", "It is 3.", "No idea")])
    with pytest.raises(InputError, match="1 of the 2 rows of the train dataset, first row 1"):
        build(train_dataset=edited)


def test_the_folder_loads_as_a_dataset(precompute, tmp_path):
    folder = shutil.copytree(precompute(TRAIN, EVAL), tmp_path / "refs")
    assert datasets.load_dataset(str(folder)).num_rows == {"train": 9, "test": 3}


def test_other_column_names_and_a_date_in_the_template(build, precompute, tiny_model, tmp_path):
    rows = [{"Ask": f"{n}?", "Chosen": " Yes.", "Rejected": " No."} for n in range(4)]
    trainer = build(precomputed=precompute(rows, column="ask"), settings={"dataset_num_proc": 2})
    assert trainer.evaluate(datasets.Dataset.from_list(rows))["eval_loss"] == LN_2

    model = shutil.copytree(tiny_model, tmp_path / "dated")
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%Y') }}" + template.read_text())
    file = precompute(EVAL, model=model) / PROVENANCE_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | {"computed_on": "1999-01-01"}))
    ids = build(str(model), precomputed=file.parent).train_dataset[0]["prompt_ids"]
    assert tiny_tokenizer().decode(ids).startswith("1999")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 1024}, "computed with max_length 96, and the trainer has 1024"),
        ({"max_length": None}, "Set max_length to 96."),
        ({"truncation_mode": "keep_end"}, "do not hold for truncation_mode=keep_end"),
        ({"ld_alpha": 0.5}, "do not hold for ld_alpha"),
        ({"sync_ref_model": True}, "do not hold for sync_ref_model"),
    ],
)
def test_settings_that_change_the_values_are_refused(build, settings, message):
    with pytest.raises(InputError, match=message):
        build(settings=settings)


def test_another_tokenizer_or_template_is_refused_but_not_another_pad_token(build):
    extended, templated, padded = tiny_tokenizer(), tiny_tokenizer(), tiny_tokenizer()
    extended.add_tokens(["idea"])
    templated.chat_template += " "
    padded.pad_token = padded.eos_token
    with pytest.raises(InputError, match="another tokenizer"):
        build(processing_class=extended)
    with pytest.raises(InputError, match="another chat template"):
        build(processing_class=templated)
    assert len(build(processing_class=padded).train_dataset) == 8


@pytest.mark.parametrize(
    ("stored", "warning"),
    [
        ({}, None),
        ({"dtype": "bfloat16"}, "dtype bfloat16, and the policy runs in float32"),
        ({"quantization": "int4"}, "quantization int4, and the policy has none"),
        ({"model": "other/model"}, "the model other/model"),
        ({"adapter": "some/adapter"}, "the adapter some/adapter"),
    ],
)
def test_what_only_shifts_the_values_gets_a_warning(
    build, folder, tmp_path, caplog, stored, warning
):
    file = shutil.copytree(folder, tmp_path / "refs") / PROVENANCE_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | stored))
    build(precomputed=file.parent)
    assert warning in caplog.text if warning else "computed with" not in caplog.text


def test_a_folder_of_version_1_still_trains_and_a_newer_one_is_refused(build, tmp_path):
    trainer = build(precomputed=SAMPLE)
    assert trainer.train_dataset[0]["ref_chosen_logps"] < 0 and len(trainer.train_dataset) == 2
    with pytest.raises(InputError, match="no evaluation set"):
        build(precomputed=SAMPLE, settings={"eval_strategy": "steps"})
    with pytest.raises(InputError, match="not a folder with a provenance"):
        build(precomputed=tmp_path)
    (tmp_path / PROVENANCE_FILE).write_text('{"version": 3}')
    with pytest.raises(InputError, match="Upgrade vramplan"):
        read_provenance(tmp_path)


def test_a_folder_of_version_2_keeps_its_layout_and_trains_from_ln_2(build):
    trainer = build(precomputed=SAMPLE.with_name("precompute-v2"))
    assert trainer.evaluate()["eval_loss"] == LN_2


def test_version_1_is_read_as_it_was_scored():
    old, new = (read_provenance(SAMPLE.with_name(f"precompute-v{n}")) for n in (1, 2))
    row = {"instruction": "A", "input": "B", "chosen": "c", "rejected": "d"}
    assert (old.pair_of(row).prompt, new.pair_of(row).prompt) == ("A", "A\nB")


def test_in_bf16_the_first_loss_is_near_ln_2(build, precompute, caplog):
    settings = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}
    trainer = build(precomputed=precompute(EVAL, EVAL, dtype="bfloat16"), settings=settings)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=0.01)
    assert "computed with" not in caplog.text
