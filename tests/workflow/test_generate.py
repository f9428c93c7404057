import json
import subprocess
import sys

import pytest

import vramplan

pytestmark = pytest.mark.slow

UNGUARDED_SCRIPT = """
import datetime, json, sys, vramplan
print("top level", file=sys.stderr)
day = datetime.date(2024, 2, 1)
prompts = ["Why?", [{"role": "user", "content": "Why?"}], {"question": "How?", "day": day}, 5]
rows = vramplan.generate(prompts, model=sys.argv[1], n=2, max_new_tokens=6, temperature=0)
assert rows[2].pop("day") is day and "torch" not in sys.modules
print(json.dumps(rows))
"""


def test_an_unguarded_script_runs_once_and_gets_a_row_for_each_prompt(tiny_model, tmp_path):
    vramplan.Job("generate", tiny_model).shape  # noqa: B018  (cached, as after any first use)
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    done = subprocess.run(
        [sys.executable, script, tiny_model], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, done.stderr.count("top level")) == (0, 1), done.stderr
    text, messages, mapping, bad = json.loads(done.stdout)
    assert (text["prompt"], len(text["completions"])) == ("Why?", 2)
    assert text["completions"] == messages["completions"] != mapping["completions"]
    assert "not 5" in bad["error"]
    assert list(tmp_path.iterdir()) == [script]


def test_no_prompts_give_no_rows(tiny_model):
    assert vramplan.generate([], model=tiny_model) == []
