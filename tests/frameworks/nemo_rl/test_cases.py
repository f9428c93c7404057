"""Configs that are known to run on H100s. The ceilings are those of NeMo RL's nightly tests."""

from pathlib import Path

import pytest

CASES = Path(__file__).with_name("cases")


@pytest.fixture
def check(cli):
    return lambda name, *more: cli("check", CASES / f"{name}.yaml", "--gpu", "H100-80GB", *more)


@pytest.mark.parametrize("name", ["grpo_high_utilization", "rm_without_step_limit"])
def test_it_passes(check, name):
    assert check(name).status == 0


@pytest.mark.parametrize(
    ("name", "ceiling_gib"), [("sft_8b_lora", 50), ("sft_1b", 25), ("dpo_8b", 79)]
)
def test_the_peak_is_under_the_nightly_ceiling(check, name, ceiling_gib):
    checked = check(name, "--json").json
    assert checked["label"] != "memory_failure"
    assert checked["peak_mib"] <= ceiling_gib * 1024


def test_a_job_that_fails_only_at_its_cap_says_up_to_which_length_it_fits(check):
    printed = " ".join(check("sft_8b_long").stdout.split())
    assert (
        "The verdict is for sequences at their cap. It fits up to where the longest row" in printed
    )
    assert check("sft_8b_long", "--set", "longest_length=1500").status == 0
