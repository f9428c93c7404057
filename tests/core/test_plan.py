import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vramplan
from vramplan import Hardware, InputError, Job, Plan

SAMPLE = Path(__file__).parents[1] / "samples" / "plan-v1.yaml"


def edited_sample(tmp_path, old, new):
    text = SAMPLE.read_text()
    assert old in text
    (tmp_path / "plan.yaml").write_text(text.replace(old, new, 1))
    return tmp_path / "plan.yaml"


def test_a_version_1_plan_opens_whole(tmp_path):
    plan = Plan.load(SAMPLE)
    assert plan.confirmed.tuned == plan.best.tuned == plan.trials[-1].tuned
    assert plan.hardware.capacity_mib == 2048
    assert plan.last_run.rows == 8
    plan.save(tmp_path / "again.yaml")
    assert Plan.load(tmp_path / "again.yaml") == plan


def test_a_setting_pinned_by_hand_wins(tmp_path):
    plan = Plan.load(edited_sample(tmp_path, "pinned:\n", "pinned:\n  max_num_seqs: 3\n"))
    assert plan.settings["max_num_seqs"] == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 99", "Upgrade vramplan"),
        ("version: 1\n", "", "not a plan"),
        ("pinned:\n", "pinned:\n  max_num_sqs: 3\n", "Did you mean max_num_seqs"),
        ("pinned:\n", "pinned:\n  7: 3\n", "not valid"),
        ("hardware:", "hardwear:", "hardwear"),
        ("gpu_count: 1", "gpu_count: 0", "GPU count"),
    ],
)
def test_a_damaged_plan_names_its_fault(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        Plan.load(edited_sample(tmp_path, old, new))


@given(st.text(), st.lists(st.text(min_size=1), max_size=3))
def test_the_users_text_survives_a_plan(system, stop):
    plan = Plan.load(SAMPLE)
    plan.job = plan.job.replace(system=system, stop=stop)
    with tempfile.TemporaryDirectory() as folder:
        plan.save(Path(folder, "plan.yaml"))
        settings = Plan.load(Path(folder, "plan.yaml")).tuned_job.settings
    assert (settings.system, settings.stop) == (system, tuple(stop))


def test_a_suggested_plan_survives_its_file(tmp_path):
    job = Job("dpo", "Qwen/Qwen3-4B", lora_rank=8, lora_target_modules="q_proj,o_proj")
    plan = vramplan.suggest(job, Hardware("24GiB", 16, cpus=32, margin_mib=100))
    plan.save(tmp_path / "plan.yaml")
    assert Plan.load(tmp_path / "plan.yaml") == plan
