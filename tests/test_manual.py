"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pinned import pinned_transformers
from vramplan.core.models import load_shape

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("data/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readmes_commands_run(cli, checkout):
    lines = "".join(blocks("README.md", "bash")).replace("\\\n", " ").splitlines()
    commands = [line for line in lines if line.startswith("vramplan ")]
    assert len(commands) >= 6
    for command in commands:
        result = cli(*shlex.split(command, comments=True)[1:])
        assert result.status == int("# exits 1" in command), f"{command}\n{result.stderr}"


def sessions(page):
    """Each command of the page's consoles, with the lines that are shown under it."""
    for session in re.split(r"(?m)^\$ ", "".join(blocks(page, "console")))[1:]:
        command, output = re.split(r"(?<!\\)\n", session, maxsplit=1)
        shown = [line for line in output.splitlines() if line.strip() not in ("", "...")]
        yield shlex.split(command.replace("\\\n", " "))[1:], shown


@pytest.mark.parametrize(
    "page", ["README.md", "docs/time.md", "docs/by-hand.md", "docs/walk-verl.md"]
)
def test_predictions_are_shown_as_they_are_printed(cli, checkout, page):
    for arguments, shown in sessions(page):
        printed = [line.rstrip() for line in cli(*arguments).stdout.splitlines()]
        assert shown
        assert [line for line in shown if line not in printed] == []


@pytest.mark.network
@pytest.mark.parametrize(
    "page",
    [pytest.param("docs/walk-script.md", marks=pinned_transformers), "docs/walk-preferences.md"],
)
def test_a_walk_prints_what_is_shown_but_for_its_figures(cli, checkout, page):
    def wording(line):
        return re.sub(r"\d[\d,.]*( [MG]iB)?|True|False", "N", line.strip())

    for arguments, shown in sessions(page):
        result = cli(*arguments)
        assert result.status == 0, result.stderr
        printed = set(map(wording, (result.stdout + result.stderr).splitlines()))
        assert [line for line in shown if wording(line) not in printed] == []


def test_the_derivation_by_hand_gives_the_printed_terms(cli):
    [(arguments, _)] = sessions("docs/by-hand.md")
    [pick, *_] = cli(*arguments, "--json").json["candidates"]
    shape, page = load_shape("Qwen/Qwen2.5-7B-Instruct"), (ROOT / "docs/by-hand.md").read_text()
    names = {"P": shape.parameters, "H": shape.hidden_size, "K": shape.kv_heads * shape.head_dim}
    names |= {"I": shape.intermediate_size, "V": shape.vocab_size, "T": 4 * 4096}
    rows = re.findall(r"\| `(\w+)` \| `(.*?)` \| (\d+) \| ([\d.]+) \| (\d+)", page.replace(",", ""))
    terms = pick["terms"][pick["limiting_stage"]]
    assert {name: int(mib) for name, *_, mib in rows} == {n: round(v) for n, v in terms.items()}
    for _, formula, nominal_mib, factor, mib in rows:
        by_hand_mib = eval(formula, names) / 2**20
        assert (round(by_hand_mib), round(by_hand_mib * float(factor))) == (
            int(nominal_mib),
            int(mib),
        )
    assert f"| {pick['peak_mib']:,.0f} |" in page


def test_the_python_examples_run(checkout):
    script = "\n".join(blocks("docs/python-api.md", "python"))
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert (checkout / "out/api/reference/train.parquet").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
