import json

import pandas as pd
import pytest

from vramplan import InputError, Job
from vramplan.inputs import measure_lengths, trial_requests

# The tiny tokenizer has a token for each byte; its template adds these around a message.
USER_TOKENS = len("<user\n>\n")
ANSWER_START_TOKENS = len("<assistant\n")
ANSWER_TOKENS = ANSWER_START_TOKENS + len(">\n")
PROMPT_TOKENS = USER_TOKENS + ANSWER_START_TOKENS


def said(role, characters):
    return [{"role": role, "content": "x" * characters}]


@pytest.fixture
def jsonl(tmp_path):
    def write(rows):
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return path

    return write


def test_the_sample_is_fair_on_a_sorted_file_and_the_longest_row_is_found(tiny_model, jsonl):
    rows = ["x" * (1 + index // 200) for index in range(20_000)]
    rows[12_345], rows[777] = "y" * 900, "z" * 5000
    job, path = Job("generate", tiny_model, system="S" * 30), jsonl(rows)
    system_tokens = len("<system\n>\n") + 30
    measured = measure_lengths(job, path)
    assert measured["mean_prompt_length"] == pytest.approx(
        system_tokens + PROMPT_TOKENS + 50.5, abs=3
    )
    assert measured["longest_prompt_length"] == system_tokens + PROMPT_TOKENS + 900
    assert measured["shared_prefix_length"] == system_tokens + len("<user\n")
    assert [request.row for request in trial_requests(job, path, 1)[0]] == [12_345]


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_verls_parquet_layout_with_a_prompt_past_the_cap(tiny_model, tmp_path, caplog, kind):
    rows = [
        {"data_source": "a", "prompt": said("user", n), "reward_model": {"ground_truth": "1"}}
        for n in (11, 21, 500)
    ]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "train.parquet")
    assert measure_lengths(Job(kind, tiny_model, max_prompt_length=80), path) == {
        "mean_prompt_length": (11 + 21 + 2 * PROMPT_TOKENS + 80) / 3,
        "longest_prompt_length": 80,
        "input_rows": 3,
    }
    assert "1 of 3 sampled rows are longer than max_prompt_length=80" in caplog.text


@pytest.mark.parametrize("kind", ["dpo", "rm", "precompute"])
def test_pairs_count_both_answers_up_to_max_length(tiny_model, jsonl, kind):
    path = jsonl([{"prompt": "p" * 10, "chosen": "c" * 9, "rejected": "r" * 500}])
    measured = measure_lengths(Job(kind, tiny_model, max_length=100), path)
    assert (measured["mean_prompt_length"], measured["mean_length"]) == (10, (20 + 100) / 2)
    assert measured["longest_length"] == 100


@pytest.mark.parametrize(
    ("row", "tokens"),
    [
        ({"text": "x" * 30}, 31),
        ({"prompt": "x" * 10, "completion": "x" * 20}, 31),
        ({"Question": "x" * 10, "answer": "x" * 20}, 31),
        ({"messages": said("user", 10) + said("assistant", 20)}, 30 + USER_TOKENS + ANSWER_TOKENS),
        (
            {"prompt": said("user", 10), "completion": said("assistant", 20)},
            30 + USER_TOKENS + ANSWER_TOKENS,
        ),
    ],
)
def test_the_forms_of_sft(tiny_model, jsonl, row, tokens):
    assert measure_lengths(Job("sft", tiny_model), jsonl([row]))["mean_length"] == tokens


def test_only_trl_leaves_a_plain_prompt_without_its_template(tiny_model, jsonl):
    path = jsonl(["x" * 10])
    assert measure_lengths(Job("grpo", tiny_model, "trl"), path)["mean_prompt_length"] == 10
    served = measure_lengths(Job("serve", tiny_model), path)
    assert served["mean_prompt_length"] == 10 + PROMPT_TOKENS


def test_a_file_with_no_usable_row_is_refused(tiny_model, jsonl):
    with pytest.raises(InputError, match=r"rows\.jsonl, line 1: the prompt is empty"):
        measure_lengths(Job("generate", tiny_model), jsonl(["", " "]))
