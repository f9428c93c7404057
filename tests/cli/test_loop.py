"""The preference loop, each step on the last one's output, with nothing typed twice."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import vramplan

pytestmark = pytest.mark.slow


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_generate_score_pair_precompute_train_and_compare(
    cli, tiny_model, reward_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("sums.csv").write_text("a,b\n" + "".join(f"{n},{n + 1}\n" for n in range(9)))
    Path("context.txt").write_text("Add up.")
    asking = ("sums.csv", "--template", "{a} + {b}?", "--limit", 6, "--system-file", "context.txt")
    asking += ("--max-new-tokens", 6, "--top-k", 20, "--json")

    generated = cli("run", "generate", *asking, "--model", tiny_model, "--out", "before.jsonl")
    rows = lines("before.jsonl")
    cut_off = sum(row["finish_reasons"].count("length") for row in rows)
    assert (len(rows), generated.json["truncated"]) == (6, cut_off)
    assert f"{cut_off} of 24 completions were cut off" in generated.stderr

    failed = {"prompt": "", "error": "the prompt is empty"}
    Path("before.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*rows, failed]))
    planning = ("--model", reward_model, "--data", "before.jsonl", "--out", "plan.yaml")
    assert cli("suggest", "score", *planning).status == 0
    assert cli("probe", "plan.yaml", "--attempts", 1).status == 0
    assert cli("run", "plan.yaml", "--json").json["failed"] == 1
    *scored, passed_on = lines("before.scored.jsonl")
    scores = [row.pop("scores") for row in scored]
    assert (scored, passed_on) == (rows, failed)
    said = {"system": "Add up.", "user": "0 + 1?", "assistant": rows[0]["completions"][2]}
    chat = [{"role": role, "content": text} for role, text in said.items()]
    ids = AutoTokenizer.from_pretrained(reward_model).apply_chat_template(chat)["input_ids"]
    own = AutoModelForSequenceClassification.from_pretrained(reward_model)(torch.tensor([ids]))
    assert scores[0][2] == pytest.approx(own.logits.item(), abs=1e-4)

    assert cli("pairs", "before.scored.jsonl", "--out", "pairs.jsonl", "--json").json["pairs"] == 6
    storing = ("--model", tiny_model, "--max-length", 128, "--out", "reference")
    assert cli("run", "precompute", "pairs.jsonl", *storing).status == 0
    planned = cli("suggest", "dpo", "--data", "reference", "--devices", "cpu", "--json").json
    assert planned["model"] == str(tiny_model)
    training = (
        "--use_peft",
        "--use_cpu",
        "--bf16",
        "false",
        "--max_steps",
        2,
        "--report_to",
        "none",
    )
    assert cli("train-dpo", "reference", *training, "--output_dir", "adapter").status == 0

    frame = pd.DataFrame({"a": [0, 1, None], "b": [1, 2, 3]}, dtype=object, index=[7, 8, 9])
    after = vramplan.generate(frame, "adapter", template="{a} + {b}?", max_new_tokens=6)
    assert [row.get("prompt") or row["error"][:12] for row in after] == [
        *("0 + 1?", "1 + 2?", "no value for")
    ]
    Path("after.jsonl").write_text(
        "".join(json.dumps(row | {"scores": [99] * 4}) + "\n" for row in after)
    )
    compared = cli("compare", "before.scored.jsonl", "after.jsonl", "--json").json
    assert (compared["prompts"], compared["win_rate"]) == (2, 1)
