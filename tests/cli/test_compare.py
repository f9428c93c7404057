import json

import pytest
from scipy.stats import binomtest


@pytest.fixture
def compare(cli, tmp_path):
    def run(*files):
        paths = [tmp_path / f"{number}.jsonl" for number in range(2)]
        for path, scores in zip(paths, files, strict=True):
            rows = [
                {
                    "prompt": prompt,
                    "system": path.name,
                    "completions": ["x"] * len(each),
                    "scores": each,
                }
                for prompt, each in scores.items()
            ]
            path.write_text("\n".join(map(json.dumps, rows)))
        return cli("compare", *paths, "--json")

    return run


def test_the_interval_is_wilsons_over_the_prompts(compare):
    before = {f"{n}?": [0] for n in range(50)}
    after = {f"{n}?": [1 if n < 35 else -1] for n in reversed(range(52))}
    found = compare(before, after).json
    expected = binomtest(35, 50).proportion_ci(method="wilson")
    assert (found["win_rate"], found["prompts"], found["unmatched"]) == (0.7, 50, 2)
    assert (found["win_rate_low"], found["win_rate_high"]) == pytest.approx(tuple(expected))


def test_every_answer_meets_every_other_and_a_tie_is_half(compare):
    found = compare({"a": [1, 2, None]}, {"a": [2, 3]}).json
    assert (found["win_rate"], found["mean_score_before"]) == (3.5 / 4, 1.5)


def test_files_of_other_prompts_are_refused(compare):
    finished = compare({"a": [1]}, {"b": [1]})
    assert (finished.status, "no common prompt" in finished.stderr) == (2, True)
