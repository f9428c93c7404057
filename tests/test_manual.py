"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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


def test_the_readme_shows_real_output(cli):
    command, *shown = blocks("README.md", "console")[0].splitlines()
    printed = [line.rstrip() for line in cli(*shlex.split(command)[2:]).stdout.splitlines()]
    assert [line for line in shown if line.strip() != "..." and line not in printed] == []


def test_the_python_examples_run(checkout):
    script = "\n".join(blocks("README.md", "python") + blocks("docs/python-api.md", "python"))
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
