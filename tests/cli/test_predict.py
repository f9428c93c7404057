import csv

import pytest

from vramplan.predictor.calibration import SHIPPED_TABLES

QWEN = "Qwen/Qwen2.5-7B-Instruct"
HEADER = "id,algorithm,model,gpu_count,vllm_gpu_memory_utilization,parameter_offload,remark"
MATRIX = f'{HEADER}\n007,grpo,{QWEN},4,0.45,True,"a, ""b"""\n1e3,grpo,{QWEN},2,0.6,False,NA\n'
FOR_ALL = ("--gpu", "A100-40GB", "--set", "lora_rank=64")


@pytest.fixture
def predict(cli, tmp_path):
    def run(text, *options):
        table, out = tmp_path / "matrix.csv", tmp_path / "out.csv"
        table.write_text(text, encoding="utf-8", newline="")
        out.unlink(missing_ok=True)
        finished = cli("predict", table, "--out", out, *options)
        finished.rows = list(csv.DictReader(out.read_text().splitlines())) if out.exists() else None
        return finished

    return run


def test_a_matrix_passes_through_with_predictions(predict):
    finished = predict(MATRIX, *FOR_ALL, "--json")
    assert finished.status == 0
    fits, fails = finished.rows
    given = list(csv.DictReader(MATRIX.splitlines()))
    assert [{name: row[name] for name in given[0]} for row in finished.rows] == given
    assert (fits["predicted_label"], fits["predicted_approved"]) == ("within_margin", "True")
    assert (fails["predicted_label"], fails["predicted_approved"]) == ("memory_failure", "False")
    assert float(fits["predicted_peak_low_mib"]) < float(fits["predicted_peak_high_mib"])
    assert finished.json["labels"] == {"within_margin": 1, "memory_failure": 1}
    assert "typical" in finished.stderr
    assert "typical" in fits["predicted_notes"]


def test_a_spreadsheets_spelling_gives_the_same_result(predict):
    saved = (
        "\ufeffAlgorithm;Model;GPU Count;VLLM GPU Memory Utilization;Parameter Offload\r\n"
        f"GRPO; {QWEN} ;4,0;0,45;TRUE\r\n"
    )
    expected = predict(MATRIX, *FOR_ALL).rows[0]["predicted_peak_mib"]
    assert predict(saved, *FOR_ALL).rows[0]["predicted_peak_mib"] == expected


def test_the_command_line_replaces_a_column_and_says_so(predict):
    finished = predict(MATRIX, *FOR_ALL, "--set", "gpu_count=8", "--set", "parameter_offload=1")
    assert [row["predicted_label"] for row in finished.rows] == ["within_margin"] * 2
    assert "'gpu_count' is not used" in finished.stderr
    assert "'parameter_offload' is not used" in finished.stderr


def test_a_misspelt_column_is_pointed_out(predict):
    finished = predict(f"model,actor_microbatch\n{QWEN},64\n", *FOR_ALL)
    assert finished.status == 0
    assert "Is it actor_micro_batch?" in finished.stderr


def test_its_own_output_can_be_predicted_again(predict, tmp_path):
    first = predict(MATRIX, *FOR_ALL).rows
    assert predict((tmp_path / "out.csv").read_text(), *FOR_ALL).rows == first


def test_train_fits_on_that_folder_alone(predict, tmp_path):
    header, *rows = (SHIPPED_TABLES / "configs.csv").read_text().splitlines()
    (tmp_path / "train").mkdir()
    kept = [row for row in rows if "granite" in row and "A100" in row]
    (tmp_path / "train" / "configs.csv").write_text("\n".join([header, *kept]))
    shipped, trained = (
        predict(MATRIX, *FOR_ALL, *o) for o in ((), ("--train", tmp_path / "train"))
    )
    assert shipped.rows[0]["predicted_basis"] == "interpolated"
    assert trained.rows[0]["predicted_basis"] == "extrapolated"
    assert trained.rows[0]["predicted_peak_mib"] != shipped.rows[0]["predicted_peak_mib"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            MATRIX.replace("0.6", "60"),
            FOR_ALL,
            "matrix.csv, line 3: vllm_gpu_memory_utilization='60'",
        ),
        (MATRIX.replace(",2,", ",two,"), FOR_ALL, "matrix.csv, line 3: gpu_count='two'"),
        (MATRIX.replace(",2,", ",,"), FOR_ALL, "matrix.csv, line 3: gpu_count is blank"),
        (MATRIX.replace("1e3,grpo", "1e3,gpro"), FOR_ALL, "line 3: Unknown job 'gpro'"),
        (MATRIX.replace("1e3,grpo", "1e3,"), FOR_ALL, "line 3: the algorithm is blank"),
        (MATRIX.replace("model", "net"), FOR_ALL, "matrix.csv: there is no `model` column"),
        (f'model,max_prompt_length\n{QWEN},"1,024"\n', FOR_ALL, "could be 1024 or 1.024"),
        (f"model,gpus,gpu_count\n{QWEN},2,4\n", FOR_ALL, "both 'gpus' and 'gpu_count'"),
        (MATRIX, (*FOR_ALL, "--set", "lora_rnak=8"), "Did you mean lora_rank"),
        (MATRIX, ("--gpu", "Z9000"), "Unknown card"),
    ],
)
def test_bad_input_is_located_and_writes_nothing(predict, text, options, message):
    finished = predict(text, *options)
    assert (finished.status, finished.rows) == (2, None)
    assert message in finished.stderr


def test_an_existing_output_is_kept(cli, tmp_path):
    table = tmp_path / "matrix.csv"
    table.write_text(MATRIX)
    assert cli("predict", table, "--out", table, *FOR_ALL).status == 2
    assert table.read_text() == MATRIX
    assert cli("predict", table, "--out", table, *FOR_ALL, "--overwrite").status == 0
    assert "predicted_label" in table.read_text()


@pytest.mark.parametrize(
    ("remark", "written"),
    [("=1+1", "'=1+1"), ("@SUM(A1)", "'@SUM(A1)"), ("-2+cmd|x!A0", "'-2+cmd|x!A0"), ("-1", "-1")],
)
def test_a_remark_never_becomes_a_formula(predict, remark, written):
    finished = predict(f"model,remark\n{QWEN},{remark}\n", *FOR_ALL)
    assert finished.rows[0]["remark"] == written
