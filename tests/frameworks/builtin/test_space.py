from itertools import pairwise

import pytest

from vramplan import Hardware, Job, planner, suggest
from vramplan.devices import local_hardware
from vramplan.frameworks.builtin import layout
from vramplan.frameworks.builtin import space as builtin
from vramplan.frameworks.builtin.memory import footprint

SMALL, LARGE = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-72B-Instruct"


def peak_mib(job, hardware):
    return max(sum(terms.values()) for terms in footprint(job, hardware).terms.values())


@pytest.mark.parametrize("kind", ["generate", "precompute"])
@pytest.mark.parametrize("is_cpu", [True, False])
def test_along_the_ladder_memory_rises_and_time_falls(kind, is_cpu):
    job, hardware = Job(kind, SMALL), local_hardware("cpu") if is_cpu else Hardware("H100-80GB")
    (ladder,) = builtin.ladders(job, hardware)
    assert len(ladder) > 3
    for lower, higher in pairwise(job.replace(**rung) for rung in ladder):
        assert peak_mib(lower, hardware) <= peak_mib(higher, hardware)
        assert planner.cost(lower, hardware) > planner.cost(higher, hardware)


def test_a_pinned_setting_is_left_alone():
    (ladder,) = builtin.ladders(Job("generate", SMALL, max_num_seqs=7), Hardware("A100-40GB"))
    assert {name for rung in ladder for name in rung} == {
        "max_num_batched_tokens",
        "devices_per_replica",
    }


def test_the_batch_is_no_larger_than_a_workers_share_of_the_input():
    job = Job("generate", SMALL, n=4, input_rows=8)
    assert builtin.ladders(job, Hardware("A100-40GB", 2))[0][-1]["max_num_seqs"] == 16


@pytest.mark.parametrize(
    ("model", "card", "devices"),
    [(SMALL, "A100-40GB", 1), (LARGE, "H100-80GB", 2), (LARGE, "A100-40GB", 5)],
)
def test_a_model_is_split_over_the_fewest_gpus_that_hold_it(model, card, devices):
    best = suggest(Job("precompute", model), Hardware(card, 8)).candidates[0]
    assert best.prediction.approved
    assert best.tuned["devices_per_replica"] == devices


def test_smaller_ends_at_one_sequence():
    job = Job("generate", SMALL, max_num_seqs=24)
    while smaller := layout.smaller(job):
        job = smaller
    assert (job.settings.max_num_seqs, job.settings.max_num_batched_tokens) == (1, 128)
