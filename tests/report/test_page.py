import dataclasses
import os
import re
import shlex
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import vramplan
from tests import launching
from vramplan import Hardware, Job
from vramplan.core.plan import Confirmation, Timeline, Trial
from vramplan.report.names import plain
from vramplan.report.page import render_page

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
MARKUP = (
    "</pre></style><script>document.title='run'</script><img src=//x.invalid> \"&amp; {{ 7*7 }}"
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.commands = [], [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)
        if self.tags and self.tags[-1][0] == "pre" and data.strip():
            self.commands.append(data)

    def with_class(self, name):
        return [each for _, each in self.tags if name in each.get("class", "").split()]


def probed(plan, message=""):
    pick = plan.best.tuned
    return dataclasses.replace(
        plan,
        trials=[
            Trial(tuned=pick, outcome="error", peak_mib=None, seconds=3, message=message),
            Trial(tuned=pick, outcome="within_margin", peak_mib=30720, seconds=90),
        ],
        confirmed=Confirmation(
            tuned=pick, peak_mib=30720, context="", environment={"cards": message}, created="2026"
        ),
        timeline=Timeline(step_seconds=30, device_mib=[[500, 30720, 900], [500, 20480, 900]]),
    )


@pytest.fixture(scope="module")
def marked_up_plan():
    plan = vramplan.suggest(Job("generate", MODEL, system=MARKUP), Hardware("A100-40GB", 2))
    return dataclasses.replace(probed(plan, MARKUP), notes=[MARKUP])


@pytest.mark.parametrize(
    ("kind", "framework"),
    [
        *(("grpo", framework) for framework in ("verl", "trl", "nemo-rl")),
        ("dpo", "nemo-rl"),
        *((kind, None) for kind in ("ppo", "dpo", "rm", "sft", "serve", "generate", "precompute")),
    ],
)
def test_every_job_has_every_part_before_and_after_a_probe(kind, framework):
    plan = vramplan.suggest(Job(kind, MODEL, framework), Hardware("A100-80GB", 2))
    page = Page(render_page(plan))
    assert all(plain(stage) in page.text for stage in plan.best.prediction.stages)
    assert ("Host RAM" in page.text) == bool(plan.best.prediction.host_mib)
    (pick,) = page.with_class("pick")
    assert "within_margin" in pick["class"]
    assert not page.with_class("level")
    assert "Nothing is measured yet" in page.text
    if plan.job.framework != "builtin":
        launch = launching.launch_text(plan.tuned_job, plan.hardware)
        assert page.commands[0] == launch

    page = Page(render_page(probed(plan)))
    assert "Confirmed by a probe" in page.text
    assert len(page.with_class("marks")) == 1
    assert len(page.with_class("level")) == 2
    assert "GPU 1, peak 20.0 GiB" in page.text


def test_a_plan_that_does_not_fit_says_so_with_its_ways_out():
    plan = vramplan.suggest(Job("sft", "Qwen/Qwen2.5-7B-Instruct"), Hardware("A10G", 1))
    page = Page(render_page(plan))
    assert "Does not fit" in page.text
    assert plan.ways_out[0] in page.text


def test_a_confirmation_of_other_settings_is_not_shown_for_the_pick(marked_up_plan):
    edited = dataclasses.replace(marked_up_plan, job=marked_up_plan.job.replace(max_num_seqs=3))
    assert "Confirmed" not in Page(render_page(edited)).text


def test_users_text_stays_text_and_nothing_is_loaded(marked_up_plan):
    html = render_page(marked_up_plan, plan_name=MARKUP)
    page = Page(html)
    assert page.text.count(MARKUP) == 4
    assert shlex.split(page.commands[0])[2] == MARKUP
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    assert not any(each.keys() & {"src", "href"} for _, each in page.tags)
    assert not re.search(r"url\(|@import", html)


def test_without_the_models_config_only_the_map_is_missing(marked_up_plan, tmp_path, caplog):
    gone = dataclasses.replace(marked_up_plan, job=Job("generate", tmp_path / "moved"))
    page = Page(render_page(gone))
    assert "no map" in caplog.text
    assert not page.with_class("map")
    assert page.with_class("term")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_a_browser_reads_the_page_as_we_do(marked_up_plan, tmp_path):
    html = render_page(marked_up_plan)
    (tmp_path / "report.html").write_text(html, encoding="utf-8")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        *quiet,
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--dump-dom", (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, timeout=120, check=True).stdout.decode()
    assert Page(dom).text == Page(html).text


def test_the_command_writes_a_page_and_replaces_nothing_unasked(cli, marked_up_plan, tmp_path):
    plan, out = tmp_path / "my plan.yaml", tmp_path / "report.html"
    marked_up_plan.save(plan)
    assert cli("report", plan, "--out", out, "--json").json == {"out": str(out)}
    assert Page(out.read_text()).commands[0].startswith("vramplan run 'my plan.yaml' --out")
    assert "--overwrite" in cli("report", plan, "--out", out).stderr
    assert cli("report", plan, "--out", out, "--overwrite").status == 0
    assert "is an input" in cli("report", plan, "--out", plan, "--overwrite").stderr
    assert cli("report", out, "--out", tmp_path / "other.html").status == 2
