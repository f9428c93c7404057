import dataclasses
import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vramplan
from vramplan import Hardware, Job, Predictor
from vramplan.core.plan import Timeline, Trial
from vramplan.report.charts import MOST_TICKS, memory_axis, stage_chart, time_axis, time_chart
from vramplan.report.fit_map import fit_map

MODEL = "Qwen/Qwen2.5-3B-Instruct"


@pytest.fixture(scope="module")
def plan():
    job = Job("grpo", MODEL, lora_rank=64, train_batch_size=24, rollout_n=2, actor_micro_batch=4)
    return vramplan.suggest(job, Hardware("A100-40GB", 2))


@given(st.floats(0, 1e9), st.sampled_from([memory_axis, time_axis]))
def test_an_axis_has_a_few_ticks_that_stand_where_their_labels_say(highest, make_axis):
    axis = make_axis(highest)
    assert 3 <= len(axis.ticks) <= MOST_TICKS
    for percent, label in axis.ticks:
        assert float(label) * axis.unit_size / axis.end == pytest.approx(percent / 100, abs=1e-3)


def test_a_bar_ends_at_its_stage_even_with_a_negative_correction(plan):
    terms = {"update": {"weights": 3000.0, "logits": 1000.0, "correction": -2000.0}}
    prediction = msgspec.structs.replace(plan.best.prediction, stages={"update": 2000}, terms=terms)
    weights, logits = stage_chart(prediction, plan.hardware).bars["update"]
    assert (weights.drawn_mib, logits.start_mib, logits.drawn_mib) == (1500, 1500, 500)


def test_each_cell_is_the_prediction_for_its_row_and_column(plan):
    predictor = Predictor.load()
    grid = fit_map(plan, predictor)
    assert (grid.across, grid.down) == ("actor_micro_batch", "vllm_gpu_memory_utilization")
    assert {1, 4, 24} <= set(grid.columns)
    job = plan.tuned_job.replace(actor_micro_batch=24, vllm_gpu_memory_utilization=0.3)
    assert grid.rows[0.3][-1].prediction == predictor.predict_memory(job, plan.hardware)
    (pick,) = (cell for cells in grid.rows.values() for cell in cells if cell.is_pick)
    assert pick.prediction.peak_mib == plan.best.prediction.peak_mib


def test_a_trial_off_the_grid_gets_a_row_of_its_own(plan):
    tuned = plan.best.tuned | {"vllm_gpu_memory_utilization": 0.33}
    trial = Trial(tuned=tuned, outcome="memory_failure", peak_mib=None, seconds=1)
    grid = fit_map(dataclasses.replace(plan, trials=[trial]), Predictor.load())
    assert [cell.trials for cell in grid.rows[0.33] if cell.trials] == [[0]]
    assert grid.rows[0.33][grid.columns.index(4)].trials == [0]


def test_a_line_steps_through_its_levels_against_the_capacity(plan):
    levels_mib = [1000, plan.hardware.capacity_mib, 20000]
    timeline = Timeline(step_seconds=2, device_mib=[levels_mib])
    chart = time_chart(dataclasses.replace(plan, timeline=timeline))
    (line,) = chart.lines
    # Read back against the axes. SVG's y runs downwards.
    steps = [(float(x), 100 - float(y)) for y, x in re.findall(r"V([\d.]+)H([\d.]+)", line.path)]
    assert [x / 100 * chart.time.end for x, _ in steps] == pytest.approx([2, 4, 6], abs=0.01)
    assert [y / 100 * chart.memory.end for _, y in steps] == pytest.approx(levels_mib, abs=5)
