import importlib.util
import itertools
import json
import operator
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from tests.tiny import tiny_tokenizer
from vramplan import InputError, Job, RunError
from vramplan.core.work import PromptRequest
from vramplan.inputs import encode_rows, fingerprint, open_table, processes, rows_of
from vramplan.inputs.encoder import Encoder
from vramplan.inputs.job_input import check_columns

pytestmark = pytest.mark.slow

USER = {"role": "user", "content": "Why?"}


@pytest.fixture
def model_with(tiny_model, tmp_path):
    """The tiny model's config with another template, and a tokenizer that adds BOS."""

    def build(template):
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = template
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
        tokenizer.save_pretrained(tmp_path)
        shutil.copy(tiny_model / "config.json", tmp_path)
        return tmp_path

    return build


def encoded(model, value, **settings):
    """The text that the model would see, or the row's error."""
    result = Encoder(Job("generate", model, **settings)).encode(rows_of([value])[0])
    is_request = isinstance(result, PromptRequest)
    return tiny_tokenizer().decode(result.token_ids) if is_request else result.message


def test_ids_are_those_of_transformers_with_the_system_message_verbatim(real_model):
    system = "  Answer {briefly}.\n\n"
    expected = AutoTokenizer.from_pretrained(real_model).apply_chat_template(
        [{"role": "system", "content": system}, USER], add_generation_prompt=True
    )["input_ids"]
    encoder = Encoder(Job("generate", real_model, system=system))
    own_system = [{"role": "system", "content": "replaced"}, USER]
    values = ["Why?", [USER], {"QUESTION": "Why?", "prompt": None}, {"Messages": own_system}]
    assert [encoder.encode(row).token_ids for row in rows_of(values)] == [expected] * 4


def test_a_template_that_writes_bos_does_not_get_a_second(model_with):
    model = model_with("{{ bos_token }}{{ messages[0].content }}{{ tools[0].name }}{{ mood }}")
    row = {"prompt": "Why?", "tools": '[{"name": "saw"}]', "chat_template_kwargs": {"mood": "!"}}
    assert encoded(model, row) == "<|im_start|>Why?saw!"


def test_a_base_model_gets_plain_text_and_one_bos(model_with):
    model = model_with(None)
    assert encoded(model, "Why?") == encoded(model, "<|im_start|>Why?") == "<|im_start|>Why?"
    assert encoded(model, "Why?", system="Facts.") == "<|im_start|>Facts.\n\nWhy?"
    assert "needs a model with a chat template" in encoded(model, [USER, USER])


def test_column_and_a_rows_own_system_message(tiny_model):
    text = encoded(tiny_model, {"prompt": "no", "Ask Me": "yes", "system": "S"}, column="ask_me")
    assert text.startswith("<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nyes<")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (" ", "the prompt is empty"),
        ({"prompt": 5}, "not text or a list of messages"),
        ({"text": "a"}, "no value for prompt"),
        ([{"role": "user"}], "has no content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "more than text"),
        ([USER, {"role": "assistant", "content": "So."}], "nothing to answer"),
        ("\ud83d", "refuses the row"),
        ("x" * 2029, "long: 2,048 tokens leave none of the model's 2,048 positions"),
        ("x" * 10_000_000, "more than 2,048 tokens"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_row_that_cannot_be_answered_says_why(tiny_model, value, cause):
    assert cause in encoded(tiny_model, value)


def test_a_template_that_raises_fails_the_row(model_with):
    model = model_with("{{ raise_exception('System role not supported') }}")
    assert "refuses the row: System role not supported" in encoded(model, "Why?")


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("generate", "id,text\n1,a", "no column 'prompt' .* 'id', 'text'.*--column"),
        ("generate", "Prompt,PROMPT\na,b", "line 2: both 'Prompt' and 'PROMPT'"),
        ("precompute", "prompt,chosen\na,b", "no column 'rejected'"),
    ],
)
def test_missing_columns_are_refused_up_front(tiny_model, tmp_path, kind, content, message):
    (path := tmp_path / "rows.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        check_columns(Job(kind, tiny_model), open_table(path))


def test_the_fingerprint_notices_an_edited_template(model_with):
    before = fingerprint(Job("precompute", model_with("a"), max_length=99))
    after = fingerprint(Job("precompute", model_with("b"), max_length=99))
    assert {name for name in before if before[name] != after[name]} == {"chat_template"}
    assert before["max_length"] == 99


def test_workers_keep_the_order(tiny_model):
    job = Job("generate", tiny_model)
    rows = rows_of(f"Row {index}" if index % 50 else "" for index in range(700))
    assert list(encode_rows(job, rows, 2)) == list(encode_rows(job, rows, 0))


def test_each_worker_stays_one_item_ahead_of_the_consumer():
    items = itertools.count(1)
    with closing(processes.map_in_order(operator.neg, items, 3, with_torch=False)) as results:
        assert list(itertools.islice(results, 5)) == [(item, -item) for item in range(1, 6)]
        assert next(items) - 1 == 5 + 3


def test_a_worker_cannot_import_torch():
    def find(**options):
        return next(processes.map_in_order(importlib.util.find_spec, ["torch"], 1, **options))[1]

    assert (find(with_torch=False), find(with_torch=True).name) == (None, "torch")


def test_a_workers_refusal_and_its_death_are_reported(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(InputError, match="tokenizer files"):
        list(encode_rows(Job("generate", tmp_path), rows_of(["a"]), 1))
    with pytest.raises(RunError, match="ended with status 7"):
        list(processes.map_in_order(sys.exit, [7], 1, with_torch=False))


def test_an_unguarded_script_runs_once_without_torch_and_leaves_no_worker(tiny_model, tmp_path):
    Job("generate", tiny_model).shape  # noqa: B018  (cached, so that the script needs no torch)
    (script := tmp_path / "script.py").write_text(
        "import os, sys, psutil, vramplan\n"
        "from vramplan import inputs\n"
        "job = vramplan.Job('generate', sys.argv[1])\n"
        "[(_, request)] = inputs.encode_rows(job, inputs.rows_of(['a']), 4)\n"
        "assert request.token_ids and 'transformers' not in sys.modules\n"
        "print([child.pid for child in psutil.Process().children()], flush=True)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    # The helper shares stderr, so this returns only once it has gone too.
    done = subprocess.run(
        [sys.executable, script, tiny_model], capture_output=True, text=True, timeout=120
    )
    assert (len(json.loads(done.stdout)), done.stderr) == (1, "")
