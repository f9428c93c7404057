import json

import pytest

ROW = {"id": "007", "Question": "Why?", "completions": ["a", "b", "c"], "finish_reasons": []}


@pytest.fixture
def pairs(cli, tmp_path):
    """Runs the command on rows; gives how it finished and the pairs that it wrote."""

    def run(rows, *options):
        out = tmp_path / "pairs.jsonl"
        text = "\n".join(map(json.dumps, rows))
        finished = cli("pairs", "-", "--out", out, "--json", *options, stdin=text)
        lines = out.read_text().splitlines() if out.exists() else []
        return finished, [json.loads(line) for line in lines]

    return run


def answers(written):
    return [pair["chosen"][0]["content"] + pair["rejected"][0]["content"] for pair in written]


def test_best_against_worst_keeps_the_system_message_and_other_columns(pairs):
    finished, written = pairs([{**ROW, "system": " Be brief.\n", "scores": [0.5, 2, -1]}])
    assert (finished.status, finished.json["pairs"]) == (0, 1)
    assert written == [
        {
            "id": "007",
            "system": " Be brief.\n",
            "prompt": [
                {"role": "system", "content": " Be brief.\n"},
                {"role": "user", "content": "Why?"},
            ],
            "chosen": [{"role": "assistant", "content": "b"}],
            "rejected": [{"role": "assistant", "content": "c"}],
            "score_chosen": 2,
            "score_rejected": -1,
        }
    ]


@pytest.mark.parametrize(
    ("added", "options", "expected"),
    [
        ({"scores": [1, 3, 2]}, ["--all"], ["bc", "ba", "ca"]),
        ({"scores": [1, 1, 0]}, ["--all"], ["ac", "bc"]),
        ({"Scores": ["9", "10", "0,5"]}, [], ["bc"]),
        ({"scores": [None, False, True]}, [], ["cb"]),
        ({"scores": "[1, 3, 2]"}, [], ["ba"]),
        ({"scores": [3, 2, 1], "completions": ["a", "b", "a"]}, [], ["ab"]),
        ({"ranking": [2, 3, 1]}, [], ["cb"]),
        ({"ranking": [1, 2, 2]}, ["--all"], ["ab", "ac"]),
        ({"ranking": [2, 1, 0]}, [], ["ca"]),
        ({"ranking": [1, 2, 0]}, ["--ranking", "ranks"], ["cb"]),
        ({"ranking": [1, 2, 0]}, ["--ranking", "order"], ["ba"]),
    ],
)
def test_scores_and_rankings(pairs, added, options, expected):
    assert answers(pairs([ROW | added], *options)[1]) == expected


def test_ties_are_dropped_and_a_bad_row_does_not_stop_the_rest(pairs):
    rows = [ROW | {"scores": scores} for scores in ([1, 1, 1], [1], [1, 2, 3])]
    finished, written = pairs([*rows, {"prompt": "x", "error": "too long"}])
    assert (finished.status, answers(written)) == (1, ["ca"])
    assert (finished.json["ties"], finished.json["failed"]) == (1, 2)
    assert "standard input, line 2: 1 scores for 3 completions" in finished.stderr


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        ({}, "no scores or ranking"),
        ({"ranking": [1, 2, 0]}, "add --ranking ranks or --ranking order"),
        ({"scores": [1, 2, float("nan")]}, "nan is not a number"),
        ({"scores": [1, 2, 3], "ranking": [1, 2, 3]}, "both scores and a ranking"),
    ],
)
def test_nothing_is_written_when_no_row_can_be_used(pairs, tmp_path, added, cause):
    finished, _ = pairs([ROW | added])
    assert (finished.status, list(tmp_path.iterdir())) == (2, [])
    assert cause in finished.stderr


def test_plain_pairs_replace_an_output_only_when_asked(pairs):
    rows = [ROW | {"scores": [1, 2, 3], "system": "S"}]
    _, before = pairs(rows)
    refused, unchanged = pairs(rows, "--plain")
    assert (refused.status, unchanged) == (2, before)
    [pair] = pairs(rows, "--plain", "--overwrite")[1]
    assert (pair["prompt"], pair["chosen"], pair["rejected"]) == ("S\n\nWhy?", "c", "a")


def test_a_ranking_from_one_warns_with_both_readings_where_they_differ(pairs):
    row = {**ROW, "completions": list("abcd"), "ranking": [3, 1, 4, 2]}
    finished, written = pairs([row])
    assert answers(written) == ["bc"]
    assert "numbers [2, 4, 1, 3]. As an order they would be [3, 1, 4, 2]" in finished.stderr
    finished, written = pairs([row], "--ranking", "order", "--overwrite")
    assert (answers(written), finished.stderr) == (["cb"], "")
    assert pairs([row | {"ranking": [2, 1, 3, 4]}], "--overwrite")[0].stderr == ""


def test_a_margin_leaves_out_close_pairs(pairs):
    finished, written = pairs([{**ROW, "scores": [0.3, 0.2, 0.25]}], "--all", "--min-margin", 0.1)
    assert (answers(written), finished.json["below_margin"]) == (["ab"], 2)


def test_a_chosen_answer_that_was_cut_off_is_counted_and_can_be_dropped(pairs):
    reasons = {"finish_reasons": ["length", "stop", "stop"]}
    rows = [ROW | reasons | {"scores": scores} for scores in ([3, 2, 1], [1, 2, 3])]
    finished, written = pairs(rows)
    assert (answers(written), finished.json["truncated"]) == (["ac", "ca"], 1)
    assert "--drop-truncated" in finished.stderr
    assert answers(pairs(rows, "--drop-truncated", "--overwrite")[1]) == ["ca"]


def test_the_best_of_n_is_a_row_for_sft(pairs):
    [written] = pairs([{**ROW, "scores": [1, 3, 3]}], "--best")[1]
    assert written == {
        "id": "007",
        "prompt": [{"role": "user", "content": "Why?"}],
        "completion": [{"role": "assistant", "content": "b"}],
        "score": 3,
    }


def test_an_eval_share_has_prompts_of_its_own(pairs, tmp_path):
    rows = [{**ROW, "Question": f"{n % 20}?", "scores": [1, 2, 3]} for n in range(40)]
    finished, train = pairs(rows, "--all", "--eval-share", 0.1)
    held = map(json.loads, (tmp_path / "pairs.eval.jsonl").read_text().splitlines())
    prompts = [{pair["prompt"][0]["content"] for pair in each} for each in (train, held)]
    assert ([len(each) for each in prompts], len(prompts[0] | prompts[1])) == ([18, 2], 20)
    assert (finished.json["pairs"], finished.json["eval_pairs"]) == (108, 12)


def test_a_sharegpt_row_gives_its_pair_the_prompt_that_was_answered(pairs):
    turns = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
    [written] = pairs([{"conversations": turns, "completions": ["a", "b"], "scores": [0, 1]}])[1]
    assert written["prompt"] == [{"role": "user", "content": "Why?"}]
