from collections import Counter

import pandas as pd
import pytest

from vramplan import Hardware, InputError, Job
from vramplan.predictor.calibration import SHIPPED_TABLES
from vramplan.predictor.tables import measurements_from_tables, named_measurements

QWEN = "Qwen/Qwen2.5-3B-Instruct"


def test_every_configuration_of_the_study_is_read(study):
    assert Counter(row.outcome for row in study) == {
        "within_margin": 388,
        "above_margin": 56,
        "memory_failure": 110,
    }


def test_seeds_give_the_worst_outcome_and_peak_and_the_mean_stage(tmp_path):
    (tmp_path / "configs.csv").write_text(
        f"config,model,device,gpu_count,algorithm\na,{QWEN},A100-40GB,2,grpo\n"
        f"b,{QWEN},A100-40GB,4,grpo\nnever-run,{QWEN},A100-40GB,8,grpo\n"
    )
    (tmp_path / "runs.csv").write_text(
        "config,role,outcome,failure_stage,peak_mib,actor_mib\n"
        "a,screen,within_margin,,38000,10000\na,,above_margin,,39000,12000\na,,other,,,99\n"
        "b,,within_margin,,38000,10000\nb,,memory_failure,sync,,11000\n"
    )
    a, b = measurements_from_tables(tmp_path)
    assert (a.outcome, a.peak_mib, a.stages) == ("above_margin", 39000, {"update": 11000})
    assert (b.outcome, b.failure_stage) == ("memory_failure", "weight_sync")
    [(name, screened)] = named_measurements(tmp_path, role="screen")
    assert (name, screened.outcome, screened.peak_mib) == ("a", "within_margin", 38000)


def test_a_table_of_vllm_start_ups_is_read(tmp_path):
    (tmp_path / "t.csv").write_text(
        f"model,total_gib,rollout_tp_size,outcome,kv_cache_gib\n{QWEN},79.19,2,started,60.5\n"
    )
    [row] = measurements_from_tables(tmp_path / "t.csv", settings={"device": "H100-80GB"})
    assert (row.kind, row.kv_cache_mib, row.peak_mib) == ("serve", 60.5 * 1024, None)
    assert row.hardware.gpu_count == 2


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("label", "crashed", r"t.csv, line 2: unknown outcome 'crashed'"),
        ("max_peak_mib", "30 GB", r"t.csv, line 2: max_peak_mib='30 GB'"),
        ("comment", "fine", r"t.csv: it holds no results"),
    ],
)
def test_a_bad_result_is_located(tmp_path, column, value, message):
    (tmp_path / "t.csv").write_text(f"model,algorithm,{column}\n{QWEN},grpo,{value}\n")
    with pytest.raises(InputError, match=message):
        measurements_from_tables(tmp_path / "t.csv", card="A100-40GB")


def test_a_frame_keeps_its_rows_and_gains_predictions(predictor):
    frame = pd.DataFrame(
        {
            "model": [QWEN, QWEN],
            "algorithm": ["grpo", "serve"],
            "gpu_count": [2, 1],
            "lora_rank": pd.array([64, None], dtype="Int64"),
            "max_model_len": [float("nan"), 4096.0],
            "owner": ["a", None],
        },
        index=[7, 7],
    )
    predicted = predictor.predict_frame(frame, "A100-40GB", max_num_seqs=64)
    pd.testing.assert_frame_equal(predicted[frame.columns], frame)
    jobs = Job("grpo", QWEN, lora_rank=64), Job("serve", QWEN, max_model_len=4096)
    assert predicted["predicted_peak_mib"].tolist() == [
        predictor.predict(job.replace(max_num_seqs=64), Hardware("A100-40GB", count)).peak_mib
        for job, count in zip(jobs, (2, 1), strict=True)
    ]
    assert predicted["predicted_approved"].dtype == bool


def test_a_frames_bad_row_is_named(predictor):
    frame = pd.read_csv(SHIPPED_TABLES / "configs.csv", nrows=3)
    frame.loc[2, "actor_micro_batch"] = 0
    with pytest.raises(InputError, match="Row 2: actor_micro_batch=0"):
        predictor.predict_frame(frame)
