"""Pairs against what the real `DPOTrainer` and its collator make of them."""

import json
import shutil

import pytest
import trl
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from vramplan import Job
from vramplan.core.work import RowError
from vramplan.inputs import encode_rows, rows_of
from vramplan.inputs.examples import pair_of
from vramplan.inputs.rows import BadRowError

pytestmark = pytest.mark.slow

MAX_LENGTH = 48
# Prompt and answer render differently around the join, as with models that think.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>{% endif %}"
)
TEXTS = [
    ("The sky is", " blue.", " green."),
    ("Tokens merge acr", "oss the join", "id smoke"),
    ("Ends in a space ", "yes<|im_end|>", "no"),
    ("One starts the other:", " a", " a b"),
    ("", "Nothing shared", "at all"),
    ("Cut:", " word" * 80, " short"),
    ("Dropped" + " word" * 80, " a", " b"),
]


def turn(role, content):
    return [{"role": role, "content": content}]


def form(conversational, explicit):
    rows = []
    for prompt, chosen, rejected in TEXTS:
        if conversational:
            prompt = turn("user", prompt)
            chosen, rejected = turn("assistant", chosen), turn("assistant", rejected)
        rows.append(
            {"prompt": prompt, "chosen": chosen, "rejected": rejected}
            if explicit
            else {"chosen": prompt + chosen, "rejected": prompt + rejected}
        )
    return rows


TOOLS = [{"name": "saw"}]
FORMS = {
    "plain explicit": form(False, True),
    "plain implicit": form(False, False),
    "conversational explicit": form(True, True),
    "conversational implicit": form(True, False),
    "tools and options": [
        row | {"tools": TOOLS if index % 2 else [], "chat_template_kwargs": {"mood": str(index)}}
        for index, row in enumerate(form(True, True))
    ],
    "tools as text": [row | {"tools": json.dumps(TOOLS)} for row in form(True, True)],
}


@pytest.fixture(scope="module", params=["as published", "with BOS and another template"])
def folder(request, tiny_model, real_model, tmp_path_factory):
    """The real model's tokenizer, whose tokens merge, beside the tiny model's config."""
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    if request.param != "as published":
        tokenizer.chat_template = TEMPLATE
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    shutil.copy(tiny_model / "config.json", folder)
    return folder


@pytest.fixture(scope="module")
def trainer(folder, tiny_model, config):
    """Every form is one of its evaluation sets."""
    return trl.DPOTrainer(
        AutoModelForCausalLM.from_pretrained(tiny_model),
        args=config(max_length=MAX_LENGTH),
        train_dataset=Dataset.from_list(FORMS["plain explicit"]),
        eval_dataset={name: Dataset.from_list(rows) for name, rows in FORMS.items()},
        processing_class=AutoTokenizer.from_pretrained(folder),
    )


@pytest.mark.parametrize("name", FORMS)
def test_ids_truncation_and_dropped_rows_equal_trls(folder, trainer, name):
    job = Job("precompute", folder, max_length=MAX_LENGTH)
    *kept, dropped = (request for _, request in encode_rows(job, rows_of(FORMS[name])))
    assert isinstance(dropped, RowError) and "TRL drops the row" in dropped.message
    for ours, example in zip(kept, trainer.eval_dataset[name], strict=True):
        batch = trainer.data_collator([example])
        for place, answer in enumerate([ours.chosen_ids, ours.rejected_ids]):
            ids = batch["input_ids"][place]
            assert ids[batch["attention_mask"][place] == 1].tolist() == ours.prompt_ids + answer
            assert ids[batch["completion_mask"][place] == 1].tolist() == answer


@given(st.text("ab ", min_size=1, max_size=5), st.text("ab ", min_size=1, max_size=5))
def test_an_implicit_prompt_is_split_where_trl_splits_it(chosen, rejected):
    row = {"chosen": chosen, "rejected": rejected}
    pair = pair_of(row)
    assert [pair.prompt, pair.chosen, pair.rejected] == list(trl.extract_prompt(row).values())


def test_published_layouts_that_trl_needs_converted():
    ask, yes, no = turn("user", "Q"), turn("assistant", "yes"), turn("assistant", "no")
    explicit = pair_of({"prompt": ask, "chosen": yes, "rejected": no})
    whole = {"chosen": ask + yes, "rejected": ask + no, "messages": ask + yes}
    assert pair_of(whole) == pair_of({"prompt": "Q", **whole}) == explicit
    assert pair_of({"Question": "Q", "Chosen": yes, "REJECTED": no}) == explicit
    assert pair_of({"question": "Q", "chosen": "Qa", "rejected": "Qb"}).chosen == "a"
    assert pair_of({"prompt": "Q", "chosen": "Qa", "rejected": "Qb"}).chosen == "Qa"
    with pytest.raises(BadRowError, match="share no first message"):
        pair_of({"chosen": yes, "rejected": no})
