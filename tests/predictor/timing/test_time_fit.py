import math
from pathlib import Path

import msgspec
import pytest

from benchmarks import timing
from vramplan import Hardware, Job, Predictor
from vramplan.core import Measurement
from vramplan.memory.timing.terms import TERMS
from vramplan.predictor.calibration import SHIPPED_FIT, Fit, read_fit
from vramplan.predictor.tables import measurements_from_tables
from vramplan.predictor.timing import fitting
from vramplan.predictor.timing.calibration import Scale, StackFit, step_of

QWEN_3B = "Qwen/Qwen2.5-3B-Instruct"
A100 = Hardware("A100-40GB", 4)
SMALL_STEP = Job(
    "grpo",
    QWEN_3B,
    lora_rank=64,
    train_batch_size=32,
    rollout_n=2,
    max_num_seqs=64,
    mean_prompt_length=105,
    mean_response_length=290,
)
SHIPPED = Predictor.load(learned=False)


@pytest.fixture(scope="module")
def timed():
    return timing.timed_settings()


def width(prediction):
    return math.log(prediction.step_seconds_high / prediction.step_seconds_low)


def time_notes(prediction):
    return " ".join(note for note in prediction.notes if note.startswith("The time"))


def test_a_job_like_the_timed_runs_has_no_caveat():
    assert time_notes(SHIPPED.predict(SMALL_STEP, A100)) == ""


@pytest.mark.parametrize(
    ("job", "hardware", "said"),
    [
        (SMALL_STEP.replace(train_batch_size=8192), A100, "tokens in a step"),
        (SMALL_STEP, Hardware("H200", 4), "this card"),
        (SMALL_STEP, Hardware("40GiB", 4), "speed of a 40GiB card is not known"),
        (
            SMALL_STEP.replace(mean_response_length=None, max_response_length=4096),
            A100,
            "length=325",
        ),
        (Job("grpo", QWEN_3B, "nemo-rl"), A100, "no nemo-rl run on cuda was timed"),
    ],
)
def test_beyond_the_timed_runs_the_interval_widens_and_a_note_says_why(job, hardware, said):
    beyond = SHIPPED.predict(job, hardware)
    assert said in time_notes(beyond)
    assert width(beyond) > 1.1 * width(SHIPPED.predict(SMALL_STEP, A100))


def test_rows_taken_at_their_cap_leave_room_below_for_shorter_ones():
    job = Job("sft", QWEN_3B, max_length=4096, actor_micro_batch=1)
    unknown, full, third = (
        SHIPPED.predict(job.replace(mean_length=n), A100) for n in (None, 4096, 1365)
    )
    assert (unknown.step_seconds, unknown.step_seconds_high) == (
        full.step_seconds,
        full.step_seconds_high,
    )
    assert unknown.step_seconds_low < third.step_seconds < full.step_seconds_low


def test_the_fit_finds_the_factors_that_made_its_runs_and_carries_them_to_another_model():
    truth = Scale.of(StackFit(factors={"matmul": 1.3, "layer_launches": 2.0}), A100.card)

    def run(model, tokens):
        job = Job(
            "sft", model, dtype="bf16", max_length=tokens, mean_length=tokens, actor_micro_batch=1
        )
        seconds = truth.seconds(step_of(job, A100))
        return Measurement.of(job, A100, "within_margin", step_seconds=seconds)

    lengths = (32, 64, 256, 1024, 4096, 8192)
    runs = [run(model, tokens) for model in (QWEN_3B, "Qwen/Qwen3-8B") for tokens in lengths]
    fitted = Predictor(Fit(frameworks={}, time=fitting.fit(runs * 10)))
    for unseen in (run("Qwen/Qwen3-14B", 4096), run("Qwen/Qwen3-0.6B", 32)):
        assert fitted.step_seconds(unseen.job(), A100) == pytest.approx(
            unseen.step_seconds, rel=0.05
        )
        assert (
            Predictor(Fit(frameworks={})).step_seconds(unseen.job(), A100)
            < 0.9 * unseen.step_seconds
        )


def test_the_shipped_fit_is_that_of_the_shipped_tables(timed):
    again, shipped = fitting.fit(each.measurement for each in timed), read_fit(SHIPPED_FIT).time
    assert again.shared.factors.keys() == TERMS.keys()
    for framework, stacks in again.stacks.items():
        for backend, stack in stacks.items():
            stored = shipped.stacks[framework][backend]
            assert stack.factors == pytest.approx(stored.factors, rel=0.01)
            assert stack.ranges == stored.ranges


@pytest.mark.parametrize(("model", "most"), [("Phi-4-mini", 12), ("Qwen-14B", 15)])
def test_a_model_left_out_of_the_fit_is_predicted_within_the_target(timed, model, most):
    kept = [each.measurement for each in timed if model not in each.measurement.model]
    predictor = Predictor(Fit(frameworks={}, time=fitting.fit(kept)))
    left_out = [e for e in timed if model in e.measurement.model and e.source != "ms-swift"]
    assert timing.median_error([s for e in left_out for s in timing.score(predictor, e)]) < most


def test_runs_of_unknown_length_or_card_do_not_move_the_fit(timed):
    few = [each.measurement for each in timed if each.source == "qwen"]
    unknown = [each.measurement for each in timed if each.source == "ms-swift"]
    sized = msgspec.structs.replace(few[0], hardware=Hardware("24GiB").to_spec())
    assert fitting.fit([*few, *unknown, sized]) == fitting.fit(few)


def test_a_table_gives_the_median_of_its_seeds_and_a_step_from_tokens_a_second(tmp_path):
    (tmp_path / "configs.csv").write_text(f"config,model,device,gpu_count\na,{QWEN_3B},H200,2\n")
    seeds = "".join(f"a,within_margin,30000,{step},{step / 2}\n" for step in (10, 90, 20))
    (tmp_path / "runs.csv").write_text(
        f"config,outcome,peak_mib,step_seconds,actor_seconds\n{seeds}"
    )
    columns = "model,algorithm,device,gpu_count,actor_micro_batch,max_length,outcome"
    rows = "".join(
        f"{QWEN_3B},sft,H200,2,4,1000,ran,{fills},4000\n" for fills in ("true", "longest")
    )
    (tmp_path / "trainer_runs.csv").write_text(
        f"{columns},fills_length,measured_tokens_per_second\n{rows}"
    )
    of_seeds, full, varying = measurements_from_tables(tmp_path)
    assert (of_seeds.step_seconds, of_seeds.stage_seconds) == (20, {"update": 10})
    assert (full.step_seconds, varying.step_seconds) == (2, None)


def test_a_fit_from_before_times_gives_them_by_the_formulas_and_says_so():
    older = Predictor.load(Path(__file__).parents[2] / "samples/fit-v2.json", learned=False)
    assert "formulas alone" in time_notes(older.predict(SMALL_STEP, A100))
