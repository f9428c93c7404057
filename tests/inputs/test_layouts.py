"""Data as people have it. `samples/data` holds small files in public layouts."""

import json
from pathlib import Path

import pandas as pd
import pytest

from tests.tiny import tiny_tokenizer
from vramplan import InputError, Job
from vramplan.core.work import RowError, parts_of
from vramplan.inputs import measure_lengths, open_inputs, rows_of
from vramplan.inputs.encoder import Encoder

DATA = Path(__file__).parents[1] / "samples" / "data"
decode = tiny_tokenizer().decode
USER = {"role": "user", "content": "Why?"}
SHOWS_ALL = {
    "chat_template": "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}"
}


@pytest.fixture
def encode(tiny_model):
    def of(kind, source, **settings):
        job = Job(kind, tiny_model, **settings)
        rows = (
            open_inputs(job, DATA / source)["input"] if isinstance(source, str) else rows_of(source)
        )
        return Encoder(job).encode_all(list(rows))

    return of


def turns(*said):
    """The tiny template's text for a user and an assistant in turn, open for the next answer."""
    roles = ("user", "assistant")
    each = (f"<|im_start|>{roles[at % 2]}\n{text}<|im_end|>\n" for at, text in enumerate(said))
    return "".join(each) + "<|im_start|>assistant\n"


def texts(request):
    prompt, answers = parts_of(request)
    return [decode(prompt), *(decode(each).removesuffix("<|im_end|>\n") for each in answers)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("D01a.jsonl", [turns("Name a red fruit."), turns("Hello.", "Hello!", "Name a river.")]),
        ("D02a.jsonl", [turns(f"Which country is this city in?\n{c}") for c in ("Paris", "Tokyo")]),
        ("D04.jsonl", [turns("Name a red fruit."), turns("Name a river.")]),
        ("D05a.jsonl", [turns("What is the capital of France?"), turns("What is two plus two?")]),
        ("D05b.jsonl", [turns("What is the capital of France?"), turns("What is two plus two?")]),
        ([{"instruction": "C", "input": "", "history": [["A", "B"]]}], [turns("A", "B", "C")]),
        ([{"instruction": "", "input": "A"}], [turns("A")]),
        (
            [{"conversations": [{"from": "human", "value": "A"}, {"from": "gpt", "value": "B"}]}],
            [turns("A")],
        ),
        ([{"Conversations": '[{"from": "human", "value": "A"}]'}], [turns("A")]),
        (
            [[{"role": "user", "content": [{"type": "text", "text": t} for t in "AB"]}]],
            [turns("A\nB")],
        ),
        ([{"body": {"prompt": "Once upon"}}], ["Once upon"]),
    ],
)
def test_a_prompt_reaches_the_model_whole(encode, source, expected):
    requests = encode("generate", source)
    assert [texts(each)[0] for each in requests] == expected
    assert not any(each.doubts for each in requests)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("D11.jsonl", {}),
        (
            [
                {
                    "context": [{"role": "user", "content": "Name a bird."}],
                    "completions": [
                        {"rank": 2, "completion": [{"role": "assistant", "content": "A trout."}]},
                        {"rank": 1, "completion": [{"role": "assistant", "content": "A robin."}]},
                    ],
                }
            ],
            {},
        ),
        (
            [
                {
                    "conversations": [{"from": "human", "value": "Name a bird."}],
                    "chosen": {"from": "gpt", "value": "A robin."},
                    "rejected": {"from": "gpt", "value": "A trout."},
                }
            ],
            {},
        ),
        (
            [
                {
                    "messages": [{"role": "user", "content": "Name a bird."}],
                    "Good": "A robin.",
                    "bad": "A trout.",
                }
            ],
            {"chosen_column": "good", "rejected_column": "bad"},
        ),
    ],
)
def test_a_pair_is_found(encode, source, settings):
    [request] = encode("precompute", source, **settings)
    assert (texts(request), request.doubts) == ([turns("Name a bird."), "A robin.", "A trout."], ())


def test_sharegpts_tools_become_those_of_a_chat_template(encode):
    call = {"name": "add", "arguments": {"a": 1}}
    said = {"human": "Sum?", "function_call": json.dumps(call), "observation": "1"}
    row = {"conversations": [{"from": who, "value": text} for who, text in said.items()]}
    [request] = encode(
        "generate", [row | {"tools": '[{"name": "add"}]'}], chat_template_kwargs=SHOWS_ALL
    )
    expected = [
        [{"type": "function", "function": {"name": "add"}}],
        {"role": "user", "content": "Sum?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "1"},
    ]
    assert texts(request) == ["".join(map(json.dumps, expected))]


def test_the_nulls_that_parquet_fills_in_do_not_reach_the_template(encode):
    assert encode("precompute", "D06b.parquet") == encode("precompute", "D06a.jsonl")


def test_a_pairs_system_column_is_its_system_message(encode):
    starts = [texts(each)[0].split("<|im_end|>")[0] for each in encode("precompute", "D09.jsonl")]
    assert starts == [f"<|im_start|>system\nAnswer in {name}." for name in ("French", "English")]


def test_a_template_takes_columns_and_leaves_other_braces(encode):
    row = {"Q": "{x}", "n": 3, "prompt": "not this"}
    [request] = encode("generate", [row], template='{q} {n} {{n}} \\boxed{} {"a": 1}')
    assert texts(request) == [turns('{x} 3 {n} \\boxed{} {"a": 1}')]


@pytest.mark.parametrize(
    ("template", "cause"), [("{nothing}", "no column 'nothing'"), ("Why?", "names no column")]
)
def test_a_template_that_fits_no_row_is_refused(encode, template, cause):
    with pytest.raises(InputError, match=cause):
        encode("generate", "D02a.jsonl", template=template)


def test_a_row_has_its_own_cap(encode):
    rows = [{"prompt": "a", "max_tokens": cap} for cap in ("7", "", 0)]
    rows += [{"body": {"messages": [USER], "max_completion_tokens": 9}}]
    given, blank, wrong, request = encode("generate", rows)
    assert (given.max_tokens, blank.max_tokens, request.max_tokens) == (7, None, 9)
    assert isinstance(wrong, RowError)


@pytest.mark.parametrize(
    ("kind", "source", "settings", "doubts"),
    [
        ("precompute", "D03.jsonl", {}, ["", "", "no common start"]),
        ("precompute", "D06c.jsonl", {}, ["the same tokens"] * 2),
        ("precompute", "D06c.jsonl", {}, ["has no `tool_calls`"] * 2),
        (
            "precompute",
            [{"prompt": "a", "chosen": "bc", "rejected": "bd"}],
            {"max_length": 2},
            ["same"],
        ),
        (
            "precompute",
            [{"system": "S", "prompt": "a", "chosen": "b", "rejected": "c"}],
            {},
            ["ignored"],
        ),
        ("generate", "D10.jsonl", {}, ["already holds chat markup"]),
        ("generate", "D10.jsonl", {"raw": True}, [""]),
        (
            "generate",
            ["a"],
            {"chat_template_kwargs": {"enable_thinking": False}},
            ["enable_thinking"],
        ),
        ("generate", [{"body": {"messages": [USER], "temperature": 0}}], {}, ["--temperature"]),
        ("generate", [{"body": {"messages": [USER], "temperature": 0}}], {"temperature": 0}, [""]),
    ],
)
def test_what_a_row_loses_is_said(encode, kind, source, settings, doubts):
    for request, doubt in zip(encode(kind, source, **settings), doubts, strict=True):
        assert doubt in " ".join(request.doubts)
        assert bool(doubt) == bool(request.doubts)


@pytest.mark.parametrize("kind", ["generate", "grpo"])
def test_planning_names_unreadable_lines_outside_its_sample(tiny_model, tmp_path, caplog, kind):
    lines = [json.dumps({"prompt": "<|im_start|>"})] * 3000
    lines[1234] = lines[2999] = '{"prompt'
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    measure_lengths(Job(kind, tiny_model), path)
    assert f"2 of 3000 rows cannot be read. {path}, line 1235" in caplog.text
    assert caplog.text.count("chat markup") == 2


@pytest.mark.parametrize("kind", ["sft", "grpo", "serve"])
def test_training_jobs_measure_these_layouts_too(tiny_model, kind):
    measured = measure_lengths(Job(kind, tiny_model, limit=1), DATA / "D01a.jsonl")
    ids = tiny_tokenizer()(turns("Name a red fruit."))["input_ids"]
    opening_tokens = 11 * (kind == "sft")
    assert (
        measured["mean_length" if kind == "sft" else "mean_prompt_length"]
        == len(ids) - opening_tokens
    )


def test_a_judge_reads_the_rubric_and_no_system_message_and_a_reward_model_the_reverse(encode):
    row = {"prompt": "Why?", "system": "Be a pirate.", "completions": ["Arr.", "Aye."]}
    [judged], [rewarded] = encode("score", [row], rubric="Short is good."), encode("score", [row])
    prompt, *rests = texts(judged)
    assert ("pirate" in prompt, "Short is good." in prompt, "Why?" in prompt) == (False, True, True)
    assert all(rest.endswith("<|im_start|>assistant\nRating: ") for rest in rests)
    assert decode(judged.rating_ids) == "12345"
    system = "<|im_start|>system\nBe a pirate.<|im_end|>\n"
    assert texts(rewarded) == [system + turns("Why?") + "A", "rr.", "ye."]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "C", "input": "", "history": [["A", "B"]], "chosen": "x", "rejected": "y"},
        {
            "conversations": [{"from": "human", "value": "A"}],
            "chosen": {"from": "gpt", "value": "x"},
            "rejected": {"from": "gpt", "value": "y"},
        },
    ],
)
def test_rows_that_pandas_saved_as_csv_are_the_same_rows(encode, tmp_path, row):
    pd.DataFrame([row]).to_csv(tmp_path / "rows.csv", index=False)
    assert encode("precompute", str(tmp_path / "rows.csv")) == encode("precompute", [row])
